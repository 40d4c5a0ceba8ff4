"""Probability vectors."""

from __future__ import annotations

import numpy as np
from mxnet.ndarray import NDArray

from .._arrays import Tensor, operators
from ._inequality import PositiveSet
from .base import in_numpy

# A step can halve a probability, but not below this. The gradient of its logarithm, 1e16, can still be
# squared in float32, as Adam does.
SMALLEST_PROBABILITY = 1e-16
# A sum counts as one if it is within SUM_ROUNDINGS times the dtype's precision, or within SUM_ERROR.
SUM_ROUNDINGS = 4
SUM_ERROR = 1e-12
# A sum that is off by no more than this has only gathered rounding errors, over several steps.
SUM_DRIFT = 1e-5


class Probabilities(PositiveSet):
    """Nonnegative blocks that sum to one along each of their axes."""

    def start_from(self, drawn: NDArray) -> NDArray:
        sizes = drawn.abs() + 1e-30  # A row of zeros gets equal shares.
        return self.project(sizes / sizes.sum(axis=-1, keepdims=True))

    @in_numpy
    def cap_step(self, old: np.ndarray, new: np.ndarray, fraction: float) -> np.ndarray:
        capped = super().cap_step(old, new, fraction)
        floor = np.minimum(old, SMALLEST_PROBABILITY)  # An entry that is already lower is not raised.
        return np.maximum(capped, floor)

    def _project_in_place(self, blocks: np.ndarray) -> None:
        rounding = max(SUM_ROUNDINGS * np.finfo(blocks.dtype).eps, SUM_ERROR)
        errors = _sum_errors(blocks)

        # Mend a tiny error by dividing by the sums. A projection would set small probabilities to zero.
        has_drifted = (errors > rounding) & (errors <= SUM_DRIFT)
        if has_drifted.any():
            for axis in range(1, blocks.ndim):
                blocks[has_drifted] /= blocks[has_drifted].sum(axis=axis, keepdims=True, dtype=np.float64)
            errors = _sum_errors(blocks)

        is_outside = errors > rounding
        if is_outside.any():
            blocks[is_outside] = self.closed_form_projection(blocks[is_outside].astype(np.float64))


def _sum_errors(blocks: np.ndarray) -> np.ndarray:
    """For each block, how far its worst sum is from one; infinity if the block has a negative entry."""
    axes = tuple(range(1, blocks.ndim))
    sums = np.stack([blocks.sum(axis=axis, dtype=np.float64).ravel() for axis in axes])
    errors = np.abs(sums - 1).reshape(len(axes), len(blocks), -1)
    has_negative_entry = blocks.min(axis=axes) < 0
    return np.where(has_negative_entry, np.inf, errors.max(axis=(0, 2)))


class Simplex(Probabilities):
    """Rows that are nonnegative and sum to one.

    `A` multiplies a row with sum `s` by ``2 / (1 + s^2)``, so zeros stay zeros. `C` holds each row's
    negative part, followed by its sum minus one. A new weight starts at the absolute values of its
    initializer's draw, divided by their sum.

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
        # This agrees with X / sum to first order, but has no pole at zero for a solver to run into.
        sums = X.sum(axis=-1, keepdims=True)
        return operators(X).broadcast_mul(X, 2 / (1 + sums.square()))

    def C(self, X: Tensor) -> Tensor:
        F = operators(X)
        return F.concat(F.relu(-X), X.sum(axis=-1, keepdims=True) - 1, dim=-1)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        # Subtract from each row the threshold at which its positive part sums to one
        # (Held, Wolfe and Crowder, 1974).
        values = values - values.max(axis=-1, keepdims=True)  # Huge entries would round the 1 below away.
        descending = -np.sort(-values, axis=-1)
        counts = np.arange(1, values.shape[-1] + 1)
        threshold = ((np.cumsum(descending, axis=-1) - 1) / counts).max(axis=-1, keepdims=True)
        point = np.maximum(values - threshold, 0)
        return point / point.sum(axis=-1, keepdims=True)
