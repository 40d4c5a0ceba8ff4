"""Convolutions, pooling, resizing and normalization."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._builder import Builder, Tensor
from .._graph import Node, varies
from .registry import converts
from .reshaping import as_list, repeat


def _per_spatial_axis(node: Node, name: str, default: int) -> list[int]:
    return as_list(node.option(name, ())) or [default] * (node.inputs[0].rank - 2)


def _has_channels_last(node: Node) -> bool:
    return node.option("layout") in ("NWC", "NHWC", "NDHWC")


def _convolution_attributes(node: Node) -> dict[str, Any]:
    if _has_channels_last(node):
        raise NotImplementedError("only layouts with the channels before the spatial axes convert")
    return {
        "kernel_shape": as_list(node.option("kernel")),
        "strides": _per_spatial_axis(node, "stride", 1),
        "dilations": _per_spatial_axis(node, "dilate", 1),
        "pads": _per_spatial_axis(node, "pad", 0) * 2,
        "group": node.option("num_group", 1),
    }


@converts("Convolution")
def _convolution(builder: Builder, node: Node, *inputs: Tensor) -> Tensor:
    return builder.add("Conv", *inputs, **_convolution_attributes(node))


@converts("Deconvolution")
def _transposed_convolution(builder: Builder, node: Node, *inputs: Tensor) -> Tensor:
    if any(_per_spatial_axis(node, "target_shape", 0)):
        raise NotImplementedError("target_shape does not convert; give pad and adj")
    extra = _per_spatial_axis(node, "adj", 0)
    return builder.add("ConvTranspose", *inputs, output_padding=extra, **_convolution_attributes(node))


@converts("Pooling")
def _pooling(builder: Builder, node: Node, x: Tensor) -> Tensor:
    kind = node.option("pool_type", "max")
    if kind not in ("max", "avg", "sum"):
        raise NotImplementedError("only max, avg and sum pooling convert")
    rank = node.inputs[0].rank
    spatial_axes = range(1, rank - 1) if _has_channels_last(node) else range(2, rank)
    if node.option("global_pool"):
        return builder.reduce({"max": "Max", "avg": "Mean", "sum": "Sum"}[kind], x, spatial_axes)

    for axis, size, pad in zip(
        spatial_axes, as_list(node.option("kernel")), _per_spatial_axis(node, "pad", 0)
    ):
        if varies(node.inputs[0].axes[axis]):
            fits = builder.length(x, axis) >= size - 2 * pad
            x = builder.require(x, fits, f"the input of {node.name} is shorter than its window")
    if not _has_channels_last(node):
        return _pool_windows(builder, node, x, kind)
    x = builder.add("Transpose", x, perm=[0, rank - 1, *spatial_axes])
    return builder.add("Transpose", _pool_windows(builder, node, x, kind), perm=[0, *range(2, rank), 1])


def _pool_windows(builder: Builder, node: Node, x: Tensor, kind: str) -> Tensor:
    kernel = as_list(node.option("kernel"))
    strides = _per_spatial_axis(node, "stride", 1)
    pads = _per_spatial_axis(node, "pad", 0)
    window = {"kernel_shape": kernel, "strides": strides}
    convention = node.option("pooling_convention", "valid")
    if convention == "same":
        raise NotImplementedError("pooling_convention='same' does not convert")
    # Rounding the number of windows up, as Gluon's ceil_mode does, is padding the end by a stride less one.
    # ONNX's own ceil_mode treats the last window otherwise, and differently from one runtime to the next.
    overhangs = [stride - 1 if convention == "full" else 0 for stride in strides]
    ends = [pad + overhang for pad, overhang in zip(pads, overhangs)]
    # ONNX Runtime pads a window only by less than its size.
    runtime_can_pad = all(end < size for end, size in zip(ends, kernel))
    counts_padding = kind == "sum" or node.option("count_include_pad", True)

    def padded(tensor: Tensor, before: list[int], after: list[int], filling: float) -> Tensor:
        return builder.add("Pad", tensor, [0, 0, *before, 0, 0, *after], filling)

    if kind == "max" and runtime_can_pad:
        return builder.add("MaxPool", x, pads=pads + ends, **window)
    if kind == "max":
        return builder.add("MaxPool", padded(x, pads, ends, float(np.finfo(x.dtype).min)), **window)
    if kind == "avg" and runtime_can_pad and not any(overhangs):
        return builder.add(
            "AveragePool", x, pads=pads + ends, count_include_pad=int(counts_padding), **window
        )

    def window_means(tensor: Tensor) -> Tensor:
        # Without the Reshape, ONNX Runtime merges the padding into the pooling, and then refuses it.
        tensor = builder.add("Reshape", tensor, builder.add("Shape", tensor))
        return builder.add("AveragePool", tensor, **window)

    means = window_means(padded(x, pads, ends, 0))
    if kind == "sum":
        return means * math.prod(kernel)
    # MXNet never counts the overhang, so divide by the share of each window that it does count.
    counted = padded(builder.full_like(x, 1, x.dtype), pads, pads, int(counts_padding))
    shares = window_means(padded(counted, [0] * len(pads), overhangs, 0))
    return builder.where(shares > 0, means / shares, 0)  # The last window may hold nothing that counts.


@converts("_contrib_AdaptiveAvgPooling2D")
def _adaptive_pooling(builder: Builder, node: Node, x: Tensor) -> Tensor:
    (before,), (after,) = node.inputs, node.outputs
    if after.fixed_length(2) == after.fixed_length(3) == 1:
        return builder.reduce("Mean", x, [2, 3])
    rows = _averaging_matrix(after.fixed_length(2), before.fixed_length(2))
    columns = _averaging_matrix(after.fixed_length(3), before.fixed_length(3))
    x = builder.add("MatMul", builder.constant(rows, x.dtype), x)
    return builder.add("MatMul", x, builder.constant(columns.T, x.dtype))


def _averaging_matrix(windows: int, length: int) -> np.ndarray:
    matrix = np.zeros((windows, length))
    for window in range(windows):
        start = window * length // windows
        end = math.ceil((window + 1) * length / windows)
        matrix[window, start:end] = 1 / (end - start)
    return matrix


@converts("UpSampling")
def _upsample(builder: Builder, node: Node, x: Tensor, *others: Tensor) -> Tensor:
    scale = node.option("scale")
    if node.option("sample_type") == "bilinear":  # MXNet computes it as this transposed convolution.
        pads = [scale // 2] * 4
        return builder.add(
            "ConvTranspose", x, *others, strides=[scale] * 2, pads=pads, group=node.option("num_filter")
        )
    if others:
        raise NotImplementedError("it converts only with one input")
    return repeat(builder, repeat(builder, x, 2, scale), 3, scale)


@converts("_contrib_BilinearResize2D")
def _resize(builder: Builder, node: Node, x: Tensor, *like: Tensor) -> Tensor:
    (y,) = node.outputs
    shape = builder.shape([builder.length(x, 0), builder.length(x, 1), y.fixed_length(2), y.fixed_length(3)])
    grid = "align_corners" if node.option("align_corners", True) else "half_pixel"
    return builder.add("Resize", x, None, None, shape, mode="linear", coordinate_transformation_mode=grid)


@converts("BatchNorm", "_contrib_BatchNormWithReLU", "_contrib_SyncBatchNorm")
def _batch_norm(
    builder: Builder, node: Node, x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    axis = node.axis(1)
    rank = node.inputs[0].rank
    if node.option("fix_gamma", True):
        gamma = builder.constant(np.ones(node.inputs[1].fixed_length(0)), gamma.dtype)
    x = x.astype(gamma.dtype)  # A float16 layer keeps these four in float32.
    epsilon = float(node.option("eps", 1e-3))
    if axis == 1 and x.dtype == np.float32:  # ONNX Runtime merges this node into a convolution before it.
        y = builder.add("BatchNormalization", x, gamma, beta, mean, variance, epsilon=epsilon)
    else:
        factor = gamma / builder.add("Sqrt", variance + epsilon)
        mean, factor, beta = (builder.along_axis(vector, axis, rank) for vector in (mean, factor, beta))
        y = (x - mean) * factor + beta
    return builder.add("Relu", y) if node.op == "_contrib_BatchNormWithReLU" else y


def _standardized(builder: Builder, x: Tensor, axes: Iterable[int], epsilon: float) -> Tensor:
    axes = list(axes)
    centered = x - builder.reduce("Mean", x, axes)
    variance = builder.reduce("Mean", centered * centered, axes)
    return centered / builder.add("Sqrt", variance + epsilon)


def _scaled_and_shifted(
    builder: Builder, x: Tensor, gamma: Tensor, beta: Tensor, axis: int, rank: int
) -> Tensor:
    return x * builder.along_axis(gamma, axis, rank) + builder.along_axis(beta, axis, rank)


@converts("LayerNorm")
def _layer_norm(builder: Builder, node: Node, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    axis = node.axis(-1)
    x = _standardized(builder, x, [axis], node.option("eps", 1e-5))
    return _scaled_and_shifted(builder, x, gamma, beta, axis, node.inputs[0].rank)


@converts("InstanceNorm")
def _instance_norm(builder: Builder, node: Node, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    rank = node.inputs[0].rank
    x = _standardized(builder, x, range(2, rank), node.option("eps", 1e-3))
    return _scaled_and_shifted(builder, x, gamma, beta, 1, rank)


@converts("GroupNorm")
def _group_norm(builder: Builder, node: Node, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    groups = builder.reshape(x, [0, node.option("num_groups", 1), -1])
    groups = _standardized(builder, groups, [2], node.option("eps", 1e-5))
    # MXNet has one gamma and one beta for each group, and not for each channel.
    groups = _scaled_and_shifted(builder, groups, gamma, beta, 1, 3)
    return builder.add("Reshape", groups, builder.add("Shape", x))


@converts("L2Normalization")
def _l2_normalization(builder: Builder, node: Node, x: Tensor) -> Tensor:
    rank = node.inputs[0].rank
    axes = {"instance": range(1, rank), "channel": range(1, 2), "spatial": range(2, rank)}
    squares = builder.reduce("Sum", x * x, axes[node.option("mode", "instance")])
    return x / builder.add("Sqrt", squares + node.option("eps", 1e-10))


@converts("LRN")
def _local_response_norm(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return builder.add(
        "LRN",
        x,
        size=node.option("nsize"),
        alpha=float(node.option("alpha", 1e-4)),
        beta=float(node.option("beta", 0.75)),
        bias=float(node.option("knorm", 2)),
    )
