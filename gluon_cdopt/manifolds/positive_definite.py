"""Covariances and metrics."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from .. import _checks
from .._arrays import Tensor, from_numpy, operators, stop_gradient
from .._kernels import matmul, swap_last_axes
from ._eigenvalues import inverse_root, matrix_exp, matrix_log, symmetric_part
from ._geodesic import GeodesicManifold, broadcast, exact_row_norms, row_sums
from ._inequality import PositiveSet, decomposable, is_definite
from ._matrix import joined, matrix_shape, transposed


class PositiveDefinite(PositiveSet, GeodesicManifold):
    """Symmetric matrices with no eigenvalue below a floor. ``A(X) = (X + X') / 2``.

    `C` holds the entries of ``X - A(X)``, then how far each eigenvalue of ``A(X)`` is below the floor.
    A weight that an initializer draws starts with the absolute values of its eigenvalues.

    `dist`, `expmap` and `logmap` are those of the affine-invariant metric, in which the distance is
    ``||log(X^-1/2 Y X^-1/2)||_F``. They read the symmetric part of each argument, and apply no floor.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, n)``. `C` has shape ``(..., n * n + n)``.
    min_eigenvalue : float
        The floor. With 0, the matrices are semidefinite.

    Examples
    --------
    >>> PositiveDefinite((2, 2), min_eigenvalue=0.5).project(np.diag([3.0, -1.0])).round(6).tolist()
    [[3.0, 0.0], [0.0, 0.5]]
    """

    is_spectral = True

    def __init__(self, var_shape: Any, min_eigenvalue: float = 1e-6) -> None:
        super().__init__(var_shape)
        matrix_shape(self, square=True)
        self.min_eigenvalue = _checks.number("min_eigenvalue", min_eigenvalue, allow_zero=True)

    def A(self, X: Tensor) -> Tensor:
        return (X + swap_last_axes(X, len(self.var_shape))) / 2

    def C(self, X: Tensor) -> Tensor:
        F = operators(X)
        symmetric = self.A(X)
        vectors, _ = F.linalg.syevd(decomposable(symmetric))
        # As Rayleigh quotients with fixed vectors, the eigenvalues have the right gradient.
        eigenvalues = (matmul(vectors, symmetric) * vectors).sum(axis=-1)
        return joined(self, X - symmetric, F.relu(self.min_eigenvalue - eigenvalues))

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return self._project_above_floor(values)

    def project(self, X: NDArray) -> NDArray:
        point = super().project(X).asnumpy()
        self._project_in_place(self._blocks(point))  # Rounding may have taken it under the floor.
        return from_numpy(point, ctx=X.context)

    def start_from(self, drawn: NDArray) -> NDArray:
        values = self.A(drawn).asnumpy()
        if not np.isfinite(values).all() or self._contains(self._blocks(values)).all():
            return self.project(drawn)
        eigenvalues, vectors = np.linalg.eigh(values)
        positive = _with_eigenvalues(vectors, np.abs(eigenvalues) + self.min_eigenvalue)
        return self.project(from_numpy(positive, drawn.dtype, drawn.context))

    def _project_in_place(self, blocks: np.ndarray) -> None:
        outside = ~self._contains(blocks)
        if outside.any():
            blocks[outside] = self._project_above_floor(blocks[outside])

    def _contains(self, blocks: np.ndarray) -> np.ndarray:
        """Whether each of a batch of finite matrices is in the set."""
        is_symmetric = (blocks == transposed(blocks)).all(axis=(1, 2))
        return is_symmetric & is_definite(blocks - self.min_eigenvalue * np.eye(self.var_shape[-1]))

    def _project_above_floor(self, values: np.ndarray) -> np.ndarray:
        """The projection, in float64, onto a slightly higher floor.

        Rounding the result to the dtype of `values` then cannot take an eigenvalue below the real floor.
        """
        in_float64 = values.astype(np.float64)
        symmetric = (in_float64 + transposed(in_float64)) / 2
        eigenvalues, vectors = np.linalg.eigh(symmetric)
        norms = np.linalg.norm(np.maximum(eigenvalues, self.min_eigenvalue), axis=-1, keepdims=True)
        rounding = max(2 * np.finfo(values.dtype).eps, 1e-14)
        floor = self.min_eigenvalue + rounding * norms
        raised = _with_eigenvalues(vectors, np.maximum(eigenvalues, floor))
        needs_raising = (eigenvalues < floor).any(axis=-1)
        projected = np.where(needs_raising[..., None, None], raised, symmetric)
        return (projected + transposed(projected)) / 2

    # Geodesics, on arrays and symbols.

    def _dist(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = broadcast(symmetric_part(x), symmetric_part(y))
        log_ratio = _log_ratio(x, y, inverse_root(_balanced_sum(x, y)))
        # The norm of the rows' norms is the Frobenius norm.
        return exact_row_norms(exact_row_norms(log_ratio).squeeze(axis=-1))

    def _expmap(self, x: Tensor, v: Tensor) -> Tensor:
        x = symmetric_part(x)
        whitening, v = broadcast(inverse_root(x), v)
        x, v = broadcast(x, v)
        root = matmul(x, whitening)
        return symmetric_part(_product(root, matrix_exp(_product(whitening, v, whitening)), root))

    def _logmap(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = broadcast(symmetric_part(x), symmetric_part(y))
        total = _balanced_sum(x, y)
        whitening = inverse_root(total)
        # The factors after `x` multiply to log(x^-1 y).
        return symmetric_part(_product(x, whitening, _log_ratio(x, y, whitening), whitening, total))


def _with_eigenvalues(vectors: np.ndarray, eigenvalues: np.ndarray) -> np.ndarray:
    """The symmetric matrices that have these eigenvalues, and the columns of `vectors` as eigenvectors."""
    return (vectors * eigenvalues[..., None, :]) @ transposed(vectors)


def _product(*matrices: Tensor) -> Tensor:
    return functools.reduce(matmul, matrices)


def _balanced_sum(x: Tensor, y: Tensor) -> Tensor:
    """The sum of both matrices, each scaled to a trace of one."""
    F = operators(x)

    def with_unit_trace(matrices: Tensor) -> Tensor:
        # Any scale gives the same distance and logarithmic map, so it needs no gradient.
        traces = row_sums(F.linalg.extractdiag(stop_gradient(matrices)))
        return F.broadcast_div(matrices, traces.expand_dims(-1))

    return with_unit_trace(x) + with_unit_trace(y)


def _log_ratio(x: Tensor, y: Tensor, whitening: Tensor) -> Tensor:
    """A symmetric matrix with the eigenvalues of ``log(x^-1 y)``, given their sum's inverse square root.

    The textbook whitens by `x`, which multiplies the two condition numbers: in float32, two covariances of
    condition 1e4 then give NaN. Whitened by their sum, the matrices commute, so each can have its own
    logarithm.
    """
    return matrix_log(_product(whitening, y, whitening)) - matrix_log(_product(whitening, x, whitening))
