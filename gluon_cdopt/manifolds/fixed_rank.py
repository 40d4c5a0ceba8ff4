"""Low rank."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from .. import _checks
from .._arrays import Tensor, legacy, operators
from .._kernels import matmul, swap_last_axes
from .._reads import Task
from ._inequality import decomposable, project_outsiders
from ._matrix import matrix_shape
from .base import Manifold


class FixedRank(Manifold):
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

    tall = False
    block_axes = 2
    any_batch = True
    has_inequalities = True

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

    def cap_step(self, old: NDArray, new: NDArray, fraction: float) -> NDArray:
        return new  # A is valid at any distance.

    def restore(self, X: NDArray, tolerance: float) -> Task:
        return project_outsiders(self, X, tolerance, self._contains)

    def _contains(self, blocks: np.ndarray) -> np.ndarray:
        values = np.linalg.svd(blocks.astype(np.float64), compute_uv=False)
        rounding = max(np.finfo(blocks.dtype).eps, 1e-14) * np.linalg.norm(values, axis=1)
        return np.linalg.norm(values[:, self.rank :], axis=1) <= rounding
