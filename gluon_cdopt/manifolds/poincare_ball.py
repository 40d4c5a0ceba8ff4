"""Hyperbolic space as an open ball."""

from __future__ import annotations

import numpy as np
from mxnet.ndarray import NDArray

from .._arrays import Tensor, operators
from ._geodesic import HyperbolicSpace, row_squares
from .base import in_numpy, row_products

# The ball is open, so points stop this share of the radius short of it: 12.2 radii from the centre.
MARGIN = 1e-5


class PoincareBall(HyperbolicSpace):
    """Rows of norm below ``1 / sqrt(curvature)``, for embedding hierarchies. ``A(X) = X``.

    `C` is how far each row's norm passes ``1 - 1e-5`` of that radius, where `project` puts it back.
    A drawn row that is outside starts at half the radius. A trainer takes Riemannian steps, along geodesics.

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

    def riemannian_gradient(self, X: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        points = X.reshape(-1, X.shape[-1])
        room = 1 - self.curvature * row_products(points, points)
        return (gradient.reshape(points.shape) * (room / 2)).reshape(X.shape)

    def _move(self, points: np.ndarray, steps: np.ndarray, limit: float) -> None:
        # The end is the Moebius sum of the point and where the same step would lead from the centre.
        norms, radii = self._lengths(steps, limit)
        reach, squares = np.tanh(radii / 2), self.curvature * row_products(points, points)
        steps *= self._radius * reach / norms
        share = (1 - squares) / (1 + 2 * self.curvature * row_products(points, steps) + squares * reach**2)
        steps *= share
        steps += points * (share * reach**2)
        steps += points

    @in_numpy
    def restore(self, X: np.ndarray, tolerance: float) -> np.ndarray | None:
        rows = X.reshape(-1, X.shape[-1])
        # Only a row near the rim needs its norm in float64.
        (near,) = np.nonzero(~(row_products(rows, rows)[:, 0] < 0.999 * self._rim**2))
        values = rows[near].astype(np.float64)
        if not np.isfinite(values).all():
            return None
        outside = np.linalg.norm(values, axis=1) > self._rim * (1 + max(float(np.finfo(X.dtype).eps), 1e-14))
        rows[near[outside]] = self.closed_form_projection(values[outside])
        return rows.reshape(X.shape)

    def _in_unit_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        point = x / self._radius
        return point, (1 - row_squares(point)).rsqrt()
