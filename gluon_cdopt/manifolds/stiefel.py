"""Orthonormal columns."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import numpy as np

from .. import _kernels
from .._arrays import Tensor, gradient_only, stop_gradient
from .._kernels import ELEMENTWISE_COST, OPERATOR_COST, identity_like, inner, times
from ._matrix import GramManifold, polar_factor, require_full_rank
from ._newton_schulz import orthonormalize
from .base import Fold, Manifold, in_numpy

# `restore` brings a point that is outside the tolerance this many times nearer than the tolerance asks,
# so that a weight which the user wrote ends very near its projection.
HEADROOM = 16


class Stiefel(GramManifold):
    """Orthonormal columns: ``C(X) = X'X - I`` and ``A(X) = X (I - C / 2)``.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, p)`` with ``n >= p``. `C` has shape ``(..., p, p)``.

    Examples
    --------
    >>> X = Stiefel((5, 2)).Init_point().asnumpy()
    >>> np.allclose(X.T @ X, np.eye(2), atol=1e-6)
    True
    """

    any_batch = True
    has_constant_norm = True
    # True on the copy that `for_transpose` makes, whose matrices are (p, n) and have orthonormal rows.
    _by_rows = False

    def for_transpose(self) -> Manifold | None:
        by_rows = copy.copy(self)
        by_rows._by_rows = True
        by_rows.var_shape = (*self.var_shape[:-2], self._p, self._n)
        return by_rows

    def _gram(self, X: Tensor, scale: float = 1.0) -> Tensor:
        return _kernels.gram(X, self.var_shape, self._by_rows, scale)

    def A(self, X: Tensor) -> Tensor:
        if self._n * self._p <= _kernels.MAX_ENTRIES_WITHOUT_IDENTITY:
            return 1.5 * X + self._times_symmetric(X, self._gram(X, -0.5))
        return self._times_symmetric(X, self._factor(X))

    def _factor(self, X: Tensor) -> Tensor:
        """What `A` multiplies `X` by: ``1.5 I - 0.5 X'X``, with shape ``(..., p, p)``."""
        scaled_gram = self._gram(X, -0.5)
        return scaled_gram + identity_like(scaled_gram, 1.5)

    def _times_symmetric(self, X: Tensor, symmetric: Tensor) -> Tensor:
        """`X` times a symmetric ``(..., p, p)`` matrix, on the side that combines its orthonormal vectors."""
        if self._by_rows:
            return times(symmetric, X, self.var_shape)
        return times(X, symmetric, self.var_shape, transposed=True)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return polar_factor(values)

    def squared_violation(self, X: Tensor) -> Tensor:
        # The first term gives the value. The second gives the gradient, 4 X C, in one product, where
        # autograd would go back through several p by p matrices.
        gram = _kernels.half_gram(X, self.var_shape, self._by_rows)
        residual = stop_gradient(gram) - identity_like(gram)
        return inner(residual, residual) + 4 * gradient_only(inner(gram, residual))

    def fold(self, X: Tensor, rows: int, axis: int | None) -> Fold | None:
        if axis is None:
            return None
        form = _kernels.cheapest(self._costs_of_forms(rows, axis))
        if form == "gram":
            p = self._p
            return functools.partial(times, matrix=self._factor(X), shape=(rows, p), transposed=True, inner=p)
        if form == "gram-free":
            return functools.partial(self._apply_factor_without_gram, X, rows)
        return None

    def _costs_of_forms(self, rows: int, axis: int) -> dict[str, float]:
        """What each way to apply `A` adds to a layer's forward and backward pass, in multiply-adds.

        "weight" computes ``A(X)``. "gram" multiplies the activations by `_factor`. "gram-free"
        multiplies them by `X` and then by its transpose, and so never forms a Gram matrix.
        """
        p = self._p
        entries = self._n * p
        factor_cost = 2 * entries * p + ELEMENTWISE_COST * (entries + 8 * p**2)
        costs: dict[str, float] = {"weight": factor_cost + 3 * entries * p}
        short_axis = 0 if self._by_rows else 1
        if axis == short_axis:
            costs["gram"] = factor_cost + 3 * rows * p**2 + 4 * OPERATOR_COST
        if axis == 0:
            entries_passed_over = 2 * entries + 6 * rows * self.var_shape[0]
            costs["gram-free"] = (
                6 * rows * entries + ELEMENTWISE_COST * entries_passed_over + 4 * OPERATOR_COST
            )
        return costs

    def _apply_factor_without_gram(self, X: Tensor, rows: int, outputs: Tensor) -> Tensor:
        """``outputs @ (1.5 I - 0.5 X X')``, for a layer's `outputs` of shape ``(rows, len(X))``."""
        units, width = self.var_shape
        times_X = times(-0.5 * outputs, X, (rows, width), inner=units)
        times_gram = times(times_X, X, (rows, units), transposed=True, inner=width)
        return 1.5 * outputs + times_gram

    @in_numpy
    def restore(self, X: Any, tolerance: float) -> Any:
        return self._orthonormalize(X, tolerance, goal=tolerance / HEADROOM)

    def retract(self, old: np.ndarray, new: np.ndarray, fraction: float, tolerance: float) -> Any:
        new[...] = self.cap_step(old, new, fraction)
        # Headroom would be wasted here, since the next step moves the point off again.
        return self._orthonormalize(new, tolerance, goal=tolerance)

    def _orthonormalize(self, X: np.ndarray, tolerance: float, goal: float) -> np.ndarray | None:
        """`restore`, where a member that is outside `tolerance` is brought to within `goal`."""
        members = X.reshape(self.members, -1, *X.shape[-2:])
        rounding = 2 * np.finfo(X.dtype).eps * math.sqrt(members.shape[1]) * self._p
        if rounding > tolerance:  # The fast way's bounds ignore rounding. The general way measures it.
            return super().restore(X, tolerance)
        has_converged = orthonormalize(members, self._by_rows, tolerance, goal)
        return members.reshape(X.shape) if has_converged else None


class Grassmann(Stiefel):
    """Subspaces, each held as an orthonormal basis: the formulas of `Stiefel`.

    Use it when the loss depends only on the span of the columns.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, p)`` with ``n >= p``.

    Examples
    --------
    >>> Grassmann((5, 2)).Init_point().shape
    (5, 2)
    """


class SpecialOrthogonal(Stiefel):
    """Rotations: the formulas of `Stiefel`, on square matrices with determinant +1.

    `C` does not see the determinant's sign; projecting and training enforce it.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, n)``.

    Examples
    --------
    >>> rotation = SpecialOrthogonal((2, 2)).project(np.diag([2.0, -1.0]))
    >>> round(np.linalg.det(rotation), 6)
    1.0
    """

    # A subclass that overrides the projection loses these short cuts, unless it states that they still hold.
    any_batch = True
    for_transpose = Stiefel.for_transpose

    def __init__(self, var_shape: Any) -> None:
        super().__init__(var_shape)
        if self._n != self._p:
            raise ValueError(f"SpecialOrthogonal needs a square var_shape (..., n, n), got {self.var_shape}")

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        left, singular_values, right = np.linalg.svd(values)
        require_full_rank(singular_values)
        # If the nearest orthogonal matrix is a reflection, flip the direction of the smallest singular value.
        left[..., -1] *= np.sign(np.linalg.det(left @ right))[..., None]
        return left @ right

    @in_numpy
    def restore(self, X: Any, tolerance: float) -> Any:
        # The iteration keeps the sign of the determinant, so a reflection must be left to `project`.
        if not (np.isfinite(X).all() and (np.linalg.slogdet(X)[0] > 0).all()):
            return None
        return super().restore(X, tolerance)
