"""Transposed convolutions, kept from the faults of MXNet's `Deconvolution` operator.

- In float32, which MKLDNN runs, its backward pass crashes the process unless the weight is a parameter.
- In any other dtype it has no 3-D version, and it is wrong along an axis that has both a stride and a
  dilation.
- While it runs in MKLDNN, it swaps the first two axes of its weight in place.

Where the first two apply, a layer inserts zeros into its input and runs an ordinary convolution. Elsewhere
it keeps the operator, which is faster, and a read of its weight waits for the operator to end.
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, nn

from .._arrays import Tensor, as_kind, is_numpy_kind, legacy, operators
from .._checks import Shape
from .._kernels import mirrored

TRANSPOSED_CONVOLUTIONS = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)


def protect(block: Block) -> None:
    """If `block` is a transposed convolution, keep it from the operator's faults."""
    if isinstance(block, TRANSPOSED_CONVOLUTIONS) and not is_protected(block):
        block.hybrid_forward = _SafeForward(block)


def is_protected(layer: Block) -> bool:
    return "hybrid_forward" in vars(layer)


def wait_until_readable() -> None:
    """Wait for every running operator. Call it before reading a weight that `Deconvolution` may be using.

    The engine counts the swap of the weight's axes as a read, so it would let another read run beside it.
    """
    mx.nd.waitall()


def has_stride_with_dilation(options: dict[str, Any]) -> bool:
    """Whether one axis of a convolution with these operator options has both."""
    return any(stride > 1 and dilation > 1 for stride, dilation in zip(options["stride"], options["dilate"]))


class DefersGroups:
    """A mixin that lets a transposed convolution take `groups` without `in_channels`.

    Gluon finds the weight's shape by inferring it from a made-up input. With groups, that works only for
    the input that Gluon makes up after ``npx.set_np()``, so the layer is built in that mode.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with mx.util.np_shape(True), mx.util.np_array(True):
            super().__init__(*args, **kwargs)
        self._op_name = "deconvolution" if mx.npx.is_np_array() else "Deconvolution"


class _SafeForward:
    """One layer's own `hybrid_forward`. Unlike a closure, it follows the layer into a copy or a pickle."""

    def __init__(self, block: Block) -> None:
        self.block = block

    def __call__(self, F: ModuleType, *args: Any, **params: Any) -> Any:
        layer = self.block
        stock_forward = type(layer).hybrid_forward
        if _operator_fails(layer):
            return stock_forward(layer, _WithoutDeconvolution(F), *args, **params)
        layer.weight.is_swapped_while_in_use = True
        return stock_forward(layer, F, *args, **params)


def _operator_fails(layer: Block) -> bool:
    is_computed = not getattr(layer.weight, "is_plain", True)  # A stock parameter is always plain.
    if is_computed:
        return True
    if np.dtype(layer.weight.dtype) == np.float32:
        return False
    return len(layer._kwargs["kernel"]) == 3 or has_stride_with_dilation(layer._kwargs)


def _by_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """What `Deconvolution` computes for these arguments."""
    if options["layout"][1] != "C":
        raise ValueError(
            f"a constrained transposed convolution needs channels first, got {options['layout']}"
        )
    numpy_kind = is_numpy_kind(x)
    x, weight, bias = legacy([x, weight, bias])
    F = operators(x)

    for axis, stride in enumerate(options["stride"], start=2):
        if stride > 1:
            x = _insert_zeros(x, axis, stride)

    filters = _as_filters(weight, options["num_filter"], options["num_group"], options["kernel"])
    full_padding = tuple(step * (size - 1) for step, size in zip(options["dilate"], options["kernel"]))
    shared = {key: options[key] for key in ("kernel", "dilate", "num_filter", "num_group", "no_bias")}
    y = F.Convolution(x, filters, bias, pad=full_padding, **shared)

    per_axis = zip(options["stride"], options["pad"], options["adj"])
    for axis, (stride, padding, output_padding) in enumerate(per_axis, start=2):
        # The zeros that follow the last pixel have made the output stride - 1 too long.
        cut_at_end = padding + (stride - 1) - output_padding
        if padding or cut_at_end:
            end = -cut_at_end if cut_at_end else None
            y = F.slice_axis(y, axis=axis, begin=padding, end=end)
    return as_kind(y, numpy_kind)


def _insert_zeros(x: Tensor, axis: int, stride: int) -> Tensor:
    """`x` with ``stride - 1`` zeros after each entry along `axis`."""
    F = operators(x)
    entries = F.expand_dims(x, axis + 1)
    zeros = [F.zeros_like(entries)] * (stride - 1)
    runs = F.concat(entries, *zeros, dim=axis + 1)
    # In a reshape, 0 keeps an axis, -3 merges two, and -2 keeps the rest.
    return F.reshape(runs, (0,) * axis + (-3, -2))


def _as_filters(weight: Tensor, channels: int, groups: int, kernel: Shape) -> Tensor:
    """From ``(in_channels, channels / groups, *kernel)`` to a convolution's weight, with mirrored taps."""
    by_input = weight.reshape((groups, -1, channels // groups, math.prod(kernel)))
    by_output = by_input.transpose((0, 2, 1, 3))
    return mirrored(by_output, axis=3).reshape((channels, -1, *kernel))


class _WithoutDeconvolution:
    """Gluon's ``F`` with only that operator replaced, so that a subclass's own code still runs."""

    Deconvolution = deconvolution = staticmethod(_by_convolution)

    def __init__(self, F: ModuleType) -> None:
        self._F = F

    def __getattr__(self, name: str) -> Any:
        if name == "npx":
            return _WithoutDeconvolution(self._F.npx)
        return getattr(self._F, name)
