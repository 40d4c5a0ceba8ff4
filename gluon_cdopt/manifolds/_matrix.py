"""What the manifolds of matrices share."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Tensor, operators
from .._checks import Shape
from .._kernels import identity_like, matmul
from .base import DegeneratePoint, Manifold

# A singular value counts as zero below this share of the largest. It is just above float32's rounding.
RANK_THRESHOLD = 1e-6


def matrix_shape(manifold: Manifold, square: bool = False) -> Shape:
    """The last two sizes of `var_shape`. Raises unless it holds matrices, and square ones if asked."""
    shape = manifold.var_shape
    if len(shape) < 2 or (square and shape[-2] != shape[-1]):
        wanted = "a square var_shape (..., n, n)" if square else "a var_shape (..., n, p)"
        raise ValueError(f"{type(manifold).__name__} needs {wanted}, got {shape}")
    return shape[-2:]


def joined(manifold: Manifold, *residuals: Tensor) -> Tensor:
    """Several residuals as one: for each matrix of the batch, all their entries in a single row."""
    batch_shape = manifold.var_shape[:-2]
    rows = [residual.reshape((*batch_shape, -1)) for residual in residuals]
    return operators(rows[0]).concat(*rows, dim=len(batch_shape))


def transposed(values: np.ndarray) -> np.ndarray:
    """A view in which each matrix of a batch is transposed."""
    return values.swapaxes(-1, -2)


def require_full_rank(singular_values: np.ndarray) -> None:
    """Raise `DegeneratePoint` unless each matrix, given by its descending singular values, has full rank."""
    is_deficient = singular_values[..., -1] <= RANK_THRESHOLD * singular_values[..., 0]
    if is_deficient.any():
        raise DegeneratePoint("the point is rank-deficient", is_deficient)


def polar_factor(values: np.ndarray) -> np.ndarray:
    """The nearest matrices with orthonormal columns (rows, if they are wide)."""
    left, singular_values, right = np.linalg.svd(values, full_matrices=False)
    require_full_rank(singular_values)
    return left @ right


def symmetric_power(matrices: np.ndarray, exponent: float) -> np.ndarray:
    """Each of a batch of symmetric positive definite matrices, to the power `exponent`."""
    eigenvalues, vectors = np.linalg.eigh(matrices)
    return (vectors * eigenvalues[..., None, :] ** exponent) @ transposed(vectors)


def real_form(matrices: np.ndarray) -> np.ndarray:
    """Complex matrices ``(..., n, p)`` as the real ones ``[[Re, -Im], [Im, Re]]``."""
    return np.block([[matrices.real, -matrices.imag], [matrices.imag, matrices.real]])


def complex_form(values: np.ndarray) -> np.ndarray:
    """Twice the complex matrices whose `real_form` is nearest to `values`, of shape ``(..., 2n, 2p)``."""
    top, bottom = np.split(values, 2, axis=-2)
    top_left, top_right = np.split(top, 2, axis=-1)
    bottom_left, bottom_right = np.split(bottom, 2, axis=-1)
    return (top_left + bottom_right) + 1j * (bottom_left - top_right)


class GramManifold(Manifold):
    """Matrices ``(..., n, p)`` whose Gram matrix `G`, in some bilinear form, is the identity.

    A subclass writes `_gram`. Then ``C(X) = G - I`` and ``A(X) = X (1.5 I - 0.5 G)``.
    """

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
        """`G`, with shape ``(..., p, p)``."""
        raise NotImplementedError

    def C(self, X: Tensor) -> Tensor:
        gram = self._gram(X)
        return operators(X).elemwise_sub(gram, identity_like(gram))

    def A(self, X: Tensor) -> Tensor:
        gram = self._gram(X)
        factor = operators(X).elemwise_add(identity_like(gram, 1.5), gram * -0.5)
        return matmul(X, factor)
