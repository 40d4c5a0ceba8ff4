"""Hyperbolic space as an open ball."""

from __future__ import annotations

import numpy as np
from mxnet.ndarray import NDArray

from .._arrays import Tensor, operators
from .._reads import Task
from ._geodesic import HyperbolicSpace, row_squares, shortened
from ._inequality import project_outsiders

# The ball is open, so points stop this share of the radius short of it: 12.2 radii from the centre.
MARGIN = 1e-5


class PoincareBall(HyperbolicSpace):
    """Rows of norm below ``1 / sqrt(curvature)``, for embedding hierarchies. ``A(X) = X``.

    `C` is how far each row's norm passes ``1 - 1e-5`` of that radius, where `project` puts it back.
    A drawn row that is outside starts at half the radius.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., p)``. `C` has shape ``(..., 1)``.
    curvature : float
        Positive: the space has curvature ``-curvature``.

    Examples
    --------
    >>> float(PoincareBall((2,)).dist(np.array([np.tanh(1.5), 0]), [0, 0]).round(6))
    3.0
    """

    any_batch = True
    has_inequalities = True

    @property
    def _rim(self) -> float:
        return (1 - MARGIN) * self._radius

    def A(self, X: Tensor) -> Tensor:
        return X

    def C(self, X: Tensor) -> Tensor:
        excess = operators(X).relu(row_squares(X) - self._rim**2)
        return excess / ((excess + self._rim**2).sqrt() + self._rim)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return values / np.maximum(np.hypot.reduce(np.abs(values), axis=-1, keepdims=True) / self._rim, 1)

    def start_from(self, drawn: NDArray) -> NDArray:
        return self.project(drawn) / (1 + (self.C(drawn) > 0))

    def cap_step(self, old: NDArray, new: NDArray, fraction: float) -> NDArray:
        """Cut each row's step to a geodesic ``2 * fraction`` radii, which is ever shorter toward the rim."""
        return old + shortened(new - old, fraction * self._radius / self._in_unit_ball(old)[1].square())

    def restore(self, X: NDArray, tolerance: float) -> Task:
        def contains(rows: np.ndarray) -> np.ndarray:
            rounding = max(float(np.finfo(rows.dtype).eps), 1e-14)
            return np.linalg.norm(rows.astype(np.float64), axis=1) <= self._rim * (1 + rounding)

        return project_outsiders(self, X, tolerance, contains)

    def _in_unit_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # A penalty lets a row stray outside. It then counts as just past the rim, instead of giving NaN.
        point = x / self._radius
        return point, (operators(x).relu(1 - MARGIN - row_squares(point)) + MARGIN).rsqrt()
