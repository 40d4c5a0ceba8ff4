"""Columns that are orthonormal in the form of a symmetric matrix `B`."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Constant, Tensor, operators
from .._kernels import matmul, swap_last_axes, times
from ._matrix import GramManifold, polar_factor, symmetric_power, transposed


class _Weighted(GramManifold):
    def _set_form(self, B: Any) -> np.ndarray:
        """Validate and keep `B`; return its eigenvalues, with those that are only rounding set to 0."""
        matrix = Constant(B, "B").value
        if matrix.shape != (self._n, self._n):
            raise ValueError(f"B must have shape {(self._n, self._n)} for {self!r}, got {matrix.shape}")
        if np.abs(matrix - matrix.T).max() > 1e-5 * np.abs(matrix).max():
            raise ValueError("B must be symmetric; pass (B + B.T) / 2 if that is what you mean")
        self.B = Constant((matrix + matrix.T) / 2, "B")
        eigenvalues, self._eigenvectors = np.linalg.eigh(self.B.value)
        eigenvalues[np.abs(eigenvalues) <= 1e-12 * np.abs(eigenvalues).max()] = 0
        self._eigenvalues = eigenvalues
        return eigenvalues

    def _gram(self, X: Tensor) -> Tensor:
        columns = swap_last_axes(X, len(self.var_shape)).reshape((-1, self._n))
        weighted = times(columns, self.B.like(X), (self._p, self._n), transposed=True)
        return matmul(weighted.reshape((*self.var_shape[:-2], self._p, self._n)), X)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        scales = np.sqrt(np.where(self._eigenvalues == 0, 1, np.abs(self._eigenvalues)))[:, None]
        coordinates = scales * (self._eigenvectors.T @ values)
        solved = _solve_positive_part(coordinates, np.sign(self._eigenvalues))
        return self._eigenvectors @ (solved / scales)


def _solve_positive_part(coordinates: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Reach ``P'P - N'N = I`` by changing the rows `P` of sign +1 and keeping the rows `N` of sign -1."""
    negative = coordinates[..., signs < 0, :]
    target = np.eye(coordinates.shape[-1]) + transposed(negative) @ negative
    solved = coordinates.copy()
    solved[..., signs > 0, :] = polar_factor(coordinates[..., signs > 0, :]) @ symmetric_power(target, 0.5)
    return solved


class GeneralizedStiefel(_Weighted):
    """``C(X) = X'BX - I`` for a positive definite `B`, and ``A(X) = X (I - C / 2)``.

    `project` gives the nearest point in the norm of `B`.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, p)`` with ``n >= p``.
    B : list, NumPy array or MXNet array, shape (n, n)
        Symmetric positive definite.

    Examples
    --------
    >>> GeneralizedStiefel((2, 1), B=[[4, 0], [0, 1]]).project(np.array([[3.0], [0.0]])).ravel()
    array([0.5, 0. ])
    """

    def __init__(self, var_shape: Any, B: Any) -> None:
        super().__init__(var_shape)
        smallest = self._set_form(B)[0]
        if smallest <= 0:
            raise ValueError(
                f"B must be positive definite, but its smallest eigenvalue is {smallest:.3g}. "
                "Add a multiple of the identity, or use Hyperbolic for an indefinite B"
            )


class Hyperbolic(_Weighted):
    """``C(X) = X'BX - I`` for an indefinite `B`, and ``A(X) = X (I - C / 2)``.

    It constrains a whole matrix, and admits both sheets. For a table of hyperbolic points, use `Lorentz`.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, p)``.
    B : list, NumPy array or MXNet array, shape (n, n), optional
        Symmetric, with at least `p` positive eigenvalues. The default swaps the two halves of the
        rows; it needs an even `n` and ``p <= n / 2``.

    Examples
    --------
    >>> t, x = Hyperbolic((2, 1), B=[[1, 0], [0, -1]]).project(np.array([[2.0], [0.75]])).ravel()
    >>> t, x
    (1.25, 0.75)
    """

    def __init__(self, var_shape: Any, B: Any = None) -> None:
        super().__init__(var_shape)
        self._swaps_halves = B is None
        if self._swaps_halves and self._n % 2:
            raise ValueError(f"Hyperbolic's default B needs an even n in {self.var_shape}; pass your own B")
        positive = self._n // 2 if self._swaps_halves else int((self._set_form(B) > 0).sum())
        if positive < self._p:
            raise ValueError(
                f"Hyperbolic has no feasible point of shape {self.var_shape}: B has {positive} positive "
                f"eigenvalues, so at most {positive} columns fit"
            )

    def _gram(self, X: Tensor) -> Tensor:
        if not self._swaps_halves:
            return super()._gram(X)
        top, bottom = operators(X).split(X, axis=len(self.var_shape) - 2, num_outputs=2)
        cross = matmul(top, bottom, transpose_a=True)
        return cross + swap_last_axes(cross, len(self.var_shape))

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        if not self._swaps_halves:
            return super().closed_form_projection(values)
        signs = np.repeat([1, -1], self._n // 2)
        return _sum_and_difference(_solve_positive_part(_sum_and_difference(values), signs))


def _sum_and_difference(values: np.ndarray) -> np.ndarray:
    """To or from the eigenbasis of the matrix that swaps the halves."""
    top, bottom = np.split(values, 2, axis=-2)
    return np.concatenate([top + bottom, top - bottom], axis=-2) / np.sqrt(2)
