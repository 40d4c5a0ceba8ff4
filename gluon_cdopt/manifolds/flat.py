"""Linear subspaces, on which `A` is the exact projection."""

from __future__ import annotations

from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from .._arrays import Tensor, operators
from .._kernels import swap_last_axes
from .._reads import Task
from .base import Manifold


class _Subspace(Manifold):
    tall = False

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return self.A(values)

    def cap_step(self, old: NDArray, new: NDArray, fraction: float) -> NDArray:
        return new  # A is valid at any distance.


class Euclidean(_Subspace):
    """No constraint: ``C(X) = 0`` with shape ``(1,)``, and ``A(X) = X``.

    Parameters
    ----------
    var_shape : tuple of int

    Examples
    --------
    >>> Euclidean((2,)).A(np.array([3.0, 4.0]))
    array([3., 4.])
    """

    def C(self, X: Tensor) -> Tensor:
        return operators(X).slice_axis(X.reshape((-1,)), axis=0, begin=0, end=1) * 0

    def A(self, X: Tensor) -> Tensor:
        return X


class _SignedSymmetry(_Subspace):
    block_axes = 2
    any_batch = True
    _sign: int

    def __init__(self, var_shape: Any) -> None:
        super().__init__(var_shape)
        if len(self.var_shape) < 2 or self.var_shape[-1] != self.var_shape[-2]:
            raise ValueError(f"{type(self).__name__} needs a square var_shape (..., n, n), got {var_shape}")

    def _mirror(self, X: Tensor) -> Tensor:
        return self._sign * swap_last_axes(X, len(self.var_shape))

    def C(self, X: Tensor) -> Tensor:
        return X - self._mirror(X)

    def A(self, X: Tensor) -> Tensor:
        return (X + self._mirror(X)) / 2

    def restore(self, X: NDArray, tolerance: float) -> Task:
        (squares,) = yield [self.squared_violations(X)]
        if not np.isfinite(squares).all():
            return None
        return X if squares.max() <= tolerance**2 else self.A(X)


class Symmetric(_SignedSymmetry):
    """Symmetric matrices: ``C(X) = X - X'`` and ``A(X) = (X + X') / 2``.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, n)``.

    Examples
    --------
    >>> Symmetric((2, 2)).A(np.array([[1.0, 4.0], [0.0, 1.0]])).tolist()
    [[1.0, 2.0], [2.0, 1.0]]
    """

    _sign = 1


class SkewSymmetric(_SignedSymmetry):
    """Skew-symmetric matrices: ``C(X) = X + X'`` and ``A(X) = (X - X') / 2``.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, n)``.

    Examples
    --------
    >>> SkewSymmetric((2, 2)).A(np.array([[1.0, 4.0], [0.0, 1.0]])).tolist()
    [[0.0, 2.0], [-2.0, 0.0]]
    """

    _sign = -1
