"""Spectral normalization."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from .. import _checks
from .._arrays import Tensor, from_numpy, operators
from .._kernels import gram, matmul
from .._reads import Task
from ._inequality import decomposable, is_definite
from ._matrix import matrix_shape, transposed
from .base import Manifold


class SpectralBall(Manifold):
    """Matrices with no singular value above `radius`. ``A(X) = X``, and `project` clips the SVD.

    `C` holds each singular value's excess, in ascending order.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, p)``. `C` has shape ``(..., min(n, p))``.
    radius : float

    Examples
    --------
    >>> SpectralBall((2, 2)).project(np.diag([3.0, 0.5])).tolist()
    [[1.0, 0.0], [0.0, 0.5]]
    """

    tall = False
    block_axes = 2
    any_batch = True
    has_inequalities = True

    def __init__(self, var_shape: Any, radius: float = 1) -> None:
        super().__init__(var_shape)
        n, p = matrix_shape(self)
        self.radius, self._is_wide = _checks.number("radius", radius), n <= p

    def A(self, X: Tensor) -> Tensor:
        return X

    def C(self, X: Tensor) -> Tensor:
        F = operators(X)
        vectors = F.linalg.syevd(decomposable(F.linalg.syrk(X, transpose=not self._is_wide)))[0]
        squares = matmul(vectors, X, transpose_b=not self._is_wide).square().sum(axis=-1)
        excess = F.relu(squares - self.radius**2)
        return excess / ((excess + self.radius**2).sqrt() + self.radius)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        left, singular_values, right = np.linalg.svd(values, full_matrices=False)
        clipped = (left * np.minimum(singular_values, self.radius)[..., None, :]) @ right
        return np.where(singular_values[..., :1, None] > self.radius, clipped, values)

    def cap_step(self, old: NDArray, new: NDArray, fraction: float) -> NDArray:
        return new  # The set is convex and bounded, so a step of any length has a good projection.

    def restore(self, X: NDArray, tolerance: float) -> Task:
        (grams,) = yield [gram(X, self.var_shape, self._is_wide)]
        grams = grams.reshape(-1, *grams.shape[-2:])
        # Power iterations would miss one singular value that rises out of the many that rest on the radius.
        slack = tolerance / (2 * math.sqrt(grams.size / grams.shape[-1] / self.members))
        if not np.isfinite(grams).all() or slack < 8 * np.finfo(grams.dtype).eps * self.radius:
            return None
        room = -grams
        np.einsum("bii->bi", room)[:] += (self.radius + slack) ** 2
        outside = ~is_definite(room)
        if not outside.any():
            return X
        squares, vectors = np.linalg.eigh(grams[outside])
        if squares.max() > 4 * self.radius**2:  # The Gram matrix has lost the digits that clipping needs.
            return None
        excess = np.zeros_like(grams)
        shares = 1 - self.radius / np.sqrt(np.maximum(squares, self.radius**2))
        excess[outside] = (vectors * shares[:, None, :]) @ transposed(vectors)
        mixer = from_numpy(excess.reshape(*X.shape[:-2], *grams.shape[-2:]), ctx=X.context)
        return X - (matmul(mixer, X) if self._is_wide else matmul(X, mixer))
