"""Spectral normalization."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from .. import _checks
from .._arrays import Tensor, from_numpy, operators
from .._kernels import matmul
from .._reads import Task
from ._inequality import decomposable
from ._matrix import matrix_shape, transposed
from ._spectral_norm import clipped
from .base import Manifold

# Up to this many singular values, a decomposition costs less than the rest of a step.
MAX_CHEAP_SIZE = 64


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
        (values,) = yield [X]
        blocks = values.reshape(-1, *self.var_shape[-2:])
        blocks, size = blocks if self._is_wide else transposed(blocks), min(self.var_shape[-2:])
        rounding = 8 * float(np.finfo(values.dtype).eps) * self.radius
        margin = min(tolerance, self.radius / 100)
        limit = self.radius + margin / math.sqrt(size * len(blocks) / self.members) - rounding
        # Clipping a large matrix a little inside the radius spares the next small steps a decomposition.
        target = self.radius - (0.8 * margin if size > MAX_CHEAP_SIZE else 0)
        if limit < target + rounding:
            return None
        point = X
        for block in blocks:
            with np.errstate(over="ignore", invalid="ignore"):
                inside = clipped(block, limit, target)
            if inside is None:
                return None
            if inside is not block:
                block[:], point = inside, None
        return from_numpy(values, ctx=X.context) if point is None else point
