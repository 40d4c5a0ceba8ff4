"""Hyperbolic space as the upper sheet of a hyperboloid."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Tensor, operators
from ._geodesic import HyperbolicSpace, row_squares
from .base import in_numpy, row_products


class Lorentz(HyperbolicSpace):
    """Rows with ``-x0^2 + x1^2 + ... = -1 / curvature`` and ``x0 > 0``, for embedding hierarchies.

    `A` and `project` recompute ``x0`` from the other entries, which is exact at any distance. `C` is
    the relative error of ``x0``, since the equation itself has no correct digit far out in float32.
    A trainer takes Riemannian steps, along geodesics.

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

    def _heights(self, rows: np.ndarray) -> np.ndarray:
        return np.sqrt(row_products(rows[:, 1:], rows[:, 1:]) + self._radius**2)

    def _stretch(self, points: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """The multiple of each point that, added to a vector of the frame, gives its coordinates after x0."""
        overlaps = row_products(points[:, 1:], vectors[:, 1:])
        return overlaps / (self._radius * (self._radius + self._heights(points)))

    def riemannian_gradient(self, X: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        points, vectors = X.reshape(-1, X.shape[-1]), gradient.reshape(-1, X.shape[-1])
        in_frame = points * (self._stretch(points, vectors) + vectors[:, :1] / self._radius)
        in_frame += vectors
        in_frame[:, 0] = 0
        return in_frame.reshape(X.shape)

    def _move(self, points: np.ndarray, steps: np.ndarray, limit: float) -> None:
        norms, radii = self._lengths(steps[:, 1:], limit)
        steps *= self._radius * np.sinh(radii) / norms
        steps += points * (np.cosh(radii) + self._stretch(points, steps))
        steps[:, :1] = self._heights(steps)

    @in_numpy
    def restore(self, X: np.ndarray, tolerance: float) -> np.ndarray | None:
        rows = X.reshape(-1, X.shape[-1])
        heights = self._heights(rows)
        errors = np.abs(rows[:, :1] - heights)
        if not np.isfinite(errors).all():
            return None
        np.copyto(rows[:, :1], heights, where=errors > tolerance * np.minimum(heights, rows[:, :1]))
        return rows.reshape(X.shape)

    def _in_unit_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        height, space = self._lifted(x)
        below = height + self._radius
        return operators(x).broadcast_div(space, below), (below / (2 * self._radius)).sqrt()
