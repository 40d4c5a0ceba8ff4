"""Unit norm, of a whole tensor or of each row."""

from __future__ import annotations

import math

import numpy as np
from mxnet.ndarray import NDArray

from .. import _kernels
from .._arrays import Tensor, from_numpy, operators
from .._kernels import scale_rows, squared_norm, squared_norms
from .._reads import Task
from .base import DegeneratePoint, Fold, Manifold


class UnitBlocks(Manifold):
    """Each block of the variable has norm one."""

    tall = False
    any_batch = True

    @property
    def _is_one_block(self) -> bool:
        return self._block_size == math.prod(self.var_shape)

    def C(self, X: Tensor) -> Tensor:
        leading = self.var_shape[: -self.block_axes] if self.block_axes else ()
        return (self._squares(X) - 1).reshape((*leading, 1))

    def A(self, X: Tensor) -> Tensor:
        return self._scaled(X, self._factors(X))

    def _squares(self, X: Tensor) -> Tensor:
        return (squared_norm if self._is_one_block else squared_norms)(X, self._block_size)

    def _factors(self, X: Tensor) -> Tensor:
        """What `A` multiplies each block by, with shape ``(blocks, 1)``."""
        return 2 / (1 + self._squares(X))

    def _scaled(self, X: Tensor, factors: Tensor) -> Tensor:
        if self._is_one_block:
            return operators(X).dot(factors, X.reshape((1, -1))).reshape(self.var_shape)
        return scale_rows(X, factors, self._block_size).reshape(self.var_shape)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        blocks = values.reshape(-1, self._block_size)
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
        return lambda h: operators(h).broadcast_mul(h, factors)

    def restore(self, X: NDArray, tolerance: float) -> Task:
        if 2 * np.finfo(X.dtype).eps * math.sqrt(X.size / self._block_size / self.members) > tolerance:
            return super().restore(X, tolerance)  # Rounding matters, so it must be measured.
        (squares,) = yield [self._squares(X)]
        squares = squares.astype(np.float64).reshape(self.members, -1)
        if not ((squares > 1e-6) & (squares < 1e6)).all():
            return None
        # A leaves a block of squared norm s with the residual -((s - 1) / (s + 1))^2.
        drifted = np.linalg.norm(((squares - 1) / (squares + 1)) ** 2, axis=1, keepdims=True) > tolerance / 2
        if not drifted.any():
            return X
        factors = np.where(drifted, squares**-0.5, 1).reshape(-1, 1)
        return self._scaled(X, from_numpy(factors, X.dtype, X.context))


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
