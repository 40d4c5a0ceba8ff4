"""Upper bounds on the 2-norms of linear layers and of pooling, in NumPy and float64."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# Frequency responses are decomposed in pieces of about this many entries.
MAX_ENTRIES = 2**20
# On long axes, this many frequencies for each stride that the kernel spans. That adds 0.5% for each axis.
FREQUENCIES_PER_DELAY = 16
# A kernel counts as orthogonal if the bound from its correlations is within this share of its norm.
MAX_CORRELATION = 1e-4


class Axis(NamedTuple):
    """How a window slides along one axis: `outputs` times, over an input of `length`."""

    length: int
    outputs: int
    size: int
    stride: int
    padding: int
    dilation: int = 1
    wraps: bool = False


def spectral_norm(matrices: np.ndarray) -> float:
    """The largest singular value in a batch of matrices."""
    scale = _scale(matrices)
    matrices = matrices / scale
    adjoints = matrices.conj().swapaxes(-1, -2)
    grams = matrices @ adjoints if matrices.shape[-2] <= matrices.shape[-1] else adjoints @ matrices
    return scale * math.sqrt(max(0, np.linalg.eigvalsh(grams).max()))


def _scale(values: np.ndarray) -> float:
    """A divisor after which squares neither overflow nor all vanish."""
    return float(np.abs(values).max()) or 1.0


def _period(axis: Axis) -> int:
    """In strides, a circle on which the convolution is a submatrix of a circular one."""
    if axis.wraps:
        return axis.length // axis.stride
    # The padding of both ends fits into one gap, and no two outputs fall on the same place.
    return max(math.ceil((axis.length + axis.padding) / axis.stride), axis.outputs)


def convolution_norm(kernel: np.ndarray, groups: int, axes: Sequence[Axis]) -> float:
    """A bound for a kernel ``(out, in / groups, *size)``, at a cost that stops growing with the input.

    With each pixel's place within its stride taken for a channel, the stride is one. What remains is a
    matrix for each delay, and the operator is part of a circular convolution with those taps.
    """
    scale = _scale(kernel)
    taps = (kernel / scale).reshape(groups, len(kernel) // groups, *kernel.shape[1:])
    delays: list[np.ndarray] = []
    for axis in axes:
        offsets = axis.dilation * np.arange(axis.size)
        steps, places = (np.unique(x, return_inverse=True) for x in np.divmod(offsets, axis.stride))
        spread: Any = np.zeros((axis.size, len(steps[0]), len(places[0])))
        spread[np.arange(axis.size), steps[1], places[1]] = 1
        taps = np.moveaxis(np.tensordot(taps, spread, (len(delays) + 3, 0)), -2, len(delays))
        delays.append(steps[0])
    by_delay = taps.reshape(math.prod(map(len, delays)), groups, len(kernel) // groups, -1)
    return scale * (_orthogonal_norm(by_delay, delays) or _norm_by_frequency(by_delay, delays, axes))


def _orthogonal_norm(taps: np.ndarray, delays: list[np.ndarray]) -> float | None:
    """If the kernel is orthogonal, the root of the summed norms of its correlations at each shift."""
    taps = taps if taps.shape[-2] <= taps.shape[-1] else taps.swapaxes(-1, -2)
    places = np.array(list(itertools.product(*delays)))
    shifts, which = np.unique(
        (places[:, None] - places).reshape(-1, len(delays)), axis=0, return_inverse=True
    )
    pairs, middle = which.reshape(len(taps), -1), len(shifts) // 2

    def correlation(shift: int) -> Any:
        return sum(taps[i] @ taps[j].swapaxes(-1, -2) for i, j in np.argwhere(pairs == shift))

    central, others = np.linalg.eigvalsh(correlation(middle)).max(), 0.0
    for shift in range(middle):  # The opposite shift has the transpose.
        others += 2 * spectral_norm(correlation(shift))
        if others > MAX_CORRELATION * central:
            return None
    return math.sqrt(max(0, central + others))


def _norm_by_frequency(taps: np.ndarray, delays: list[np.ndarray], axes: Sequence[Axis]) -> float:
    """The Fourier transform leaves one matrix for each frequency, with the operator's singular values."""
    transforms: list[np.ndarray] = []
    slack = 1.0
    for axis, steps in zip(axes, delays):
        period = _period(axis) if steps.any() else 1
        if period > FREQUENCIES_PER_DELAY * steps.max() > 0:
            # A trigonometric polynomial falls from its peak no faster than a cosine (M. Riesz).
            period = FREQUENCIES_PER_DELAY * steps.max()
            slack /= math.cos(math.pi / (2 * FREQUENCIES_PER_DELAY))
        # A real kernel has the same singular values at opposite frequencies.
        frequencies = np.arange(period if transforms else period // 2 + 1) / period
        transforms.append(np.exp(2j * np.pi * np.outer(frequencies, steps)))
    phases, largest = (functools.reduce(np.kron, rows) for rows in itertools.product(*transforms)), 0.0
    while piece := list(itertools.islice(phases, max(1, MAX_ENTRIES // taps[0].size))):
        largest = max(largest, spectral_norm(np.tensordot(np.stack(piece), taps, 1)))
    return largest * slack


def pooling_norm(axes: Sequence[Axis], averages: bool, counts_padding: bool) -> float:
    """The root of the most weight that one pixel has in all its windows together.

    An output's squared change is at most the sum of its window's squared changes for a maximum, and
    their mean for an average.
    """
    most = 1.0
    for axis in axes:
        shares = np.zeros(axis.length)
        for start in np.arange(axis.outputs) * axis.stride - axis.padding:
            end = min(start + axis.size, axis.length + axis.padding)
            window = shares[max(0, start) : max(0, end)]
            window += 1 / max(1, end - start if counts_padding else len(window)) if averages else 1
        most *= shares.max()
    return math.sqrt(most)
