"""Columns that are orthonormal under the product ``x' B y``, for a symmetric matrix `B`."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Constant, Tensor, operators
from .._kernels import matmul, swap_last_axes, times
from ._matrix import GramManifold, polar_factor, symmetric_power, transposed


class _Weighted(GramManifold):
    """The matrices with ``X'BX = I``."""

    def _store_B(self, B: Any) -> None:
        """Check `B`, and keep it with its eigenvectors and its ascending eigenvalues."""
        matrix = Constant(B, "B").value
        if matrix.shape != (self._n, self._n):
            raise ValueError(f"B must have shape {(self._n, self._n)} for {self!r}, got {matrix.shape}")
        if np.abs(matrix - matrix.T).max() > 1e-5 * np.abs(matrix).max():
            raise ValueError("B must be symmetric; pass (B + B.T) / 2 if that is what you mean")
        self.B = Constant((matrix + matrix.T) / 2, "B")
        eigenvalues, self._eigenvectors = np.linalg.eigh(self.B.value)
        is_rounding = np.abs(eigenvalues) <= 1e-12 * np.abs(eigenvalues).max()
        eigenvalues[is_rounding] = 0
        self._eigenvalues = eigenvalues

    def _gram(self, X: Tensor) -> Tensor:
        # With all the batch's columns as the rows of one matrix, a single product gives every X'B.
        columns = swap_last_axes(X, len(self.var_shape)).reshape((-1, self._n))
        weighted = times(columns, self.B.like(X), (self._p, self._n), transposed=True)
        return matmul(weighted.reshape((*self.var_shape[:-2], self._p, self._n)), X)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        # Work in the coordinates in which B is diagonal, with entries of 1, -1 or 0.
        scales = np.sqrt(np.where(self._eigenvalues == 0, 1, np.abs(self._eigenvalues)))[:, None]
        coordinates = scales * (self._eigenvectors.T @ values)
        projected = _project_for_diagonal_B(coordinates, np.sign(self._eigenvalues))
        return self._eigenvectors @ (projected / scales)


def _project_for_diagonal_B(values: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """A feasible point for ``B = diag(signs)``.

    The constraint is then ``P'P - N'N = I``, where `P` holds the rows of sign +1 and `N` those of sign -1.
    This keeps `N`, and changes `P` to fit.
    """
    positive = values[..., signs > 0, :]
    negative = values[..., signs < 0, :]
    wanted_gram = np.eye(values.shape[-1]) + transposed(negative) @ negative
    projected = values.copy()
    projected[..., signs > 0, :] = polar_factor(positive) @ symmetric_power(wanted_gram, 0.5)
    return projected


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
        self._store_B(B)
        smallest = self._eigenvalues[0]
        if smallest <= 0:
            raise ValueError(
                f"B must be positive definite, but its smallest eigenvalue is {smallest:.3g}. "
                "Add a multiple of the identity, or use Hyperbolic for an indefinite B"
            )


class Hyperbolic(_Weighted):
    """``C(X) = X'BX - I`` for an indefinite `B`, and ``A(X) = X (I - C / 2)``.

    It constrains a whole matrix, and includes both sheets of the hyperboloid. For a table of points
    in hyperbolic space, use `Lorentz`.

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
        if self._swaps_halves:  # The default B is never built: its products have a formula.
            if self._n % 2:
                raise ValueError(
                    f"Hyperbolic's default B needs an even n in {self.var_shape}; pass your own B"
                )
            positive = self._n // 2
        else:
            self._store_B(B)
            positive = int((self._eigenvalues > 0).sum())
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
        projected = _project_for_diagonal_B(_sum_and_difference(values), signs)
        return _sum_and_difference(projected)


def _sum_and_difference(values: np.ndarray) -> np.ndarray:
    """Change to the eigenbasis of the default `B`, or back: this function is its own inverse."""
    top, bottom = np.split(values, 2, axis=-2)
    return np.concatenate([top + bottom, top - bottom], axis=-2) / np.sqrt(2)
