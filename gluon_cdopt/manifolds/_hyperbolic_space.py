"""What the two models of hyperbolic space share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import _checks
from .._arrays import Tensor, operators
from ._geodesic import TINY, GeodesicManifold, exact_row_norms, row_norms
from .base import in_numpy, row_products


class HyperbolicSpace(GeodesicManifold):
    """Each row is a point in the space of curvature ``-curvature``.

    The space's natural unit of length is its *radius*, ``1 / sqrt(curvature)``.

    The optimizer works in an orthonormal frame at each point: it is given the gradient in that frame, and
    its step is read in that frame. SGD is then Riemannian SGD, and the norm of any optimizer's step is the
    distance that the point travels.
    """

    tall = False
    block_axes = 1
    has_own_metric = True
    one_rate_per_block = True

    def __init__(self, var_shape: Any, curvature: float = 1) -> None:
        super().__init__(var_shape)
        self.curvature = _checks.number("curvature (its size, without the minus sign)", curvature)
        self._radius = 1 / math.sqrt(self.curvature)

    def _in_unit_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row as a point `p` of the unit Poincare ball, and its factor ``1 / sqrt(1 - |p|^2)``."""
        raise NotImplementedError

    def _half_distance_sinh(self, x: Tensor, y: Tensor, exact: bool = False) -> Tensor:
        """``sinh(d / 2)`` for the distance `d` in radii. Unless `exact`, it is never quite zero.

        The textbook's ``cosh(d)`` is a difference of large numbers, and arccosh has an infinite slope at 1.
        """
        F = operators(x)
        p, p_factor = self._in_unit_ball(x)
        q, q_factor = self._in_unit_ball(y)
        norms = exact_row_norms if exact else row_norms
        return norms(F.broadcast_sub(p, q)) * F.broadcast_mul(p_factor, q_factor)

    def _dist(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * self._radius * operators(x).arcsinh(self._half_distance_sinh(x, y, exact=True))

    @staticmethod
    def _distance_over_sinh(half_sinh: Tensor) -> Tensor:
        """``d / sinh(d)``, from ``sinh(d / 2)``. The logarithmic maps of both models have this factor."""
        half_cosh = (1 + half_sinh.square()).sqrt()
        return operators(half_sinh).arcsinh(half_sinh) / half_sinh / half_cosh

    @in_numpy
    def cap_step(self, old: np.ndarray, new: np.ndarray, fraction: float) -> np.ndarray:
        """Follow the geodesic that each row's step starts, for at most ``2 * fraction`` radii."""
        points = old.reshape(-1, old.shape[-1])
        steps = new.reshape(points.shape)
        steps -= points
        self._follow_geodesics(points, steps, 2 * fraction)
        return steps.reshape(old.shape)

    def _follow_geodesics(self, points: np.ndarray, steps: np.ndarray, limit: float) -> None:
        """Overwrite each row of `steps` with the end of its geodesic, which is cut to `limit` radii.

        This is `expmap` for the trainer: in NumPy, in place, and for a step in the orthonormal frame.
        """
        raise NotImplementedError

    def _step_lengths(self, steps: np.ndarray, limit: float) -> tuple[np.ndarray, np.ndarray]:
        """The norm of each row of `steps`, which is never zero, and how many radii that row may travel."""
        norms = np.sqrt(row_products(steps, steps) + TINY)
        if not np.isfinite(norms).all():  # The squares may have overflowed.
            norms = np.hypot.reduce(steps, axis=1, keepdims=True, initial=TINY)
        return norms, np.minimum(norms / self._radius, limit)
