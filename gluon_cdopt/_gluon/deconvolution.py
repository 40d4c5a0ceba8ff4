"""Transposed convolution wherever MXNet's own operator fails.

Under MKLDNN, the backward pass of `Deconvolution` crashes the process unless its weight is a parameter.
Outside MKLDNN, which takes only float32, it has no 3-D version, and is wrong along an axis that has both
a stride and a dilation. Inserting zeros and convolving has none of these faults.
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, nn

from .._arrays import Tensor, as_kind, is_numpy_kind, legacy, operators
from .._kernels import mirrored

TRANSPOSED_CONVOLUTIONS = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)


def _insert_zeros(x: Tensor, axis: int, stride: int) -> Tensor:
    F = operators(x)
    column = F.expand_dims(x, axis + 1)
    padded = F.concat(column, *[F.zeros_like(column)] * (stride - 1), dim=axis + 1)
    return F.reshape(padded, (0,) * axis + (-3, -2))


def _deconvolution(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    numpy_kind = is_numpy_kind(x)
    x, weight, bias = legacy([x, weight, bias])
    F = operators(x)
    kernel, strides, dilation = options["kernel"], options["stride"], options["dilate"]
    groups, channels = options["num_group"], options["num_filter"]
    if options["layout"][1] != "C":
        raise ValueError(
            f"a constrained transposed convolution needs channels first, got {options['layout']}"
        )

    grouped = weight.reshape((groups, -1, channels // groups, math.prod(kernel))).transpose((0, 2, 1, 3))
    filters = mirrored(grouped, axis=3).reshape((channels, -1, *kernel))
    for axis, stride in enumerate(strides, start=2):
        x = x if stride == 1 else _insert_zeros(x, axis, stride)
    reach = tuple(step * (taps - 1) for step, taps in zip(dilation, kernel))
    shared = {key: options[key] for key in ("kernel", "dilate", "num_filter", "num_group", "no_bias")}
    y = F.Convolution(x, filters, bias, pad=reach, **shared)
    for axis, (stride, pad, extra) in enumerate(zip(strides, options["pad"], options["adj"]), start=2):
        surplus = stride - 1 + pad - extra
        if pad or surplus:
            y = F.slice_axis(y, axis=axis, begin=pad, end=-surplus or None)
    return as_kind(y, numpy_kind)


class _Namespace:
    """Gluon's ``F`` with the operator replaced, so that a subclass's own code still runs."""

    Deconvolution = deconvolution = staticmethod(_deconvolution)

    def __init__(self, F: ModuleType) -> None:
        self._F = F

    def __getattr__(self, name: str) -> Any:
        return _Namespace(self._F.npx) if name == "npx" else getattr(self._F, name)


def _operator_fails(layer: Block) -> bool:
    if not getattr(layer.weight, "is_plain", True):
        return True
    strides, dilation = layer._kwargs["stride"], layer._kwargs["dilate"]
    needs_mkldnn = len(strides) == 3 or any(min(steps) > 1 for steps in zip(strides, dilation))
    return needs_mkldnn and np.dtype(layer.weight.dtype) != np.float32


class _SafeForward:
    """Stands in for a block's `hybrid_forward`. Unlike a closure, it follows the block into a copy."""

    def __init__(self, block: Block) -> None:
        self.block = block

    def __call__(self, F: ModuleType, *args: Any, **params: Any) -> Any:
        namespace = _Namespace(F) if _operator_fails(self.block) else F
        return type(self.block).hybrid_forward(self.block, namespace, *args, **params)


class DefersGroups:
    """Put before a transposed convolution in the bases, it lets `groups` come without `in_channels`.

    Gluon finds the weight's shape from a made-up input, and only the one that it makes for mx.np allows that.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with mx.util.np_shape(True), mx.util.np_array(True):
            super().__init__(*args, **kwargs)
        self._op_name = "deconvolution" if mx.npx.is_np_array() else "Deconvolution"


def protect(block: Block) -> None:
    """If `block` is a transposed convolution, keep it from the operator's faults."""
    if isinstance(block, TRANSPOSED_CONVOLUTIONS) and "hybrid_forward" not in vars(block):
        block.hybrid_forward = _SafeForward(block)


def wait_until_readable() -> None:
    """Call before copying an unconstrained weight's values.

    A running `Deconvolution` swaps its weight's axes in place, and the engine counts that as a read.
    """
    mx.nd.waitall()
