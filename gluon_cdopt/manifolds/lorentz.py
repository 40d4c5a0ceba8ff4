"""Hyperbolic space as the upper sheet of a hyperboloid."""

from __future__ import annotations

from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from .._arrays import Tensor, operators
from .._reads import Task
from ._geodesic import TINY, HyperbolicSpace, row_squares, shortened


class Lorentz(HyperbolicSpace):
    """Rows with ``-x0^2 + x1^2 + ... = -1 / curvature`` and ``x0 > 0``, for embedding hierarchies.

    `A` and `project` recompute ``x0`` from the other entries, which is exact at any distance. `C` is
    the relative error of ``x0``, since the equation itself has no correct digit far out in float32.
    `ManifoldTrainer` reads the length of the optimizer's step as a geodesic distance.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., p)`` with ``p >= 2``, for a space of ``p - 1`` dimensions. `C` has shape ``(..., 1)``.
    curvature : float
        Positive: the space has curvature ``-curvature``.

    Examples
    --------
    >>> space = Lorentz((2,))
    >>> point = space.project(np.array([0.0, np.sinh(3)]))
    >>> float(space.dist(point, [1, 0]).round(6))
    3.0
    """

    any_batch = True

    def __init__(self, var_shape: Any, curvature: float = 1) -> None:
        super().__init__(var_shape, curvature)
        if self.var_shape[-1] < 2:
            raise ValueError(f"Lorentz needs rows of x0 and at least one more entry, got {self.var_shape}")

    def _lifted(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The right ``x0`` of each row, and its other entries."""
        space = X.slice_axis(axis=-1, begin=1, end=None)
        return (row_squares(space) + self._radius**2).sqrt(), space

    def A(self, X: Tensor) -> Tensor:
        return operators(X).concat(*self._lifted(X), dim=-1)

    def C(self, X: Tensor) -> Tensor:
        return X.slice_axis(axis=-1, begin=0, end=1) / self._lifted(X)[0] - 1

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return self.A(values)

    def cap_step(self, old: NDArray, new: NDArray, fraction: float) -> NDArray:
        """Cut the outward and the sideways part of each row's step to a geodesic ``2 * fraction`` radii.

        Each part is first read as a geodesic length. Far out, an outward unit of the coordinates is next to
        no distance, and rows would stall at any learning rate that suits the sideways part.
        """
        (height, start), limit = self._lifted(old), 2 * fraction * self._radius
        step = new.slice_axis(axis=-1, begin=1, end=None) - start
        outward = start * ((start * step).sum(axis=-1, keepdims=True) / (row_squares(start) + TINY))
        end = start + shortened(outward, limit) * (height / self._radius) + shortened(step - outward, limit)
        return self.A(operators(old).concat(height, end, dim=-1))

    def restore(self, X: NDArray, tolerance: float) -> Task:
        point = self.A(X)
        (errors,) = yield [self.C(X) + 0 * point.slice_axis(axis=-1, begin=0, end=1)]
        if not np.isfinite(errors).all():
            return None
        return X if np.abs(errors).max() <= 4 * np.finfo(errors.dtype).eps else point

    def _in_unit_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        height, space = self._lifted(x)
        below = height + self._radius
        return operators(x).broadcast_div(space, below), (below / (2 * self._radius)).sqrt()
