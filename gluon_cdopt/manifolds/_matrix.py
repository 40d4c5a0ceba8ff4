"""What the manifolds of tall matrices share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._ops import Tensor, identity_like, matmul, operators
from .base import DegeneratePoint, Manifold

# Just above what float32 rounding leaves of a singular value that should be zero.
RANK_THRESHOLD = 1e-6


def transposed(values: np.ndarray) -> np.ndarray:
    return values.swapaxes(-1, -2)


def require_full_rank(singular_values: np.ndarray) -> None:
    if (singular_values[..., -1] <= RANK_THRESHOLD * singular_values[..., 0]).any():
        raise DegeneratePoint("the point is rank-deficient")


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

    def __init__(self, var_shape: Any) -> None:
        super().__init__(var_shape)
        if len(self.var_shape) < 2 or self.var_shape[-2] < self.var_shape[-1]:
            raise ValueError(
                f"{type(self).__name__} has no feasible point of shape {self.var_shape}: "
                "var_shape must be (..., n, p) with n >= p"
            )
        self._n, self._p = self.var_shape[-2:]
        self._blocks = math.prod(self.var_shape[:-2])

    def _gram(self, X: Tensor) -> Tensor:
        raise NotImplementedError

    def C(self, X: Tensor) -> Tensor:
        gram = self._gram(X)
        return operators(X).elemwise_sub(gram, identity_like(gram))

    def A(self, X: Tensor) -> Tensor:
        return self._mix(X, self._mixer(X))

    def _mixer(self, X: Tensor) -> Tensor:
        """``1.5 I - 0.5 G``, with shape ``(..., p, p)``."""
        gram = self._gram(X)
        return operators(X).elemwise_add(identity_like(gram, 1.5), gram * -0.5)

    def _mix(self, X: Tensor, mixer: Tensor) -> Tensor:
        return matmul(X, mixer)
