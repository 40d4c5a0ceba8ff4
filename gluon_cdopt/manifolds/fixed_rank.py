"""Low rank."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np

from .. import _checks
from .._arrays import Tensor, legacy, operators
from .._kernels import matmul, swap_last_axes
from ._inequality import InequalitySet, decomposable
from ._matrix import RANK_THRESHOLD, matrix_shape, transposed
from .base import in_numpy

# How many random combinations of a matrix's columns, beyond its rank, are taken to find their span.
OVERSAMPLING = 4


class FixedRank(InequalitySet):
    """Matrices of rank at most `rank`. ``A(X) = X``, and `project` truncates the SVD.

    `C` holds the singular values, with zeros in place of the `rank` largest. The weight is stored
    whole, so this saves no memory.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, p)``. `C` has shape ``(..., min(n, p))``.
    rank : int
        From 1 to ``min(n, p)``.

    Examples
    --------
    >>> FixedRank((2, 2), rank=1).project(np.diag([3.0, 1.0])).tolist()
    [[3.0, 0.0], [0.0, 0.0]]
    """

    # The optimizer gets the gradient's tangent part. That is zero at an optimum, so an optimizer may
    # scale it entry by entry without moving the optimum.
    has_own_metric = True
    one_rate_per_block = False

    def __init__(self, var_shape: Any, rank: int) -> None:
        super().__init__(var_shape)
        self.rank = _checks.size("rank", rank)
        full_rank = min(matrix_shape(self))
        if self.rank > full_rank:
            raise ValueError(f"rank must be at most {full_rank} for {self!r}, got {rank}")

    def A(self, X: Tensor) -> Tensor:
        return X

    def C(self, X: Tensor) -> Tensor:
        F = operators(X)
        ndim = len(self.var_shape)
        n, p = self.var_shape[-2:]
        # MXNet has an SVD only for wide matrices, and only among its NumPy-like operators.
        wide = swap_last_axes(X, ndim) if n > p else X
        numpy_operators = mx.np if F is mx.nd else mx.sym.np
        svd = numpy_operators.linalg.svd(decomposable(wide).as_np_ndarray())
        left, values_without_gradient, right = (legacy(svd[i]) for i in range(3))

        singular_values = (matmul(left, wide, transpose_a=True) * right).sum(axis=-1)
        positions = F.cumsum(F.ones_like(values_without_gradient), axis=ndim - 2)  # 1, 2, 3, ...
        return singular_values * (positions > self.rank)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        left, singular_values, right = np.linalg.svd(values, full_matrices=False)
        kept = slice(self.rank)
        return (left[..., kept] * singular_values[..., None, kept]) @ right[..., kept, :]

    def riemannian_gradient(self, X: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The part of `gradient` that is tangent to the matrices of this rank."""
        # A few random combinations of the columns of X have its span, and a much cheaper SVD.
        combinations = np.random.RandomState(0).standard_normal((X.shape[-1], self.rank + OVERSAMPLING))
        left, singular_values, _ = np.linalg.svd(X @ combinations.astype(X.dtype), full_matrices=False)
        column_basis = left[..., : self.rank]
        row_basis, _ = np.linalg.qr(transposed(X) @ column_basis)

        normal_part = gradient - column_basis @ (transposed(column_basis) @ gradient)
        normal_part -= normal_part @ row_basis @ transposed(row_basis)
        # A matrix of lower rank may still gain rank in any direction, so it keeps its whole gradient.
        has_the_rank = singular_values[..., self.rank - 1] > RANK_THRESHOLD * singular_values[..., 0]
        return gradient - normal_part * has_the_rank[..., None, None]

    @in_numpy
    def cap_step(self, old: np.ndarray, new: np.ndarray, fraction: float) -> np.ndarray:
        return new  # A is the identity, and the projection is exact, so no step is too long.

    def _project_in_place(self, blocks: np.ndarray) -> None:
        projected = self.closed_form_projection(blocks.astype(np.float64))
        rounding = max(np.finfo(blocks.dtype).eps, 1e-14) * np.linalg.norm(projected, axis=(1, 2))
        is_outside = np.linalg.norm(blocks - projected, axis=(1, 2)) > rounding
        blocks[is_outside] = projected[is_outside]
