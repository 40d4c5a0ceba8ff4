"""Upper bounds on the operator norms of matrices, convolutions and pooling, in NumPy and float64."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# The matrices of a convolution's frequencies are decomposed in batches of about this many entries.
MAX_ENTRIES = 2**20
# A long axis is sampled at only this many frequencies for each unit of the kernel's largest delay.
# Allowing for the frequencies in between raises the bound by 0.5% for each such axis.
FREQUENCIES_PER_DELAY = 16
# A kernel counts as orthogonal if its correlations at all shifts but zero sum to at most this share of
# the one at zero.
MAX_CORRELATION = 1e-4


class Axis(NamedTuple):
    """How a window of `size` taps slides along one axis: to `outputs` places, over an input of `length`."""

    length: int
    outputs: int
    size: int
    stride: int
    padding: int
    dilation: int = 1
    is_circular: bool = False


def largest_magnitude(values: np.ndarray) -> float:
    """The largest absolute value, or 1 for zeros. Divided by it, squares neither overflow nor all vanish."""
    return float(np.abs(values).max()) or 1.0


def spectral_norm(matrices: np.ndarray) -> float:
    """The largest singular value in a batch of matrices."""
    scale = largest_magnitude(matrices)
    matrices = matrices / scale
    adjoints = matrices.conj().swapaxes(-1, -2)
    is_wide = matrices.shape[-2] <= matrices.shape[-1]
    smaller_grams = matrices @ adjoints if is_wide else adjoints @ matrices
    return scale * math.sqrt(max(0, np.linalg.eigvalsh(smaller_grams).max()))


def convolution_norm(kernel: np.ndarray, groups: int, axes: Sequence[Axis]) -> float:
    """A bound for a kernel of shape ``(out, in / groups, *size)``. Its cost stops growing with the input."""
    scale = largest_magnitude(kernel)
    taps, delays = _at_stride_one(kernel / scale, groups, axes)
    norm = _norm_if_orthogonal(taps, delays)
    if norm is None:
        norm = _norm_by_frequency(taps, delays, axes)
    return scale * norm


def _at_stride_one(
    kernel: np.ndarray, groups: int, axes: Sequence[Axis]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The same convolution with a stride of one, which it has once the pixels of a stride count as channels.

    A tap at `offset` pixels then has the *delay* ``offset // stride``, and reads the channels of the
    *phase* ``offset % stride``.

    Returns
    -------
    taps : array, ``(combinations of delays, groups, out / groups, in / groups * phases)``
    delays : list of arrays
        The delays that occur along each axis. `taps` runs over their combinations in row-major order.
    """
    outputs = len(kernel) // groups
    taps = kernel.reshape(groups, outputs, *kernel.shape[1:])
    delays = []
    for done, axis in enumerate(axes):
        offsets = axis.dilation * np.arange(axis.size)
        axis_delays, delay_of_tap = np.unique(offsets // axis.stride, return_inverse=True)
        phases, phase_of_tap = np.unique(offsets % axis.stride, return_inverse=True)
        placing = np.zeros((axis.size, len(axis_delays), len(phases)))
        placing[np.arange(axis.size), delay_of_tap, phase_of_tap] = 1
        # The axes are the delays so far, groups, outputs, inputs, the sizes still to do, and the phases so
        # far. The next size turns into a delay and a phase.
        taps = np.tensordot(taps, placing, axes=(done + 3, 0))
        taps = np.moveaxis(taps, -2, done)
        delays.append(axis_delays)
    combinations = math.prod(len(axis_delays) for axis_delays in delays)
    return taps.reshape(combinations, groups, outputs, -1), delays


def _norm_if_orthogonal(taps: np.ndarray, delays: list[np.ndarray]) -> float | None:
    """A cheap bound, or None if the kernel is too far from orthogonal for that bound to be tight.

    The operator times its transpose is a convolution, whose tap at each shift is the kernel's correlation
    with itself. The norms of those taps sum to at least the operator's squared norm. For an orthogonal
    kernel, all of them vanish but the one at zero.
    """
    if taps.shape[-2] > taps.shape[-1]:
        taps = taps.swapaxes(-1, -2)
    positions = np.array(list(itertools.product(*delays)))
    differences = (positions[:, None] - positions).reshape(-1, len(delays))
    shifts, shift_of_pair = np.unique(differences, axis=0, return_inverse=True)
    shift_of_pair = shift_of_pair.reshape(len(taps), len(taps))

    def correlation(shift: int) -> Any:
        pairs = np.argwhere(shift_of_pair == shift)
        return sum(taps[first] @ taps[second].swapaxes(-1, -2) for first, second in pairs)

    zero_shift = len(shifts) // 2  # The shifts are sorted, and come in opposite pairs.
    at_zero = np.linalg.eigvalsh(correlation(zero_shift)).max()
    elsewhere = 0.0
    for shift in range(zero_shift):
        elsewhere += 2 * spectral_norm(correlation(shift))  # The opposite shift has the transpose.
        if elsewhere > MAX_CORRELATION * at_zero:
            return None
    return math.sqrt(max(0, at_zero + elsewhere))


def _norm_by_frequency(taps: np.ndarray, delays: list[np.ndarray], axes: Sequence[Axis]) -> float:
    """The norm of a circular convolution that contains this one as a submatrix.

    The Fourier transform turns it into one matrix for each frequency, and keeps its singular values.
    """
    transforms: list[np.ndarray] = []
    allowance = 1.0
    for axis, axis_delays in zip(axes, delays):
        period = _period(axis) if axis_delays.any() else 1
        sampled_period = FREQUENCIES_PER_DELAY * axis_delays.max()
        if 0 < sampled_period < period:
            # A trigonometric polynomial falls from its peak no faster than a cosine does (M. Riesz).
            period = sampled_period
            allowance /= math.cos(math.pi / (2 * FREQUENCIES_PER_DELAY))
        # A real kernel has the same singular values at opposite frequencies, so one axis needs only half.
        count = period if transforms else period // 2 + 1
        frequencies = np.arange(count) / period
        transforms.append(np.exp(2j * np.pi * np.outer(frequencies, axis_delays)))

    # For each combination of frequencies, the factor of each tap.
    factors = (functools.reduce(np.kron, rows) for rows in itertools.product(*transforms))
    batch_size = max(1, MAX_ENTRIES // taps[0].size)
    largest = 0.0
    while batch := list(itertools.islice(factors, batch_size)):
        matrices = np.tensordot(np.stack(batch), taps, axes=1)
        largest = max(largest, spectral_norm(matrices))
    return largest * allowance


def _period(axis: Axis) -> int:
    """The length, in strides, of a circle on which a circular convolution contains this one."""
    if axis.is_circular:
        return axis.length // axis.stride
    # One gap on the circle holds the zeros of both ends, and every output needs a place of its own.
    return max(math.ceil((axis.length + axis.padding) / axis.stride), axis.outputs)


def pooling_norm(axes: Sequence[Axis], is_average: bool, counts_padding: bool) -> float:
    """A bound for max or average pooling.

    The squared change of a maximum is at most the sum of the squared changes in its window, and that of an
    average is at most their mean. So each pixel has a share in every window that covers it, and the squared
    bound is the largest total share of any pixel.
    """
    largest_total = 1.0
    for axis in axes:
        totals = np.zeros(axis.length)
        for start in np.arange(axis.outputs) * axis.stride - axis.padding:
            end = min(start + axis.size, axis.length + axis.padding)
            covered = totals[max(0, start) : max(0, end)]
            if not is_average:
                divisor = 1
            elif counts_padding:
                divisor = end - start
            else:
                divisor = len(covered)
            covered += 1 / max(1, divisor)
        largest_total *= totals.max()
    return math.sqrt(largest_total)
