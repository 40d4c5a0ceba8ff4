"""Probability vectors."""

from __future__ import annotations

import numpy as np
from mxnet.ndarray import NDArray

from .._arrays import Tensor, operators
from ._inequality import PositiveSet
from .base import in_numpy

# Halving stops here, where a logarithm's gradient can still be squared in float32.
SMALLEST_PROBABILITY = 1e-16
# Sums are one if they are this near, in units of the dtype's precision or, in float64, absolutely.
SUM_ROUNDINGS, SUM_ERROR = 4, 1e-12
# Sums that are this near have only gathered rounding errors.
SUM_DRIFT = 1e-5


class Probabilities(PositiveSet):
    """Nonnegative blocks that sum to one along each of their axes."""

    def start_from(self, drawn: NDArray) -> NDArray:
        sizes = drawn.abs() + 1e-30  # A row of zeros gets equal shares.
        return self.project(sizes / sizes.sum(axis=-1, keepdims=True))

    @in_numpy
    def cap_step(self, old: np.ndarray, new: np.ndarray, fraction: float) -> np.ndarray:
        return np.maximum(super().cap_step(old, new, fraction), np.minimum(old, SMALLEST_PROBABILITY))

    def _bring_inside(self, blocks: np.ndarray) -> None:
        rounding = max(SUM_ROUNDINGS * np.finfo(blocks.dtype).eps, SUM_ERROR)
        errors = self._errors(blocks)
        # Scaling keeps the small probabilities, which a projection would set to zero.
        if (drifted := (errors > rounding) & (errors <= SUM_DRIFT)).any():
            for axis in range(1, blocks.ndim):
                blocks[drifted] /= blocks[drifted].sum(axis=axis, keepdims=True, dtype=np.float64)
            errors = self._errors(blocks)
        if (outside := errors > rounding).any():
            blocks[outside] = self.closed_form_projection(blocks[outside].astype(np.float64))

    @staticmethod
    def _errors(blocks: np.ndarray) -> np.ndarray:
        """The worst error among each block's sums; infinity where it has a negative entry."""
        axes = tuple(range(1, blocks.ndim))
        sums = np.stack([blocks.sum(axis=axis, keepdims=True, dtype=np.float64).ravel() for axis in axes])
        errors = np.abs(sums - 1).reshape(len(axes), len(blocks), -1).max(axis=(0, 2))
        return np.where(blocks.min(axis=axes) < 0, np.inf, errors)


class Simplex(Probabilities):
    """Rows that are nonnegative and sum to one.

    `A` multiplies a row with sum `s` by ``2 / (1 + s^2)``, so zeros stay zeros. `C` holds each row's
    negative part, then its sum less one. A drawn weight starts at its absolute values over their sum.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., p)``. `C` has shape ``(..., p + 1)``.

    Examples
    --------
    >>> Simplex((3,)).project(np.array([1.0, 0.5, -2.0]))
    array([0.75, 0.25, 0.  ])
    """

    block_axes = 1

    def A(self, X: Tensor) -> Tensor:
        # Dividing by the sum has a pole, into which a solver would run.
        return operators(X).broadcast_mul(X, 2 / (1 + X.sum(axis=-1, keepdims=True).square()))

    def C(self, X: Tensor) -> Tensor:
        F = operators(X)
        return F.concat(F.relu(-X), X.sum(axis=-1, keepdims=True) - 1, dim=-1)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        # Lower each row until its positive part sums to one (Held, Wolfe and Crowder, 1974).
        values = values - values.max(axis=-1, keepdims=True)
        sums = np.cumsum(-np.sort(-values, axis=-1), axis=-1)
        level = ((sums - 1) / np.arange(1, values.shape[-1] + 1)).max(axis=-1, keepdims=True)
        point = np.maximum(values - level, 0)
        return point / point.sum(axis=-1, keepdims=True)
