"""Covariances and metrics."""

from __future__ import annotations

from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from .. import _checks
from .._arrays import Tensor, from_numpy, operators
from .._kernels import matmul, swap_last_axes
from ._inequality import PositiveSet, decomposable, is_definite
from ._matrix import joined, matrix_shape, transposed


class PositiveDefinite(PositiveSet):
    """Symmetric matrices with no eigenvalue below a floor. ``A(X) = (X + X') / 2``.

    `C` holds the entries of ``X - A(X)``, then how far each eigenvalue of ``A(X)`` is below the floor.
    A drawn weight starts at the absolute values of its eigenvalues.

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
        F, symmetric = operators(X), self.A(X)
        vectors = F.linalg.syevd(decomposable(symmetric))[0]
        eigenvalues = (matmul(vectors, symmetric) * vectors).sum(axis=-1)
        return joined(self, X - symmetric, F.relu(self.min_eigenvalue - eigenvalues))

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return self._nearest(values)

    def project(self, X: NDArray) -> NDArray:
        point = super().project(X).asnumpy()
        self._bring_inside(self._blocks(point))  # Rounding may have taken it under the floor.
        return from_numpy(point, ctx=X.context)

    def start_from(self, drawn: NDArray) -> NDArray:
        values = self.A(drawn).asnumpy()
        if not np.isfinite(values).all() or self._contains(self._blocks(values)).all():
            return self.project(drawn)
        eigenvalues, vectors = np.linalg.eigh(values)
        inside = (vectors * (np.abs(eigenvalues) + self.min_eigenvalue)[..., None, :]) @ transposed(vectors)
        return self.project(from_numpy(inside, drawn.dtype, drawn.context))

    def _bring_inside(self, blocks: np.ndarray) -> None:
        if (outside := ~self._contains(blocks)).any():
            blocks[outside] = self._nearest(blocks[outside])

    def _contains(self, blocks: np.ndarray) -> np.ndarray:
        shifted = blocks - self.min_eigenvalue * np.eye(self.var_shape[-1])
        return (blocks == transposed(blocks)).all(axis=(1, 2)) & is_definite(shifted)

    def _nearest(self, values: np.ndarray) -> np.ndarray:
        """The projection, with the floor raised by what rounding to the dtype of `values` could take away."""
        wide = values.astype(np.float64)
        symmetric = (wide + transposed(wide)) / 2
        eigenvalues, vectors = np.linalg.eigh(symmetric)
        size = np.linalg.norm(np.maximum(eigenvalues, self.min_eigenvalue), axis=-1, keepdims=True)
        floor = self.min_eigenvalue + max(2 * np.finfo(values.dtype).eps, 1e-14) * size
        lifted = (vectors * np.maximum(eigenvalues, floor)[..., None, :]) @ transposed(vectors)
        lifted = np.where((eigenvalues < floor).any(axis=-1)[..., None, None], lifted, symmetric)
        return (lifted + transposed(lifted)) / 2
