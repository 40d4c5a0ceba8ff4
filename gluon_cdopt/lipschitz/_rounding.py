"""How far a forward pass in floating point can be from the network in exact arithmetic."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

# The rounding errors that every layer is allowed in one output, beside those of its sums.
BASIC_ROUNDINGS = 8
# A GPU may multiply float32 numbers in TF32, which has this unit roundoff.
TF32_ROUNDOFF = 2.0**-11


@dataclass(frozen=True)
class Size:
    """An upper limit on a 2-norm: ``constant + per_input_norm * ||x||``, for the network's input `x`."""

    constant: float
    per_input_norm: float = 0

    def __add__(self, other: Size) -> Size:
        return Size(self.constant + other.constant, self.per_input_norm + other.per_input_norm)

    def times(self, factor: float) -> Size:
        return Size(self.constant * factor, self.per_input_norm * factor)


def error_of_casting(entries: int, dtype: Any) -> Size:
    """The error of storing an input of that many entries in `dtype`."""
    limits = np.finfo(dtype)
    return Size(float(limits.tiny) * math.sqrt(entries), float(limits.eps))


def error_of_layer(output: NDArray, magnitude: Size, roundings: float) -> Size:
    """The error that one layer adds, if the numbers that it computes with have a norm of up to `magnitude`.

    `output` gives the dtype, context and size of one sample. `roundings` is as in `LayerFacts`.
    """
    limits = _limits(output)
    count = BASIC_ROUNDINGS + roundings
    relative_error = count * float(limits.eps)
    may_use_tf32 = roundings > 0 and output.dtype == np.float32 and output.ctx.device_type == "gpu"
    if may_use_tf32:
        relative_error += TF32_ROUNDOFF
    underflow = count**2 * float(limits.tiny) * math.sqrt(output.size)
    return magnitude.times(relative_error) + Size(underflow)


def max_input_norm(output: NDArray, magnitude: Size) -> float:
    """The norm of the network's input up to which that layer is sure not to overflow."""
    limits = _limits(output)
    safe_magnitude = float(limits.max) * float(limits.eps)
    return (safe_magnitude - magnitude.constant) / magnitude.per_input_norm


def _limits(output: NDArray) -> np.finfo[Any]:
    return np.finfo(np.result_type(output.dtype, np.float16))  # A user's block may return integers.
