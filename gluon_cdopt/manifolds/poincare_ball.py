"""Hyperbolic space as an open ball."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from .. import _checks
from .._arrays import Tensor, operators
from ._geodesic import broadcast, row_norms, row_squares, scaled
from ._hyperbolic_space import HyperbolicSpace
from .base import in_numpy, row_products

# The ball is open, so points stop this share of the radius short of its rim. That is a geodesic distance
# of 12.2 radii from the centre.
MARGIN = 1e-5


def _moebius_coefficients(x_squares: Any, y_squares: Any, sum_squares: Any) -> tuple[Any, Any]:
    """`a` and `b` such that the Moebius sum of `x` and `y`, in the unit ball, is ``x + a x + b y``.

    The arguments are ``|x|^2``, ``|y|^2`` and ``|x + y|^2``: NumPy arrays from the trainer, and MXNet's
    from `expmap`. No term of the divisor is negative, so it keeps its digits near the rim.
    """
    room = 1 - x_squares
    b = room / (sum_squares + room * (1 - y_squares))
    return b * y_squares, b


class PoincareBall(HyperbolicSpace):
    """Rows of norm below ``1 / sqrt(curvature)``, for embedding hierarchies. ``A(X) = X``.

    Points stop at ``1 - 1e-5`` of that radius. `C` is how far each row's norm is past this limit, and
    `project` and `expmap` put such a row back on it. A row that an initializer draws outside starts at half
    the radius. A trainer takes Riemannian steps, along geodesics.

    Given a point outside the ball, `dist`, `expmap` and `logmap` return NaN.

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
    def _largest_norm(self) -> float:
        return (1 - MARGIN) * self._radius

    def A(self, X: Tensor) -> Tensor:
        return X

    def C(self, X: Tensor) -> Tensor:
        # This is relu(norm - limit), written so that no root of zero is differentiated.
        limit = self._largest_norm
        excess = operators(X).relu(row_squares(X) - limit**2)
        return excess / ((excess + limit**2).sqrt() + limit)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        norms = np.hypot.reduce(np.abs(values), axis=-1, keepdims=True)  # Squares could overflow.
        return values / np.maximum(norms / self._largest_norm, 1)

    def start_from(self, drawn: NDArray) -> NDArray:
        is_outside = self.C(drawn) > 0
        return self.project(drawn) / (1 + is_outside)

    # Geodesics, on arrays and symbols.

    def expmap0(self, v: Any, margin: float = MARGIN) -> Any:
        """`expmap` at the centre, which takes ordinary vectors into the ball.

        Parameters
        ----------
        v : array or symbol, shape (..., p)
            Of any width `p`.
        margin : float
            The result stops this share of the radius short of the rim. It is from 1e-5 up to 1.

        Returns
        -------
        array or symbol, shape (..., p)

        Examples
        --------
        >>> PoincareBall(2).expmap0(np.array([[0.0, 0.5], [1e4, 0.0]])).round(6).tolist()
        [[0.0, 0.462117], [0.99999, 0.0]]
        """
        if not MARGIN <= _checks.number("margin", margin) < 1:
            raise ValueError(f"margin must be at least {MARGIN:g} and below 1, got {margin!r}")
        return self._evaluate("expmap0", functools.partial(self._expmap0, margin=margin), v)

    def logmap0(self, y: Any) -> Any:
        """`logmap` at the centre, which takes points of the ball back to ordinary vectors.

        Parameters
        ----------
        y : array or symbol, shape (..., p)
            Of any width `p`.

        Returns
        -------
        array or symbol, shape (..., p)

        Examples
        --------
        >>> PoincareBall(2).logmap0(np.array([0.0, np.tanh(0.5)])).round(6).tolist()
        [0.0, 0.5]
        """
        return self._evaluate("logmap0", self._logmap0, y)

    def _in_unit_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        point = x / self._radius
        return point, (1 - row_squares(point)).rsqrt()

    def _expmap0(self, v: Tensor, margin: float) -> Tensor:
        F = operators(v)
        lengths = row_norms(v) / self._radius
        reach = F.minimum(F.tanh(lengths), 1 - margin)
        # If a length has overflowed, the second term is NaN. Without it, that row would go to the centre.
        return scaled(v, reach / lengths + 0 * lengths)

    def _logmap0(self, y: Tensor) -> Tensor:
        return self._logmap(operators(y).zeros_like(y), y)

    def _expmap(self, x: Tensor, v: Tensor) -> Tensor:
        F = operators(x)
        x, v = broadcast(x, v)
        p, factor = self._in_unit_ball(x)
        # The end is the Moebius sum of the point and where an equally long step would lead from the centre.
        q = self._expmap0(scaled(v, factor.square()), margin=0) / self._radius
        a, b = _moebius_coefficients(row_squares(p), row_squares(q), row_squares(p + q))
        end = p + (scaled(p, a) + scaled(q, b))
        return scaled(end, self._radius / F.maximum(row_norms(end) / (1 - MARGIN), 1))

    def _logmap(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = broadcast(x, y)
        half_sinh = self._half_distance_sinh(x, y)
        _, x_factor = self._in_unit_ball(x)
        _, y_factor = self._in_unit_ball(y)
        # This has the direction of the Moebius sum of -x and y.
        toward_y = scaled(y - x, (y_factor / x_factor).square())
        toward_y = toward_y - scaled(x, (half_sinh / x_factor).square())
        return scaled(toward_y, self._distance_over_sinh(half_sinh))

    # The trainer's step, in NumPy.

    def riemannian_gradient(self, X: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        points = X.reshape(-1, X.shape[-1])
        # In the ball's coordinates, a vector of length one has this norm.
        unit_norms = (1 - self.curvature * row_products(points, points)) / 2
        return (gradient.reshape(points.shape) * unit_norms).reshape(X.shape)

    def _follow_geodesics(self, points: np.ndarray, steps: np.ndarray, limit: float) -> None:
        norms, radii = self._step_lengths(steps, limit)
        reach = np.tanh(radii / 2)
        steps *= self._radius * reach / norms  # Now each is where its step would lead from the centre.
        point_squares = self.curvature * row_products(points, points)
        step_squares = reach**2
        sum_squares = point_squares + step_squares + 2 * self.curvature * row_products(points, steps)
        a, b = _moebius_coefficients(point_squares, step_squares, sum_squares)
        steps *= b
        steps += points * a
        steps += points

    @in_numpy
    def restore(self, X: np.ndarray, tolerance: float) -> np.ndarray | None:
        rows = X.reshape(-1, X.shape[-1])
        # Only a row near the rim needs its norm in float64. A row that holds NaN counts as near.
        is_well_inside = row_products(rows, rows)[:, 0] < 0.999 * self._largest_norm**2
        if is_well_inside.all():
            return X
        (near,) = np.nonzero(~is_well_inside)
        values = rows[near].astype(np.float64)
        if not np.isfinite(values).all():
            return None
        rounding = max(float(np.finfo(X.dtype).eps), 1e-14)
        is_outside = np.linalg.norm(values, axis=1) > self._largest_norm * (1 + rounding)
        rows[near[is_outside]] = self.closed_form_projection(values[is_outside])
        return rows.reshape(X.shape)
