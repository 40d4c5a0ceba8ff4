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
from ._spectral_norm import clip_singular_values
from .base import in_numpy


class SpectralBall(InequalitySet):
    """Matrices with no singular value above `radius`. ``A(X) = X``, and `project` clips the SVD.

    `C` holds how far each singular value is above the radius, or zero, in ascending order.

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
        self.radius = _checks.number("radius", radius)
        self._is_wide = n <= p

    def A(self, X: Tensor) -> Tensor:
        return X

    def C(self, X: Tensor) -> Tensor:
        F = operators(X)
        smaller_gram = F.linalg.syrk(X, transpose=not self._is_wide)
        singular_vectors = F.linalg.syevd(decomposable(smaller_gram))[0]
        squared_values = matmul(singular_vectors, X, transpose_b=not self._is_wide).square().sum(axis=-1)
        # This is relu(s - radius), written without the root of s^2, whose gradient is infinite at zero.
        excess = F.relu(squared_values - self.radius**2)
        return excess / ((excess + self.radius**2).sqrt() + self.radius)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        left, singular_values, right = np.linalg.svd(values, full_matrices=False)
        clipped = (left * np.minimum(singular_values, self.radius)[..., None, :]) @ right
        is_outside = singular_values[..., :1, None] > self.radius
        return np.where(is_outside, clipped, values)

    @in_numpy
    def cap_step(self, old: np.ndarray, new: np.ndarray, fraction: float) -> np.ndarray:
        return new  # The set is convex and bounded, so a step of any length has a good projection.

    @in_numpy
    def restore(self, X: np.ndarray, tolerance: float) -> np.ndarray | None:
        return self._clip(X, X, tolerance)

    def retract(self, old: np.ndarray, new: np.ndarray, fraction: float, tolerance: float) -> Any:
        return self._clip(old, new, tolerance)

    def _clip(self, old: np.ndarray, new: np.ndarray, tolerance: float) -> np.ndarray | None:
        """`restore` for `new`, in place. Knowing that it is a short step from `old` allows a cheaper way."""
        # A member's singular values share the tolerance, so each may pass the radius only by its part.
        values_per_member = new.size / max(self.var_shape[-2:]) / self.members
        allowance = min(tolerance, self.radius / 100) / math.sqrt(values_per_member)
        rounding = 8 * float(np.finfo(new.dtype).eps) * self.radius
        limit = self.radius + allowance - rounding
        if limit < self.radius + rounding:
            return None
        for start, end in zip(self._wide_blocks(old), self._wide_blocks(new)):
            is_clipped = clip_singular_values(start, end, self.radius, limit)
            if not is_clipped:
                return None
        return new

    def _wide_blocks(self, values: np.ndarray) -> np.ndarray:
        blocks = self._blocks(values)
        return blocks if self._is_wide else transposed(blocks)
