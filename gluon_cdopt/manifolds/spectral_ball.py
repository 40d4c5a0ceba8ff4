"""Spectral normalization."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import _checks
from .._arrays import Tensor, operators
from .._kernels import matmul
from ._inequality import InequalitySet, decomposable
from ._matrix import matrix_shape, transposed
from ._spectral_norm import clip
from .base import in_numpy


class SpectralBall(InequalitySet):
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

    is_spectral = True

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

    @in_numpy
    def cap_step(self, old: np.ndarray, new: np.ndarray, fraction: float) -> np.ndarray:
        return new  # The set is convex and bounded, so a step of any length has a good projection.

    @in_numpy
    def restore(self, X: np.ndarray, tolerance: float) -> np.ndarray | None:
        return self.retract(X, X, 0, tolerance)

    def retract(self, old: np.ndarray, new: np.ndarray, fraction: float, tolerance: float) -> Any:
        count = new.size / max(self.var_shape[-2:]) / self.members  # Singular values share the tolerance.
        rounding = 8 * float(np.finfo(new.dtype).eps) * self.radius
        limit = self.radius + min(tolerance, self.radius / 100) / math.sqrt(count) - rounding
        if limit < self.radius + rounding:
            return None
        pairs = zip(*(self._blocks(X) if self._is_wide else transposed(self._blocks(X)) for X in (old, new)))
        return new if all(clip(start, end, self.radius, limit) for start, end in pairs) else None
