"""Unit norm, of a whole tensor or of each row."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from .._ops import (
    Tensor,
    gradient_only,
    inner,
    needs_gradient,
    operators,
    scale_rows,
    squared_norms,
    stop_gradient,
)
from .base import DegeneratePoint, Manifold

# Up to these lengths, a float32 product gives a squared norm to 1e-5 on every BLAS kernel tried.
LONGEST_ACCURATE_VECTOR = 2**20
LONGEST_ACCURATE_ROW = 2**18


def _squared_norm_in_pieces(X: Tensor, length: int) -> Tensor:
    vector, step = X.reshape((-1,)), LONGEST_ACCURATE_VECTOR
    fixed = stop_gradient(vector)
    pieces = (fixed.slice_axis(axis=0, begin=i, end=min(i + step, length)) for i in range(0, length, step))
    value = operators(X).add_n(*(inner(piece, piece) for piece in pieces))
    # Each piece's own gradient would be as large as X.
    return value + 2 * gradient_only(inner(vector, fixed)) if needs_gradient(X) else value


class UnitBlocks(Manifold):
    """Each of `_blocks` equal runs of the variable has norm one."""

    tall = False
    _residual_shape: tuple[int, ...] = (1,)

    def C(self, X: Tensor) -> Tensor:
        return (self._squares(X) - 1).reshape(self._residual_shape)

    def A(self, X: Tensor) -> Tensor:
        return scale_rows(X, self._factors(X), self.var_shape, self._blocks)

    def _squares(self, X: Tensor) -> Tensor:
        length = math.prod(self.var_shape) // self._blocks
        if self._blocks == 1:
            return (
                squared_norms(X) if length <= LONGEST_ACCURATE_VECTOR else _squared_norm_in_pieces(X, length)
            )
        if length <= LONGEST_ACCURATE_ROW:
            return squared_norms(X, self._blocks)
        return X.reshape((self._blocks, -1)).square().sum(axis=1, keepdims=True)  # Slow, but compensated.

    def _factors(self, X: Tensor) -> Tensor:
        """What `A` multiplies each block by, with shape ``(blocks, 1)``."""
        return 2 / (1 + self._squares(X))

    def _closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        blocks = values.reshape(self._blocks, -1)
        largest = np.abs(blocks).max(axis=1, keepdims=True)
        if not largest.all():
            raise DegeneratePoint("it is zero" if self._blocks == 1 else f"row {largest.argmin()} is zero")
        blocks = blocks / largest
        return (blocks / np.linalg.norm(blocks, axis=1, keepdims=True)).reshape(values.shape)

    def _restore(self, X: NDArray, tolerance: float) -> NDArray:
        squares = self._squares(X)
        values = squares.asnumpy().astype(np.float64)
        rounding = 8 * np.finfo(X.dtype).eps * math.sqrt(self._blocks)
        if rounding > tolerance / 2 or not ((values > 1e-6) & (values < 1e6)).all():
            return super()._restore(X, tolerance)
        # A leaves a block of squared norm s with the residual -((s - 1) / (s + 1))^2.
        if np.linalg.norm(((values - 1) / (values + 1)) ** 2) <= tolerance / 2:
            return X
        return scale_rows(X, operators(X).rsqrt(squares), self.var_shape, self._blocks)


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

    def __init__(self, var_shape: Any) -> None:
        super().__init__(var_shape)
        self._blocks = math.prod(self.var_shape[:-1])
        self._residual_shape = (*self.var_shape[:-1], 1)
