"""Orthonormal columns."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from .._constant import Constant
from .._ops import (
    Tensor,
    from_numpy,
    gradient_only,
    gram,
    half_gram,
    identity_like,
    inner,
    linear,
    matmul,
    norm,
    times,
)
from ._matrix import GramManifold, polar_factor, require_full_rank, symmetric_power
from .base import MAX_RESTORING_PASSES, Manifold

PROBE_COUNT = 16
# Probing takes four thin products, each bound by memory; up to here the Gram matrix costs no more.
MAX_COLUMNS_WITHOUT_PROBES = 128


@functools.lru_cache(maxsize=64)
def _probes(batch_shape: tuple[int, ...], width: int) -> Constant:
    # A fixed seed: every worker, and a resumed run, must decide alike.
    vectors = np.random.RandomState(0).standard_normal((*batch_shape, PROBE_COUNT, width))
    return Constant(vectors / math.sqrt(PROBE_COUNT))


class Stiefel(GramManifold):
    """Orthonormal columns: ``C(X) = X'X - I`` and ``A(X) = X (I - C / 2)``.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, p)`` with ``n >= p``. `C` has shape ``(..., p, p)``.

    Examples
    --------
    >>> X = Stiefel((5, 2)).Init_point().asnumpy()
    >>> np.allclose(X.T @ X, np.eye(2), atol=1e-6)
    True
    """

    _by_rows = False

    @property
    def _is_built_in(self) -> bool:
        """False for a user's subclass, whose formulas may not allow the short cuts."""
        return type(self) in (Stiefel, Grassmann, SpecialOrthogonal)

    def _for_transpose(self) -> Manifold | None:
        if not self._is_built_in:
            return None
        twin = copy.copy(self)
        twin._by_rows = True
        twin.var_shape = (*self.var_shape[:-2], self._p, self._n)
        return twin

    def _gram(self, X: Tensor) -> Tensor:
        return gram(X, self.var_shape, self._by_rows)

    def _mix(self, X: Tensor, mixer: Tensor) -> Tensor:
        if not self._by_rows:
            return self._times_transpose(X, mixer, self._p)
        return times(mixer, X, self._p, self._n) if len(self.var_shape) == 2 else matmul(mixer, X)

    def _times_transpose(self, a: Tensor, b: Tensor, rows_of_b: int) -> Tensor:
        return linear(a, b, rows_of_b) if len(self.var_shape) == 2 else matmul(a, b, transpose_b=True)

    def _squared_violation(self, X: NDArray) -> NDArray:
        if not self._is_built_in:
            return super()._squared_violation(X)
        half = half_gram(X, self.var_shape, self._by_rows)
        residual = half.detach() - identity_like(half)
        # The gradient is 4 X C: one product, and no backward pass over the p by p matrices.
        return inner(residual, residual) + 4 * gradient_only(inner(half, residual))

    def _closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return polar_factor(values)

    def _restore(self, X: NDArray, tolerance: float) -> NDArray:
        # Both fast paths rest on C(A(X)) = C^3 / 4 - 3 C^2 / 4, and ignore rounding.
        rounding = 2 * np.finfo(X.dtype).eps * math.sqrt(self._blocks) * self._p
        if rounding > tolerance or not self._is_built_in:
            return super()._restore(X, tolerance)
        small = self._p <= MAX_COLUMNS_WITHOUT_PROBES
        point = self._restore_exactly(X, tolerance) if small else self._restore_by_probing(X, tolerance)
        return self._restore_by_projection(X, tolerance) if point is None else point

    def _restore_exactly(self, X: NDArray, tolerance: float) -> NDArray | None:
        identity = np.eye(self._p, dtype=X.dtype)
        residual = self._gram(X).asnumpy() - identity
        square = residual @ residual
        drift = np.linalg.norm(square)
        if drift <= tolerance / 2:
            return X
        if not drift < 0.5:  # The Gram matrix may be too ill-conditioned to invert.
            return None
        if drift**3 <= tolerance / 16:  # Three terms of the series leave ||C|| under drift^1.5.
            inverse_root = identity - residual / 2 + 3 / 8 * square
        else:
            inverse_root = symmetric_power(identity + residual.astype(np.float64), -0.5)
        return self._mix(X, from_numpy(inverse_root, X.dtype, X.context))

    def _restore_by_probing(self, X: NDArray, tolerance: float) -> NDArray | None:
        for _ in range(MAX_RESTORING_PASSES):
            drift = self._estimate_drift(X)
            # With this margin, 16 probes pass a weight that breaks the tolerance once in 10^9.
            if drift <= tolerance / 4:
                return X
            if not math.isfinite(drift):
                break
            if drift > 1:  # Bring the largest singular value under sqrt(2), where A contracts.
                X = X / math.sqrt((1 + math.sqrt(drift)) / 2)
            X = self.A(X)
            if drift**2 <= tolerance / 16:
                return X
        return None

    def _estimate_drift(self, X: NDArray) -> float:
        """Estimate ``||C(X)^2||_F`` without forming the Gram matrix."""
        vectors = _probes(self.var_shape[:-2], self._p).like(X)
        for _ in range(2):
            if self._by_rows:
                image = self._times_transpose(matmul(vectors, X), X, self._p)
            else:
                image = matmul(self._times_transpose(vectors, X, self._n), X)
            vectors = image - vectors
        return norm(vectors)


class Grassmann(Stiefel):
    """Subspaces, each held as an orthonormal basis: the formulas of `Stiefel`.

    Use it when the loss depends only on the span of the columns.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, p)`` with ``n >= p``.

    Examples
    --------
    >>> Grassmann((5, 2)).Init_point().shape
    (5, 2)
    """


class SpecialOrthogonal(Stiefel):
    """Rotations: the formulas of `Stiefel`, on square matrices with determinant +1.

    `C` does not see the determinant's sign; `project` and `ManifoldTrainer` enforce it.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, n)``.

    Examples
    --------
    >>> rotation = SpecialOrthogonal((2, 2)).project(np.diag([2.0, -1.0]))
    >>> round(np.linalg.det(rotation), 6)
    1.0
    """

    def __init__(self, var_shape: Any) -> None:
        super().__init__(var_shape)
        if self._n != self._p:
            raise ValueError(f"SpecialOrthogonal needs a square var_shape (..., n, n), got {self.var_shape}")

    def _closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        left, singular_values, right = np.linalg.svd(values)
        require_full_rank(singular_values)
        left[..., -1] *= np.sign(np.linalg.det(left @ right))[..., None]
        return left @ right

    def _restore(self, X: NDArray, tolerance: float) -> NDArray:
        point = super()._restore(X, tolerance)
        signs, _ = np.linalg.slogdet(point.asnumpy())
        return point if (signs > 0).all() else self._restore_by_projection(X, tolerance)
