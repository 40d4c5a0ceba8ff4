"""Restoring nearly orthonormal matrices in NumPy, by the Newton-Schulz iteration.

One pass of that iteration is Stiefel's `A`. With the residual ``E = X'X - I``,

    X - A(X) = X E / 2    and    C(A(X)) = E^2 (E - 3 I) / 4.

So two numbers tell whether `X` is within tolerance, without computing ``A(X)``. Throughout this file,
`squared_norm` is an upper bound on ``||E||_F^2``, and `norm_of_square` is one on ``||E^2||_F``.

`X` has four axes: the members, the matrices of each member, and a matrix's rows and columns. With `by_rows`,
it is the rows that are orthonormal, and ``E = X X' - I``.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from .. import _kernels
from ._matrix import transposed
from .base import MAX_RESTORING_PASSES, row_products

# A large matrix's two bounds are estimated from its products with this many random vectors, the probes.
PROBE_COUNT = 16
# Safety margins, each of which fails about once in 10^9 (the lower tail of a sum of chi-squared variables).
# The estimate of ||E^2|| is multiplied by the first. That of ||E||^2 is raised by the second times ||E^2||.
PROBE_MARGIN = 4
PROBE_SLACK = 2.3


def orthonormalize(
    X: np.ndarray, by_rows: bool, tolerance: float, goal: float, passes_left: int = MAX_RESTORING_PASSES
) -> bool:
    """Apply `A`, in place, to each member ``X[i]`` that is outside `tolerance`, until it is within `goal`.

    Returns whether that worked. If it did not, `X` is unchanged.
    """
    vectors_per_matrix = X.shape[-2] if by_rows else X.shape[-1]
    vectors_per_member = X.shape[1] * vectors_per_matrix

    if vectors_per_matrix > _kernels.MAX_COLUMNS_WITHOUT_PROBES:
        residual = None
        squared_norm, norm_of_square = _bounds_from_probes(X, by_rows)
    else:
        residual = _residual(X, by_rows)
        squared_norm = _sums_of_squares(residual)
        total = sum(squared_norm.tolist())
        if total <= tolerance:
            # ||E^2|| <= ||E||^2 spares a product. Most steps end here, so all members are tested at once.
            if _is_within(total, total, vectors_per_member, tolerance):
                return True
            norm_of_square = squared_norm
        else:
            norm_of_square = np.sqrt(_sums_of_squares(residual @ residual))

    is_within = _is_within(squared_norm, norm_of_square, vectors_per_member, tolerance)
    if is_within.all():
        return True
    worst = float(norm_of_square.max())
    if passes_left == 0 or not math.isfinite(worst):
        return False

    outside = ~is_within if is_within.any() else slice(None)  # A slice takes no copy, as a mask would.
    start = X[outside]
    residual = _residual(start, by_rows) if residual is None else residual[outside]
    if worst > 1 and passes_left == MAX_RESTORING_PASSES:
        start, residual = _scaled_to_converge(start, residual, norm_of_square[outside])
    end = _apply_A(start, residual, by_rows)

    # The new residual is no larger than the square of the old one, so it often need not be measured.
    if not _is_within(worst**2, worst**2, vectors_per_member, goal):
        has_converged = orthonormalize(end, by_rows, goal, goal, passes_left - 1)
        if not has_converged:
            return False
    X[outside] = end
    return True


def _is_within(squared_norm: Any, norm_of_square: Any, vectors: int, tolerance: float) -> Any:
    """Whether the bounds prove that a member of so many `vectors` is within tolerance."""
    largest = norm_of_square**0.5  # No eigenvalue of E is larger in size.
    moves_little = squared_norm * (1 + largest) <= 4 * tolerance**2 * vectors * (1 - largest)
    ends_feasible = norm_of_square * (3 + largest) <= 4 * tolerance
    return moves_little & ends_feasible


def _residual(X: np.ndarray, by_rows: bool) -> np.ndarray:
    gram = X @ transposed(X) if by_rows else transposed(X) @ X
    _add_to_diagonals(gram, -1)
    return gram


def _apply_A(X: np.ndarray, residual: np.ndarray, by_rows: bool) -> np.ndarray:
    """``X (I - E / 2)``. It overwrites the `residual` with that factor."""
    factor = residual
    factor *= -0.5
    _add_to_diagonals(factor, 1)
    return factor @ X if by_rows else X @ factor


def _scaled_to_converge(
    X: np.ndarray, residual: np.ndarray, norm_of_square: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`X` scaled down so that no singular value is above sqrt(2), and its new residual.

    From there the iteration converges. One pass leaves no value above 1, so this is needed only once.
    """
    gram_scale = np.minimum(1, 2 / (1 + np.sqrt(norm_of_square)))[:, None, None, None]
    scaled_residual = residual * gram_scale
    _add_to_diagonals(scaled_residual, gram_scale[..., 0] - 1)
    return X * np.sqrt(gram_scale), scaled_residual


def _bounds_from_probes(X: np.ndarray, by_rows: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each member's `squared_norm` and `norm_of_square`, from four thin products and no Gram matrix."""
    rows = X if by_rows else transposed(X)

    def times_residual(vectors: np.ndarray) -> np.ndarray:
        return rows @ transposed(transposed(vectors) @ rows) - vectors

    once = times_residual(_probes(rows.shape[-2], X.dtype))
    twice = times_residual(once)
    norm_of_square = PROBE_MARGIN * np.sqrt(_sums_of_squares(twice))
    squared_norm = _sums_of_squares(once) + PROBE_SLACK * math.sqrt(X.shape[1]) * norm_of_square
    return squared_norm, norm_of_square


@functools.lru_cache(maxsize=64)
def _probes(length: int, dtype: np.dtype) -> np.ndarray:
    # The seed is fixed, since every worker of a cluster, and a resumed run, must decide alike.
    vectors = np.random.RandomState(0).standard_normal((length, PROBE_COUNT))
    return (vectors / math.sqrt(PROBE_COUNT)).astype(dtype)


def _sums_of_squares(members: np.ndarray) -> np.ndarray:
    """One sum for each index of the first axis."""
    if len(members) == 1:
        return np.vdot(members, members)[None]
    rows = members.reshape(len(members), -1)
    return row_products(rows, rows)[:, 0]


def _add_to_diagonals(matrices: np.ndarray, value: Any) -> None:
    """Add `value` to the diagonal of each of a contiguous batch of square matrices."""
    entries = matrices.reshape(*matrices.shape[:-2], -1)
    entries[..., :: matrices.shape[-1] + 1] += value
