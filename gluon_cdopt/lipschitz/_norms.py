"""Upper bounds on the 2-norms of linear layers and of pooling, in NumPy and float64."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Frequency responses are decomposed in pieces of about this many entries.
MAX_ENTRIES = 2**20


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
    adjoints = matrices.conj().swapaxes(-1, -2)
    grams = matrices @ adjoints if matrices.shape[-2] <= matrices.shape[-1] else adjoints @ matrices
    return math.sqrt(max(0, np.linalg.eigvalsh(grams).max()))


def _period(axis: Axis) -> int:
    """In strides, a circle on which the convolution is a submatrix of a circular one."""
    if axis.wraps:
        return axis.length // axis.stride
    # The padding of both ends fits into one gap, and no two outputs fall on the same place.
    return max(math.ceil((axis.length + axis.padding) / axis.stride), axis.outputs)


def convolution_norm(kernel: np.ndarray, groups: int, axes: Sequence[Axis]) -> float:
    """The norm of a circular convolution that contains this one, for a kernel ``(out, in / groups, *size)``.

    With each pixel's place within its stride taken for a channel, the stride is one. The Fourier transform
    then leaves one matrix for each frequency, and their singular values are the operator's.
    """
    phases: list[np.ndarray] = []
    transforms: list[np.ndarray] = []
    for axis in axes:
        delays, places = np.divmod(axis.dilation * np.arange(axis.size), axis.stride)
        period = _period(axis) if delays.any() else 1
        # A real kernel has the same singular values at opposite frequencies.
        frequencies = np.arange(period if transforms else period // 2 + 1) / period
        transforms.append(np.exp(2j * np.pi * np.outer(frequencies, delays)))
        phases.append(places[:, None] == np.unique(places))
    rows, taps = len(kernel) // groups, kernel.reshape(-1, math.prod(kernel.shape[2:]))
    combinations = itertools.product(*(t[:, :, None] * phase for t, phase in zip(transforms, phases)))
    weights, largest = (_kronecker(factors) for factors in combinations), 0.0
    while piece := list(itertools.islice(weights, max(1, MAX_ENTRIES // kernel.size))):
        responses = (taps @ np.stack(piece)).reshape(len(piece), groups, rows, -1)
        largest = max(largest, spectral_norm(responses))
    return largest


def _kronecker(factors: Sequence[np.ndarray]) -> np.ndarray:
    return factors[0] if len(factors) == 1 else np.kron(factors[0], _kronecker(factors[1:]))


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
