"""Symplectic frames."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Tensor, operators
from .._kernels import identity_like, matmul, swap_last_axes
from ._matrix import GramManifold, complex_form, real_form, require_full_rank
from ._numerical import MAX_POLISHING_STEPS

# Applying A again and again converges where the spectral norm of C(X) is below 1. This leaves a margin.
MAX_RESIDUAL_TO_ITERATE = 0.9


class SymplecticStiefel(GramManifold):
    """``X' Q_n X = Q_p``, where ``Q_m = [[0, I], [-I, 0]]`` has size `m`.

    ``C(X) = Q_p X' Q_n X + I`` and ``A(X) = X (I + C / 2)``. Near the manifold, `project` applies `A`
    until it converges. From further away, it gives the nearest point that is both symplectic and orthonormal.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, p)`` with ``n >= p``, both even.

    Examples
    --------
    >>> X = SymplecticStiefel((2, 2)).Init_point().asnumpy()
    >>> round(float(np.linalg.det(X)), 4)
    1.0
    """

    any_batch = True

    def __init__(self, var_shape: Any) -> None:
        super().__init__(var_shape)
        if self._n % 2 or self._p % 2:
            raise ValueError(
                f"SymplecticStiefel has no feasible point of shape {self.var_shape}: n and p must be even"
            )

    def _gram(self, X: Tensor) -> Tensor:
        """``-Q_p X' Q_n X``."""
        F = operators(X)
        ndim = len(self.var_shape)
        positions, momenta = F.split(X, axis=ndim - 2, num_outputs=2)
        cross = matmul(positions, momenta, transpose_a=True)
        form = cross - swap_last_axes(cross, ndim)  # X' Q_n X
        top, bottom = F.split(form, axis=ndim - 2, num_outputs=2)
        return F.concat(-bottom, top, dim=ndim - 2)

    def C(self, X: Tensor) -> Tensor:
        gram = self._gram(X)
        return identity_like(gram) - gram

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        is_near = np.linalg.norm(self.C(values), ord=2, axis=(-2, -1)) < MAX_RESIDUAL_TO_ITERATE
        if not is_near.all():
            require_full_rank(np.linalg.svd(values, compute_uv=False))
            values = values.copy()
            values[~is_near] = _nearest_orthonormal_symplectic(values[~is_near])
        for _ in range(MAX_POLISHING_STEPS):
            previous = values
            values = self.A(previous)
            if np.abs(values - previous).max() <= 1e-9 * np.abs(values).max():
                break
        return values


def _nearest_orthonormal_symplectic(values: np.ndarray) -> np.ndarray:
    """Such a matrix is the real form of a complex one with orthonormal columns."""
    left, _, right = np.linalg.svd(complex_form(values), full_matrices=False)
    return real_form(left @ right)
