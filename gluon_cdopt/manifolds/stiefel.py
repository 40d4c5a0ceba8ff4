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
from ._matrix import GramManifold, polar_factor, require_full_rank, transposed
from .base import MAX_RESTORING_PASSES, Fold, Manifold, in_numpy, row_products

PROBE_COUNT = 16
# Once in 10^9, sixteen probes underestimate ||E^2|| by more than the first factor, or ||E||^2 by more
# than the second times ||E^2||. Both are lower tails of sums of chi-squared variables.
PROBE_MARGIN, PROBE_SLACK = 4, 2.3
# Values that were assigned end this many times nearer to their projection than the tolerance asks.
HEADROOM = 16


@functools.lru_cache(maxsize=64)
def _probes(width: int, dtype: np.dtype) -> np.ndarray:
    # A fixed seed: every worker, and a resumed run, must decide alike.
    vectors = np.random.RandomState(0).standard_normal((width, PROBE_COUNT))
    return (vectors / math.sqrt(PROBE_COUNT)).astype(dtype)


def _squares(members: np.ndarray) -> np.ndarray:
    if len(members) == 1:
        return np.vdot(members, members)[None]
    flat = members.reshape(len(members), -1)
    return row_products(flat, flat)[:, 0]


def _add_to_diagonals(squares: np.ndarray, value: Any) -> np.ndarray:
    squares.reshape(*squares.shape[:-2], -1)[..., :: squares.shape[-1] + 1] += value
    return squares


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
    _by_rows = False

    def for_transpose(self) -> Manifold | None:
        twin = copy.copy(self)
        twin._by_rows = True
        twin.var_shape = (*self.var_shape[:-2], self._p, self._n)
        return twin

    def _gram(self, X: Tensor, scale: float = 1.0) -> Tensor:
        return _kernels.gram(X, self.var_shape, self._by_rows, scale)

    def A(self, X: Tensor) -> Tensor:
        if self._n * self._p <= _kernels.MAX_ENTRIES_WITHOUT_IDENTITY:
            return 1.5 * X + self._mix(X, self._gram(X, -0.5))
        return self._mix(X, self._mixer(X))

    def _mixer(self, X: Tensor) -> Tensor:
        """``1.5 I - 0.5 G``, with shape ``(..., p, p)``."""
        part = self._gram(X, -0.5)
        return part + identity_like(part, 1.5)

    def _mix(self, X: Tensor, symmetric: Tensor) -> Tensor:
        if self._by_rows:
            return times(symmetric, X, self.var_shape)
        return times(X, symmetric, self.var_shape, transposed=True)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return polar_factor(values)

    def squared_violation(self, X: Tensor) -> Tensor:
        half = _kernels.half_gram(X, self.var_shape, self._by_rows)
        residual = stop_gradient(half) - identity_like(half)
        # The gradient is 4 X C: one product, and no backward pass over the p by p matrices.
        return inner(residual, residual) + 4 * gradient_only(inner(half, residual))

    def fold(self, X: Tensor, rows: int, axis: int | None) -> Fold | None:
        if axis is None:
            return None
        (units, width), size, p = self.var_shape, self._n * self._p, self._p
        # What each form adds to a forward and backward pass, in multiply-adds.
        mixer = 2 * size * p + ELEMENTWISE_COST * (size + 8 * p**2)
        costs = {"weight": mixer + 3 * size * p}
        if axis == (0 if self._by_rows else 1):
            costs["gram"] = mixer + 3 * rows * p**2 + 4 * OPERATOR_COST
        if axis == 0:
            passes = 2 * size + 6 * rows * units
            costs["gram-free"] = 6 * rows * size + ELEMENTWISE_COST * passes + 4 * OPERATOR_COST
        form = _kernels.cheapest(costs)
        if form == "gram":
            return functools.partial(times, matrix=self._mixer(X), shape=(rows, p), transposed=True, inner=p)
        if form == "gram-free":
            return lambda h: (
                1.5 * h
                + times(
                    times(-0.5 * h, X, (rows, width), inner=units),
                    X,
                    (rows, units),
                    transposed=True,
                    inner=width,
                )
            )
        return None

    @in_numpy
    def restore(self, X: Any, tolerance: float) -> Any:
        return self._restore_to(X, tolerance, tolerance / HEADROOM)

    def retract(self, old: np.ndarray, new: np.ndarray, fraction: float, tolerance: float) -> Any:
        new[...] = self.cap_step(old, new, fraction)
        return self._restore_to(new, tolerance, tolerance)  # The next step would undo a further pass.

    def _restore_to(self, X: np.ndarray, tolerance: float, goal: float) -> np.ndarray | None:
        members = X.reshape(self.members, -1, *X.shape[-2:])
        if 2 * np.finfo(X.dtype).eps * math.sqrt(members.shape[1]) * self._p > tolerance:
            return super().restore(X, tolerance)  # Rounding matters, so it must be measured.
        end = self._restored(members, tolerance, goal, MAX_RESTORING_PASSES)
        return None if end is None else end.reshape(X.shape)

    def _restored(self, X: np.ndarray, tolerance: float, goal: float, passes: int) -> np.ndarray | None:
        """In place, apply `A` to each member, ``X[i]``, that is outside `tolerance` until it meets `goal`.

        With ``E = C(X)``, `size` is at least ``||E||^2`` and `drift` at least ``||E^2||``. They settle
        everything, because ``X - A(X) = X E / 2`` and ``C(A(X)) = E^2 (E - 3 I) / 4``.
        """
        squared_norm = X.shape[1] * self._p

        def is_within(size: Any, drift: Any, limit: float) -> Any:
            largest = drift**0.5  # No eigenvalue of E is larger.
            is_near = size * (1 + largest) <= 4 * limit**2 * squared_norm * (1 - largest)
            return is_near & (drift * (3 + largest) <= 4 * limit)

        if self._p > _kernels.MAX_COLUMNS_WITHOUT_PROBES:
            residual, (size, drift) = None, self._probed(X)
        else:
            residual = self._residual(X)
            size = drift = _squares(residual)
            if not (total := sum(size.tolist())) <= tolerance:
                drift = np.sqrt(_squares(residual @ residual))
            elif is_within(total, total, tolerance):  # The usual case, in the fewest calls.
                return X
        worst = float(drift.max())
        if (stays := is_within(size, drift, tolerance)).all():
            return X
        if not (passes and math.isfinite(worst)):
            return None
        moves = ~stays if stays.any() else slice(None)
        start, drift = X[moves], drift[moves]
        mixer = self._residual(start) if residual is None else residual[moves]
        # From singular values up to sqrt(2), A converges, and leaves none above 1.
        if worst > 1 and passes == MAX_RESTORING_PASSES:
            shrink = np.minimum(1, 2 / (1 + np.sqrt(drift)))[:, None, None, None]
            start, mixer = start * np.sqrt(shrink), _add_to_diagonals(mixer * shrink, shrink[..., 0] - 1)
        mixer *= -0.5
        _add_to_diagonals(mixer, 1)
        end = mixer @ start if self._by_rows else start @ mixer
        # The new residual is no larger than the square of the old one.
        if not is_within(worst**2, worst**2, goal) and self._restored(end, goal, goal, passes - 1) is None:
            return None
        X[moves] = end
        return X

    def _residual(self, X: np.ndarray) -> np.ndarray:
        return _add_to_diagonals(X @ transposed(X) if self._by_rows else transposed(X) @ X, -1)

    def _probed(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`size` and `drift` from a few random vectors, without the Gram matrix."""
        rows, probes = X if self._by_rows else transposed(X), _probes(self._p, X.dtype)
        once = rows @ transposed(transposed(probes) @ rows) - probes
        drift = PROBE_MARGIN * np.sqrt(_squares(rows @ transposed(transposed(once) @ rows) - once))
        return _squares(once) + PROBE_SLACK * math.sqrt(X.shape[1]) * drift, drift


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

    any_batch = True
    for_transpose = Stiefel.for_transpose

    def __init__(self, var_shape: Any) -> None:
        super().__init__(var_shape)
        if self._n != self._p:
            raise ValueError(f"SpecialOrthogonal needs a square var_shape (..., n, n), got {self.var_shape}")

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        left, singular_values, right = np.linalg.svd(values)
        require_full_rank(singular_values)
        left[..., -1] *= np.sign(np.linalg.det(left @ right))[..., None]
        return left @ right

    @in_numpy
    def restore(self, X: Any, tolerance: float) -> Any:
        is_rotation = np.isfinite(X).all() and (np.linalg.slogdet(X)[0] > 0).all()
        return super().restore(X, tolerance) if is_rotation else None  # It keeps the determinant's sign.
