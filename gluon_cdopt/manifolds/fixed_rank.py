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

    # Along the set, its gradient vanishes at an optimum, so any optimizer may scale it.
    has_own_metric, one_rate_per_block = True, False

    def __init__(self, var_shape: Any, rank: int) -> None:
        super().__init__(var_shape)
        self.rank, largest = _checks.size("rank", rank), min(matrix_shape(self))
        if self.rank > largest:
            raise ValueError(f"rank must be at most {largest} for {self!r}, got {rank}")

    def A(self, X: Tensor) -> Tensor:
        return X

    def C(self, X: Tensor) -> Tensor:
        F, (n, p) = operators(X), self.var_shape[-2:]
        wide = swap_last_axes(X, len(self.var_shape)) if n > p else X  # MXNet's SVD takes no other.
        svd = (mx.np if F is mx.nd else mx.sym.np).linalg.svd(decomposable(wide).as_np_ndarray())
        left, right = legacy(svd[0]), legacy(svd[2])
        values = (matmul(left, wide, transpose_a=True) * right).sum(axis=-1)
        places = F.cumsum(F.ones_like(legacy(svd[1])), axis=len(self.var_shape) - 2)
        return values * (places > self.rank)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        left, singular_values, right = np.linalg.svd(values, full_matrices=False)
        kept = slice(self.rank)
        return (left[..., kept] * singular_values[..., None, kept]) @ right[..., kept, :]

    def riemannian_gradient(self, X: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        # A few mixtures of its columns span a matrix of low rank, for much less than its SVD.
        mixtures = np.random.RandomState(0).standard_normal((X.shape[-1], self.rank + 4)).astype(X.dtype)
        left, values, _ = np.linalg.svd(X @ mixtures, full_matrices=False)
        left = left[..., : self.rank]
        right = np.linalg.qr(transposed(X) @ left)[0]
        across = gradient - left @ (transposed(left) @ gradient)
        across -= across @ right @ transposed(right)
        # From a matrix of lower rank, the set goes on in every direction.
        return (
            gradient
            - across * (values[..., self.rank - 1] > RANK_THRESHOLD * values[..., 0])[..., None, None]
        )

    @in_numpy
    def cap_step(self, old: np.ndarray, new: np.ndarray, fraction: float) -> np.ndarray:
        return new  # A is valid at any distance.

    def _bring_inside(self, blocks: np.ndarray) -> None:
        nearest = self.closed_form_projection(blocks.astype(np.float64))
        rounding = max(np.finfo(blocks.dtype).eps, 1e-14) * np.linalg.norm(nearest, axis=(1, 2))
        outside = np.linalg.norm(blocks - nearest, axis=(1, 2)) > rounding
        blocks[outside] = nearest[outside]
