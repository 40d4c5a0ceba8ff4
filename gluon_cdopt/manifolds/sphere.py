"""Unit norm, of a whole tensor or of each row."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import _kernels
from .._arrays import Tensor, operators
from .._kernels import scale_columns, scale_rows, squared_norm, squared_norms
from .base import DegeneratePoint, Fold, Manifold, in_numpy, row_products


class UnitBlocks(Manifold):
    """Each block of the variable has norm one."""

    tall = False
    any_batch = True
    has_constant_norm = True

    @property
    def _is_one_block(self) -> bool:
        return self.block_size == math.prod(self.var_shape)

    def C(self, X: Tensor) -> Tensor:
        leading = self.var_shape[: -self.block_axes] if self.block_axes else ()
        return (self._squares(X) - 1).reshape((*leading, 1))

    def A(self, X: Tensor) -> Tensor:
        return self._scaled(X, self._factors(X))

    def _squares(self, X: Tensor) -> Tensor:
        return (squared_norm if self._is_one_block else squared_norms)(X, self.block_size)

    def _factors(self, X: Tensor) -> Tensor:
        """What `A` multiplies each block by, with shape ``(blocks, 1)``."""
        return 2 / (1 + self._squares(X))

    def _scaled(self, X: Tensor, factors: Tensor) -> Tensor:
        if self._is_one_block:
            return operators(X).dot(factors, X.reshape((1, -1))).reshape(self.var_shape)
        return scale_rows(X, factors, self.block_size).reshape(self.var_shape)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        blocks = values.reshape(-1, self.block_size)
        largest = np.abs(blocks).max(axis=1, keepdims=True)
        if not largest.all():
            cause = "it is zero" if self._is_one_block else f"row {largest.argmin()} is zero"
            raise DegeneratePoint(cause, largest == 0)
        blocks = blocks / largest
        return (blocks / np.linalg.norm(blocks, axis=1, keepdims=True)).reshape(values.shape)

    def fold(self, X: Tensor, rows: int, axis: int | None) -> Fold | None:
        if axis != 0 and not self._is_one_block:
            return None
        outputs = min(self.var_shape) if axis is None else self.var_shape[axis]
        if _kernels.cheapest({"weight": math.prod(self.var_shape), "scaled": rows * outputs}) == "weight":
            return None
        factors = self._factors(X).reshape((1, -1))
        return lambda h: scale_columns(h, factors, (rows, outputs))

    @in_numpy
    def restore(self, X: Any, tolerance: float) -> Any:
        blocks = X.reshape(-1, self.block_size)
        if 2 * np.finfo(X.dtype).eps * math.sqrt(len(blocks) / self.members) > tolerance:
            return super().restore(X, tolerance)  # Rounding matters, so it must be measured.
        if self.block_size > _kernels.LONGEST_ACCURATE_VECTOR:
            squares = np.einsum("ij,ij->i", blocks, blocks, dtype=np.float64).reshape(self.members, -1)
        else:
            squares = row_products(blocks, blocks).reshape(self.members, -1)
        if not 1e-6 < squares.min() <= squares.max() < 1e6:
            return None
        # A moves a block by the root of this, as a share of its norm, and leaves minus this as its residual.
        drift = np.square((squares - 1) / (squares + 1))
        is_far = row_products(drift, squares) > tolerance**2 * squares.sum(axis=1, keepdims=True)
        moves = is_far | (row_products(drift, drift) > tolerance**2)
        if moves.any():
            blocks *= np.where(moves, 1 / np.sqrt(squares), 1).reshape(-1, 1).astype(X.dtype)
        return blocks.reshape(X.shape)


class Sphere(UnitBlocks):
    """Tensors of norm one: ``C(X) = sum(X * X) - 1`` and ``A(X) = 2 X / (1 + sum(X * X))``.

    Parameters
    ----------
    var_shape : tuple of int
        Any shape. `C` has shape ``(1,)``.

    Examples
    --------
    >>> Sphere((2,)).project(np.array([3.0, 4.0]))
    array([0.6, 0.8])
    """


class Oblique(UnitBlocks):
    """Rows of norm one: the formulas of `Sphere`, along the last axis.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., p)``. `C` has shape ``(..., 1)``.

    Examples
    --------
    >>> Oblique((2, 2)).project(np.array([[3.0, 4.0], [0.0, 2.0]])).tolist()
    [[0.6, 0.8], [0.0, 1.0]]
    """

    block_axes = 1
