"""Symplectic frames."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Tensor, operators
from .._kernels import identity_like, matmul, swap_last_axes
from ._matrix import GramManifold, require_full_rank
from ._numerical import MAX_POLISHING_STEPS


class SymplecticStiefel(GramManifold):
    """``X' Q_n X = Q_p``, where ``Q_m = [[0, I], [-I, 0]]`` has size `m`.

    ``C(X) = Q_p X' Q_n X + I`` and ``A(X) = X (I + C / 2)``. Near the manifold `project` is the limit
    of `A`; from further away it is the nearest point that is both symplectic and orthonormal.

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
        F, ndim = operators(X), len(self.var_shape)
        positions, momenta = F.split(X, axis=ndim - 2, num_outputs=2)
        cross = matmul(positions, momenta, transpose_a=True)
        top, bottom = F.split(cross - swap_last_axes(cross, ndim), axis=ndim - 2, num_outputs=2)
        return F.concat(-bottom, top, dim=ndim - 2)

    def C(self, X: Tensor) -> Tensor:
        gram = self._gram(X)
        return identity_like(gram) - gram

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        near = np.linalg.norm(self.C(values), ord=2, axis=(-2, -1), keepdims=True) < 0.9
        if not near.all():
            require_full_rank(np.linalg.svd(values, compute_uv=False))
            values = values.copy()
            far = ~near[..., 0, 0]
            values[far] = _nearest_unitary_frame(values[far])
        for _ in range(MAX_POLISHING_STEPS):
            values, previous = self.A(values), values
            if np.abs(values - previous).max() <= 1e-9 * np.abs(values).max():
                break
        return values


def _nearest_unitary_frame(values: np.ndarray) -> np.ndarray:
    """The real form of the complex matrix with orthonormal columns that is nearest to `values`."""
    (a, b), (c, d) = (np.split(half, 2, axis=-1) for half in np.split(values, 2, axis=-2))
    left, _, right = np.linalg.svd((a + d) + 1j * (c - b), full_matrices=False)
    unitary = left @ right
    return np.block([[unitary.real, -unitary.imag], [unitary.imag, unitary.real]])
