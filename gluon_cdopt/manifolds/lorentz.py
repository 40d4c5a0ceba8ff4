"""Hyperbolic space as the upper sheet of a hyperboloid."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Tensor, operators
from ._geodesic import broadcast, row_norms, row_squares, row_sums, scaled
from ._hyperbolic_space import HyperbolicSpace
from .base import in_numpy, row_products


class Lorentz(HyperbolicSpace):
    """Rows with ``-x0^2 + x1^2 + ... = -1 / curvature`` and ``x0 > 0``, for embedding hierarchies.

    The first entry of a row, ``x0``, is its *height*. `A` and `project` recompute the height from the other
    entries, which is exact at any distance. `C` is the relative error of the height, since far out in
    float32 the equation itself has no correct digit. A trainer takes Riemannian steps, along geodesics.

    `dist`, `expmap` and `logmap` do not read the first entry of a point or of a tangent vector either:
    the other entries determine it.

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

    def _height_and_rest(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """The height that each row should have, and the row's other entries."""
        rest = _without_height(X)
        return (row_squares(rest) + self._radius**2).sqrt(), rest

    def _on_sheet(self, X: Tensor) -> Tensor:
        """`X` with the right heights. Unlike `A`, it takes any leading axes."""
        return operators(X).concat(*self._height_and_rest(X), dim=-1)

    def A(self, X: Tensor) -> Tensor:
        return self._on_sheet(X)

    def C(self, X: Tensor) -> Tensor:
        right_heights, _ = self._height_and_rest(X)
        return X.slice_axis(axis=-1, begin=0, end=1) / right_heights - 1

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return self.A(values)

    # Geodesics, on arrays and symbols.

    def _in_unit_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        height, rest = self._height_and_rest(x)
        divisor = height + self._radius
        return operators(x).broadcast_div(rest, divisor), (divisor / (2 * self._radius)).sqrt()

    def _expmap(self, x: Tensor, v: Tensor) -> Tensor:
        F = operators(x)
        x, v = broadcast(x, v)
        height, rest = self._height_and_rest(x)
        v_rest = _without_height(v)
        v_height = row_sums(rest * v_rest) / height
        # The length is measured in the orthonormal frame, because far out |v_rest|^2 - v_height^2 cancels.
        in_frame = v_rest - scaled(rest, v_height / (height + self._radius))
        radii = row_norms(in_frame) / self._radius
        return self._on_sheet(scaled(x, F.cosh(radii)) + scaled(v, F.sinh(radii) / radii))

    def _logmap(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = broadcast(self._on_sheet(x), self._on_sheet(y))
        half_sinh = self._half_distance_sinh(x, y)
        # This is y - cosh(d) x, in a form that keeps its digits when the points are close.
        toward_y = (y - x) - scaled(x, 2 * half_sinh.square())
        return scaled(toward_y, self._distance_over_sinh(half_sinh))

    # The trainer's step, in NumPy. A vector in the orthonormal frame leaves its first entry unused.

    def _heights(self, rows: np.ndarray) -> np.ndarray:
        return np.sqrt(row_products(rows[:, 1:], rows[:, 1:]) + self._radius**2)

    def _frame_correction(self, points: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """For each row, `c` such that a vector of the frame has the coordinates ``vector + c * point``.

        That holds for every entry but the first.
        """
        overlaps = row_products(points[:, 1:], vectors[:, 1:])
        return overlaps / (self._radius * (self._radius + self._heights(points)))

    def riemannian_gradient(self, X: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        points = X.reshape(-1, X.shape[-1])
        vectors = gradient.reshape(points.shape)
        in_frame = points * (self._frame_correction(points, vectors) + vectors[:, :1] / self._radius)
        in_frame += vectors
        in_frame[:, 0] = 0
        return in_frame.reshape(X.shape)

    def _follow_geodesics(self, points: np.ndarray, steps: np.ndarray, limit: float) -> None:
        norms, radii = self._step_lengths(steps[:, 1:], limit)
        steps *= self._radius * np.sinh(radii) / norms
        steps += points * (np.cosh(radii) + self._frame_correction(points, steps))
        steps[:, :1] = self._heights(steps)

    @in_numpy
    def restore(self, X: np.ndarray, tolerance: float) -> np.ndarray | None:
        rows = X.reshape(-1, X.shape[-1])
        stored_heights, right_heights = rows[:, :1], self._heights(rows)
        errors = np.abs(stored_heights - right_heights)
        if not np.isfinite(errors).all():
            return None
        is_off = errors > tolerance * np.minimum(right_heights, stored_heights)
        np.copyto(stored_heights, right_heights, where=is_off)
        return rows.reshape(X.shape)


def _without_height(X: Tensor) -> Tensor:
    return X.slice_axis(axis=-1, begin=1, end=None)
