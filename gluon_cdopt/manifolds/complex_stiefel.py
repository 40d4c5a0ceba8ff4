"""Complex orthonormal columns, held in real numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Tensor, operators
from .._kernels import gram
from ._matrix import GramManifold, joined, polar_factor


class ComplexStiefel(GramManifold):
    """The real form ``[[Re, -Im], [Im, Re]]`` of a complex matrix with orthonormal columns.

    It is unitary when square, and acts on vectors stacked as ``[Re, Im]``. `A` averages the two copies
    of each part, then applies `Stiefel`'s map. `C` holds the entries of ``X'X - I``, then those of `X`
    less that average.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., 2n, 2p)`` with ``n >= p``. `C` has shape ``(..., 4 p p + 4 n p)``.

    Examples
    --------
    >>> X = ComplexStiefel((4, 4)).Init_point().asnumpy()
    >>> U = X[:2, :2] + 1j * X[2:, :2]
    >>> np.allclose(U.conj().T @ U, np.eye(2), atol=1e-6)
    True
    """

    any_batch = True
    has_constant_norm = True

    def __init__(self, var_shape: Any) -> None:
        super().__init__(var_shape)
        if self._n % 2 or self._p % 2:
            raise ValueError(f"ComplexStiefel needs an even var_shape (..., 2n, 2p), got {self.var_shape}")

    def _gram(self, X: Tensor) -> Tensor:
        return gram(X, self.var_shape, of_rows=False)

    def _averaged(self, X: Tensor) -> Tensor:
        F, rows, columns = operators(X), len(self.var_shape) - 2, len(self.var_shape) - 1
        (a, b), (c, d) = (F.split(half, 2, axis=columns) for half in F.split(X, 2, axis=rows))
        real, imaginary = (a + d) / 2, (c - b) / 2
        halves = F.concat(real, -imaginary, dim=columns), F.concat(imaginary, real, dim=columns)
        return F.concat(*halves, dim=rows)

    def A(self, X: Tensor) -> Tensor:
        return super().A(self._averaged(X))

    def C(self, X: Tensor) -> Tensor:
        return joined(self, super().C(X), X - self._averaged(X))

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        (a, b), (c, d) = (np.split(half, 2, axis=-1) for half in np.split(values, 2, axis=-2))
        nearest = polar_factor(a + d + 1j * (c - b))
        return np.block([[nearest.real, -nearest.imag], [nearest.imag, nearest.real]])
