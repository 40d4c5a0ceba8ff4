"""What is known of each kind of layer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mxnet.gluon import Block, nn
from mxnet.gluon.contrib.nn import Identity

from .._checks import Shape
from .._gluon import blocks, deconvolution
from ..nn import conv
from ..nn.basic import CenteredLayer, MyDense
from ..nn.dense import ManifoldDense
from ..nn.fourier import HalfFourier
from ..nn.modrelu import ModReLU
from ._layers import setting
from ._norms import Axis, convolution_norm, pooling_norm, spectral_norm
from ._weights import NoBound, on_each_context, served
from .centering import SCALE, BatchCentering
from .conv import OrthogonalConv, OrthogonalConv1D, OrthogonalConv2D
from .sorting import GroupSort

# For each layer with weights: a forward pass may round A(W) otherwise than it is rounded here.
WEIGHT_MARGIN = 1 + 1e-5
# The steepest slope of each function, rounded up. Swish's is the same for every beta.
SLOPES = {"relu": 1, "tanh": 1, "softrelu": 1, "softsign": 1, "sigmoid": 0.25}
SELU_SLOPE, GELU_SLOPE, SWISH_SLOPE = 1.7581, 1.129, 1.0999


class Facts(NamedTuple):
    """One layer's Lipschitz bound, and what a certificate needs besides."""

    stretch: float
    # How many rounding errors add up in one output: the root of the length of a sum of products, whose
    # errors differ in sign (Higham and Mary, 2019), but all of a window, whose pixels may be equal.
    roundings: float = 0
    # The largest number that it computes with and that neither its input nor its output shows.
    offset: float = 0
    # Its weight, if the layer is that matrix and a bias.
    matrix: np.ndarray | None = None


# From a layer, and the shapes of its input and its output.
Rule = Callable[[Any, Shape, Shape], Facts]


def _require_bias(layer: Any) -> None:
    if layer.bias is not None:
        served(layer.bias)  # A maximum or a ReLU further on would hide its NaN.


def _dense(layer: Any, *_: Shape) -> Facts:
    _require_bias(layer)
    weight, is_affine = served(layer.weight), not isinstance(layer, MyDense)
    roundings = math.sqrt(weight.shape[1 if is_affine else 0])
    return Facts(spectral_norm(weight) * WEIGHT_MARGIN, roundings, matrix=weight if is_affine else None)


def _convolution(layer: Any, inputs: Shape, outputs: Shape) -> Facts:
    _require_bias(layer)
    options = blocks.operator_options(layer)
    if options["layout"][1] != "C":
        raise NoBound(f"its layout {options['layout']} does not have the channels first")
    roundings = math.sqrt(inputs[1] // options["num_group"] * math.prod(options["kernel"]))
    if isinstance(layer, OrthogonalConv):
        return Facts(OrthogonalConv.operator_norm(layer, inputs) * WEIGHT_MARGIN, roundings)
    if isinstance(layer, deconvolution.TRANSPOSED_CONVOLUTIONS):
        inputs, outputs = outputs, inputs  # It is the adjoint of that convolution.
        is_spread = any(min(steps) > 1 for steps in zip(options["stride"], options["dilate"]))
        if is_spread and np.dtype(layer.weight.dtype) != np.float32 and "hybrid_forward" not in vars(layer):
            raise NoBound("outside float32, MXNet gets a stride with a dilation wrong. Use its Manifold twin")
    settings = (options[key] for key in ("kernel", "stride", "pad", "dilate"))
    axes = list(map(Axis, inputs[2:], outputs[2:], *settings))
    return Facts(
        convolution_norm(served(layer.weight), options["num_group"], axes) * WEIGHT_MARGIN, roundings
    )


def _pooling(layer: Any, inputs: Shape, outputs: Shape) -> Facts:
    options = blocks.operator_options(layer)
    places = [index for index, letter in enumerate(options["layout"]) if letter not in "NC"]
    if options["global_pool"]:
        axes = [Axis(inputs[i], 1, inputs[i], 1, 0) for i in places]
    else:
        windows = zip(places, options["kernel"], options["stride"], options["pad"])
        axes = [Axis(inputs[i], outputs[i], *window) for i, *window in windows]
    averages = options["pool_type"] == "avg"
    norm = pooling_norm(axes, averages, options.get("count_include_pad", True))
    return Facts(norm, math.prod(axis.size for axis in axes) if averages else 0)


def _batch_norm(layer: Any, *_: Shape) -> Facts:
    options = blocks.operator_options(layer)
    variances = on_each_context(layer.running_var) + options["eps"]  # Each context keeps its own.
    if variances.min() <= 0:
        raise NoBound("a running variance plus epsilon is not positive")
    scales = 1 if options["fix_gamma"] else np.abs(served(layer.gamma))
    gains = scales * (SCALE if isinstance(layer, BatchCentering) else 1) / np.sqrt(variances)
    shifts = gains * np.abs(on_each_context(layer.running_mean)) + np.abs(served(layer.beta))
    return Facts(gains.max() * WEIGHT_MARGIN, offset=shifts.max())


def _activation(layer: Any, *_: Shape) -> Facts:
    if (name := setting(layer, "act_type")) not in SLOPES:
        raise NoBound(f"the slope of {name!r} is not known")
    return Facts(SLOPES[name])


def _elu(layer: Any, *_: Shape) -> Facts:
    alpha = abs(setting(layer, "alpha"))
    return Facts(max(1, alpha), offset=alpha)


def _modrelu(layer: Any, *_: Shape) -> Facts:
    if served(layer.bias).max() > 0:
        raise NoBound("it jumps at zero wherever its bias is positive")
    return Facts(1)


def _always(facts: Facts) -> Rule:
    return lambda *_: facts


def _named(module: Any, *patterns: str) -> list[type]:
    return [getattr(module, pattern.format(axes)) for pattern in patterns for axes in (1, 2, 3)]


# In inference, these hand on the very numbers that they get.
PASS_THROUGH = (nn.Flatten, nn.Dropout, Identity)
# These keep the shape, so they may also be the `act` of another layer.
ACTIVATIONS: dict[type, Rule] = {
    nn.Activation: _activation,
    nn.LeakyReLU: lambda layer, *_: Facts(max(1, abs(setting(layer, "alpha")))),
    nn.ELU: _elu,
    nn.PReLU: lambda layer, *_: Facts(max(1, np.abs(served(layer.alpha)).max())),
    nn.SELU: _always(Facts(SELU_SLOPE, offset=SELU_SLOPE)),
    nn.GELU: _always(Facts(GELU_SLOPE)),
    nn.Swish: _always(Facts(SWISH_SLOPE)),
    ModReLU: _modrelu,
    GroupSort: _always(Facts(1)),
}
RULES: dict[type, Rule] = {
    **ACTIVATIONS,
    **dict.fromkeys(PASS_THROUGH, _always(Facts(1))),
    **dict.fromkeys([nn.Dense, ManifoldDense, MyDense], _dense),
    **dict.fromkeys(_named(nn, "Conv{}D", "Conv{}DTranspose"), _convolution),
    **dict.fromkeys(_named(conv, "ManifoldConv{}D", "ManifoldConv{}DTranspose"), _convolution),
    **dict.fromkeys([OrthogonalConv1D, OrthogonalConv2D], _convolution),
    **dict.fromkeys(_named(nn, "MaxPool{}D", "AvgPool{}D", "GlobalMaxPool{}D", "GlobalAvgPool{}D"), _pooling),
    **dict.fromkeys([nn.BatchNorm, nn.BatchNormReLU, BatchCentering], _batch_norm),
    CenteredLayer: _always(Facts(1)),  # MXNet's sums are compensated.
    HalfFourier: lambda layer, *_: Facts(
        math.sqrt(layer.in_units) * WEIGHT_MARGIN, math.sqrt(layer.in_units)
    ),
}


def act(layer: Block) -> Any:
    """The activation that a dense or convolutional layer applies to its own output, or None."""
    return layer.act if isinstance(layer, (nn.Dense, blocks.Convolution, OrthogonalConv)) else None


def works_along_batch(layer: Block, ndim: int) -> bool:
    """Whether a layer of a known kind treats the first of several axes as more than a list of samples."""
    if isinstance(layer, CenteredLayer):
        axes = layer.axis or (0,)
    elif isinstance(layer, GroupSort):
        axes = (setting(layer, "axis"),)
    elif isinstance(layer, (nn.BatchNorm, nn.BatchNormReLU)):
        axes = (blocks.operator_options(layer)["axis"],)
    else:
        return False
    return 0 in axes or -ndim in axes
