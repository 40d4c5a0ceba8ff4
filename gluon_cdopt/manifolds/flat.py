"""Linear subspaces, on which `A` is the exact projection."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Tensor, operators
from .._kernels import swap_last_axes
from ._matrix import matrix_shape, transposed
from .base import Manifold, in_numpy


class _Subspace(Manifold):
    """A linear subspace. A subclass's `A` must be the orthogonal projection onto it."""

    tall = False

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return self.A(values)

    @in_numpy
    def cap_step(self, old: np.ndarray, new: np.ndarray, fraction: float) -> np.ndarray:
        return new  # A is exact at any distance, so no step is too long.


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
        # A zero that is computed from X has its dtype and context, and can be differentiated.
        first_entry = operators(X).slice_axis(X.reshape((-1,)), axis=0, begin=0, end=1)
        return first_entry * 0

    def A(self, X: Tensor) -> Tensor:
        return X

    @in_numpy
    def restore(self, X: np.ndarray, tolerance: float) -> np.ndarray | None:
        return X if np.isfinite(X).all() else None


class _SignedSymmetry(_Subspace):
    """Square matrices that equal `_sign` times their transpose."""

    block_axes = 2
    any_batch = True
    _sign: int

    def __init__(self, var_shape: Any) -> None:
        super().__init__(var_shape)
        matrix_shape(self, square=True)

    def _signed_transpose(self, X: Tensor) -> Tensor:
        return self._sign * swap_last_axes(X, len(self.var_shape))

    def C(self, X: Tensor) -> Tensor:
        return X - self._signed_transpose(X)

    def A(self, X: Tensor) -> Tensor:
        return (X + self._signed_transpose(X)) / 2

    @in_numpy
    def restore(self, X: np.ndarray, tolerance: float) -> np.ndarray | None:
        members = X.reshape(self.members, -1)
        projected = (X + self._sign * transposed(X)).reshape(members.shape) / 2
        if not np.isfinite(projected).all():
            return None
        distances = np.linalg.norm(members - projected, axis=1)
        has_drifted = distances > tolerance * np.linalg.norm(members, axis=1)
        members[has_drifted] = projected[has_drifted]
        return X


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
