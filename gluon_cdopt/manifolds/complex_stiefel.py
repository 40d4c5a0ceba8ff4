"""Complex orthonormal columns, held in real numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Tensor, operators
from .._kernels import gram
from ._matrix import GramManifold, complex_form, joined, polar_factor, real_form


class ComplexStiefel(GramManifold):
    """The real form ``[[Re, -Im], [Im, Re]]`` of a complex matrix with orthonormal columns.

    It is unitary when square, and acts on vectors stacked as ``[Re, Im]``. The real form holds `Re` and
    `Im` twice each. `A` averages the two copies, then applies the `A` of `Stiefel`. `C` holds the entries
    of ``X'X - I``, followed by those of `X` minus that average.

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
        """The nearest matrix of the form ``[[Re, -Im], [Im, Re]]``."""
        F = operators(X)
        row_axis = len(self.var_shape) - 2
        column_axis = row_axis + 1
        top, bottom = F.split(X, 2, axis=row_axis)
        top_left, top_right = F.split(top, 2, axis=column_axis)
        bottom_left, bottom_right = F.split(bottom, 2, axis=column_axis)
        real = (top_left + bottom_right) / 2
        imaginary = (bottom_left - top_right) / 2
        top = F.concat(real, -imaginary, dim=column_axis)
        bottom = F.concat(imaginary, real, dim=column_axis)
        return F.concat(top, bottom, dim=row_axis)

    def A(self, X: Tensor) -> Tensor:
        return super().A(self._averaged(X))

    def C(self, X: Tensor) -> Tensor:
        return joined(self, super().C(X), X - self._averaged(X))

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return real_form(polar_factor(complex_form(values)))
