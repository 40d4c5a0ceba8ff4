"""Orthonormal columns."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from .. import _kernels
from .._arrays import Constant, Tensor, from_numpy, gradient_only, operators, stop_gradient
from .._kernels import ELEMENTWISE_COST, OPERATOR_COST, identity_like, inner, times, trained_linear
from .._reads import Task, as_task, provided
from ._matrix import GramManifold, polar_factor, require_full_rank, symmetric_power
from .base import MAX_RESTORING_PASSES, Fold, Manifold

PROBE_COUNT = 16
# Sixteen probes underestimate the drift by more than this factor once in 10^9.
PROBE_MARGIN = 4
# Enough for a capped step, from which the drift may be anything up to 1.
BLIND_PASSES = 4


@functools.lru_cache(maxsize=64)
def _probes(batch_shape: tuple[int, ...], width: int) -> Constant:
    # A fixed seed: every worker, and a resumed run, must decide alike.
    vectors = np.random.RandomState(0).standard_normal((*batch_shape, PROBE_COUNT, width))
    return Constant(vectors / math.sqrt(PROBE_COUNT))


@_kernels.as_one_graph
def _twice_through_residual(vectors: Tensor, X: Tensor, *, by_rows: bool, is_batch: bool) -> Tensor:
    def product(left: Tensor, transposed: bool) -> Tensor:
        if is_batch:
            return operators(X).batch_dot(left, X, transpose_b=transposed)
        if transposed:  # With X as its data, MKLDNN need not repack it.
            return _kernels.linear(X, left, PROBE_COUNT).transpose((1, 0))
        return operators(X).dot(left, X)

    for _ in range(2):
        vectors = product(product(vectors, not by_rows), by_rows) - vectors
    return vectors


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

    any_batch = True
    _by_rows = False

    def for_transpose(self) -> Manifold | None:
        twin = copy.copy(self)
        twin._by_rows = True
        twin.var_shape = (*self.var_shape[:-2], self._p, self._n)
        return twin

    def _gram(self, X: Tensor, scale: float = 1.0) -> Tensor:
        return _kernels.gram(X, self.var_shape, self._by_rows, scale)

    def A(self, X: Tensor) -> Tensor:
        if self._n * self._p <= _kernels.SMALL_ARRAY:  # Building the identity takes five operators.
            return 1.5 * X + self._mix(X, self._gram(X, -0.5))
        return self._mix(X, self._mixer(X))

    def _mixer(self, X: Tensor) -> Tensor:
        """``1.5 I - 0.5 G``, with shape ``(..., p, p)``."""
        part = self._gram(X, -0.5)
        return part + identity_like(part, 1.5)

    def _mix(self, X: Tensor, symmetric: Tensor) -> Tensor:
        if self._by_rows:
            return times(symmetric, X, self.var_shape)
        return times(X, symmetric, self.var_shape, transposed=True)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return polar_factor(values)

    def squared_violation(self, X: Tensor) -> Tensor:
        half = _kernels.half_gram(X, self.var_shape, self._by_rows)
        residual = stop_gradient(half) - identity_like(half)
        # The gradient is 4 X C: one product, and no backward pass over the p by p matrices.
        return inner(residual, residual) + 4 * gradient_only(inner(half, residual))

    def fold(self, X: Tensor, rows: int, axis: int | None) -> Fold | None:
        if axis is None:
            return None
        (units, width), size, p = self.var_shape, self._n * self._p, self._p
        # What each form adds to a forward and backward pass, in multiply-adds.
        mixer = 2 * size * p + ELEMENTWISE_COST * (size + 8 * p**2)
        costs = {"weight": mixer + 3 * size * p}
        if axis == (0 if self._by_rows else 1):
            costs["gram"] = mixer + 3 * rows * p**2 + 4 * OPERATOR_COST
        if axis == 0:
            passes = 2 * size + 6 * rows * units
            costs["gram-free"] = 6 * rows * size + ELEMENTWISE_COST * passes + 4 * OPERATOR_COST
        form = _kernels.cheapest(costs)
        if form == "gram":
            return functools.partial(trained_linear, weight=self._mixer(X), shape=(p, p))
        if form == "gram-free":
            return lambda h: 1.5 * h + trained_linear(times(-0.5 * h, X, (rows, width)), X, self.var_shape)
        return None

    def restore(self, X: NDArray, tolerance: float) -> Task:
        # Both fast ways rest on C(A(X)) = C^3 / 4 - 3 C^2 / 4, and ignore rounding.
        matrices = X.size / self._block_size / self.members
        if 2 * np.finfo(X.dtype).eps * math.sqrt(matrices) * self._p > tolerance:
            return super().restore(X, tolerance)
        if self._p <= _kernels.MAX_COLUMNS_WITHOUT_PROBES:
            return self._restore_exactly(X, tolerance)
        return self._restore_by_probing(X, tolerance)

    def _restore_exactly(self, X: NDArray, tolerance: float) -> Task:
        (gram,) = yield [self._gram(X)]
        if not np.abs(gram).max() < 1e3:
            return None
        identity = np.eye(self._p, dtype=X.dtype)
        residual = gram.reshape(self.members, -1, self._p, self._p) - identity
        square = residual @ residual
        drift = np.linalg.norm(square.reshape(self.members, -1), axis=1)
        if drift.max() <= tolerance / 2:
            return X
        inverse_root = identity - residual / 2 + 3 / 8 * square
        inverse_root[drift <= tolerance / 2] = identity
        far = drift**3 > tolerance / 16  # Nearer, three terms of the series leave ||C|| under drift^1.5.
        if far.any():
            far_grams = identity + residual[far].astype(np.float64)
            if drift.max() >= 0.5 and np.abs(np.linalg.eigvalsh(far_grams) - 2.125).max() > 1.875:
                return None  # Outside [1/4, 4], the Gram matrix is too ill-conditioned to invert.
            inverse_root[far] = symmetric_power(far_grams, -0.5)
        return self._mix(X, from_numpy(inverse_root.reshape(gram.shape), X.dtype, X.context))

    def _restore_by_probing(self, X: NDArray, tolerance: float) -> Task:
        for _ in range(MAX_RESTORING_PASSES):
            (image,) = yield [self._probe(X)]
            drift = float(np.linalg.norm(image.reshape(self.members, -1).astype(np.float64), axis=1).max())
            bound = PROBE_MARGIN * drift
            if bound <= tolerance:
                return X
            if not drift < 1e12:
                break
            if drift > 1:  # Bring the largest singular value under sqrt(2), where A contracts.
                X = X / math.sqrt((1 + math.sqrt(drift)) / 2)
            # Under 1, each pass squares the bound. It is loose, so costly passes look again in between.
            needed = math.ceil(math.log2(math.log(tolerance, bound))) if bound < 1 else math.inf
            is_cheap = self._n >= 4 * self._p or X.size * self._p <= _kernels.MAX_BLIND_PASS
            passes = int(min(needed, BLIND_PASSES if is_cheap else 1))
            X = self._repeated_a(X, passes)
            if passes == needed:
                return X
        return None

    def _repeated_a(self, X: NDArray, passes: int) -> NDArray:
        if self._n < 2 * self._p:
            return functools.reduce(lambda point, _: self.A(point), range(passes), X)
        # Each pass multiplies by a polynomial in the first Gram matrix, so X is read only twice.
        part = self._gram(X, -0.5)
        product = functools.partial(times, shape=part.shape, transposed=True)
        identity = identity_like(part, 1.5)
        total = mixer = part + identity
        for _ in range(passes - 1):
            part = product(product(part, mixer), mixer)
            mixer = part + identity
            total = product(total, mixer)
        return self._mix(X, total)

    def _probe(self, X: NDArray) -> NDArray:
        """Vectors whose norm estimates ``||C(X)^2||_F``, without the Gram matrix."""
        vectors = _probes(self.var_shape[:-2], self._p).like(X)
        return _twice_through_residual(vectors, X, by_rows=self._by_rows, is_batch=len(self.var_shape) > 2)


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

    any_batch = True
    for_transpose = Stiefel.for_transpose

    def __init__(self, var_shape: Any) -> None:
        super().__init__(var_shape)
        if self._n != self._p:
            raise ValueError(f"SpecialOrthogonal needs a square var_shape (..., n, n), got {self.var_shape}")

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        left, singular_values, right = np.linalg.svd(values)
        require_full_rank(singular_values)
        left[..., -1] *= np.sign(np.linalg.det(left @ right))[..., None]
        return left @ right

    def restore(self, X: NDArray, tolerance: float) -> Task:
        # Restoring keeps the determinant's sign.
        def is_rotation(values: np.ndarray) -> bool:
            return bool(np.isfinite(values).all() and (np.linalg.slogdet(values)[0] > 0).all())

        return provided(is_rotation, X, as_task(super().restore(X, tolerance)))
