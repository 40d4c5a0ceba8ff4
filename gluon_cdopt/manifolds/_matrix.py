"""What the manifolds of tall matrices share."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Tensor, operators
from .._checks import Shape
from .._kernels import identity_like, matmul
from .base import DegeneratePoint, Manifold

# Just above what float32 rounding leaves of a singular value that should be zero.
RANK_THRESHOLD = 1e-6


def matrix_shape(manifold: Manifold, square: bool = False) -> Shape:
    """The last two sizes of `var_shape`, which must be that of matrices."""
    shape = manifold.var_shape
    if len(shape) < 2 or (square and shape[-2] != shape[-1]):
        wanted = "a square var_shape (..., n, n)" if square else "a var_shape (..., n, p)"
        raise ValueError(f"{type(manifold).__name__} needs {wanted}, got {shape}")
    return shape[-2:]


def joined(manifold: Manifold, *residuals: Tensor) -> Tensor:
    """One residual for each matrix of the batch: the entries of all `residuals`, end to end."""
    flat = (*manifold.var_shape[:-2], -1)
    return operators(residuals[0]).concat(*(part.reshape(flat) for part in residuals), dim=len(flat) - 1)


def transposed(values: np.ndarray) -> np.ndarray:
    return values.swapaxes(-1, -2)


def require_full_rank(singular_values: np.ndarray) -> None:
    deficient = singular_values[..., -1] <= RANK_THRESHOLD * singular_values[..., 0]
    if deficient.any():
        raise DegeneratePoint("the point is rank-deficient", deficient)


def polar_factor(values: np.ndarray) -> np.ndarray:
    """The nearest matrices with orthonormal columns (rows, if they are wide)."""
    left, singular_values, right = np.linalg.svd(values, full_matrices=False)
    require_full_rank(singular_values)
    return left @ right


def symmetric_power(matrices: np.ndarray, exponent: float) -> np.ndarray:
    eigenvalues, vectors = np.linalg.eigh(matrices)
    return (vectors * eigenvalues[..., None, :] ** exponent) @ transposed(vectors)


class GramManifold(Manifold):
    """Matrices ``(..., n, p)`` whose Gram matrix `G`, in some bilinear form, is the identity."""

    tall = True
    block_axes = 2

    def __init__(self, var_shape: Any) -> None:
        super().__init__(var_shape)
        if len(self.var_shape) < 2 or self.var_shape[-2] < self.var_shape[-1]:
            raise ValueError(
                f"{type(self).__name__} has no feasible point of shape {self.var_shape}: "
                "var_shape must be (..., n, p) with n >= p"
            )
        self._n, self._p = self.var_shape[-2:]

    def _gram(self, X: Tensor) -> Tensor:
        raise NotImplementedError

    def C(self, X: Tensor) -> Tensor:
        gram = self._gram(X)
        return operators(X).elemwise_sub(gram, identity_like(gram))

    def A(self, X: Tensor) -> Tensor:
        gram = self._gram(X)
        return matmul(X, operators(X).elemwise_add(identity_like(gram, 1.5), gram * -0.5))
