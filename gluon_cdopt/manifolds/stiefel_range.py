"""Orthonormal columns whose span contains a given vector."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Constant, Tensor
from .._kernels import gram, identity_like, matmul
from ._matrix import GramManifold, joined, polar_factor, transposed


class StiefelRange(GramManifold):
    """``X'X = I`` and ``XX'e = e``: orthonormal columns with the unit vector `e` in their span.

    With ``G = X'X``, ``A(X) = X (1.5 I - G / 2 + (G - 2 I) X'e e'X) + e e'X``. `C` joins the two
    residuals, flattened, and has shape ``(..., p * p + n)``.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, p)`` with ``n >= p``.
    e_vec : list, NumPy array or MXNet array, shape (n,) or (n, 1), optional
        Any nonzero vector; it is scaled to norm one. The default has equal entries.

    Examples
    --------
    >>> X = StiefelRange((4, 2), e_vec=[1, 0, 0, 0]).Init_point().asnumpy()
    >>> np.allclose(X @ X[0], [1, 0, 0, 0], atol=1e-6)
    True
    """

    has_constant_norm = True

    def __init__(self, var_shape: Any, e_vec: Any = None) -> None:
        super().__init__(var_shape)
        vector = np.ones(self._n) if e_vec is None else Constant(e_vec, "e_vec").value
        if vector.shape not in ((self._n,), (self._n, 1)):
            raise ValueError(f"e_vec must have shape {(self._n,)} for {self!r}, got {vector.shape}")
        if not vector.any():
            raise ValueError("e_vec must be a nonzero vector, got zeros")
        unit = vector.reshape(-1, 1) / np.linalg.norm(vector)
        self.e_vec = Constant(np.broadcast_to(unit, (*self.var_shape[:-1], 1)), "e_vec")

    def _gram(self, X: Tensor) -> Tensor:
        return gram(X, self.var_shape, of_rows=False)

    def C(self, X: Tensor) -> Tensor:
        e = self.e_vec.like(X)
        e_in_span = matmul(X, matmul(X, e, transpose_a=True))
        return joined(self, super().C(X), e_in_span - e)

    def A(self, X: Tensor) -> Tensor:
        e = self.e_vec.like(X)
        G = self._gram(X)
        overlaps = matmul(e, X, transpose_a=True)  # e'X
        correction = matmul(matmul(G - identity_like(G, 2), overlaps, transpose_b=True), overlaps)
        return matmul(X, identity_like(G, 1.5) - G / 2 + correction) + matmul(e, overlaps)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        """Orthonormalize, then replace the direction of the span that is closest to `e` by `e` itself."""
        e = self.e_vec.value
        basis = polar_factor(values)
        coordinates = transposed(basis) @ e  # Of that direction, in the basis.
        is_perpendicular = ~coordinates.any(axis=(-2, -1))
        coordinates[is_perpendicular, 0, 0] = 1  # All directions are equally far, so take the first column.
        coordinates /= np.linalg.norm(coordinates, axis=-2, keepdims=True)
        closest = basis @ coordinates
        return polar_factor(basis + (e - closest) @ transposed(coordinates))
