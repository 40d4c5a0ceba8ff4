"""The Lipschitz bound of each known class of layer.

A rule takes a layer and the shapes of its input and output, and returns `LayerFacts` or raises `NoBound`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType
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
from ._weights import NoBound, values_of, values_on_each_context
from .centering import SCALE, BatchCentering
from .conv import OrthogonalConv, OrthogonalConv1D, OrthogonalConv2D
from .sorting import GroupSort

# The bound of a layer with weights is raised by this factor, since its forward pass may round the
# effective weight differently from the way that it is read here.
WEIGHT_MARGIN = 1 + 1e-5
# The steepest slope of each activation, rounded up.
SLOPES = {"relu": 1, "tanh": 1, "softrelu": 1, "softsign": 1, "sigmoid": 0.25}
SELU_SLOPE = 1.7581
GELU_SLOPE = 1.129
SWISH_SLOPE = 1.0999  # For every beta.


class LayerFacts(NamedTuple):
    """One layer's bound, and what a certificate needs to know besides.

    Attributes
    ----------
    bound : float
        The layer's Lipschitz bound.
    roundings : float
        How many rounding errors add up in one output. In a sum of `n` products the errors differ in sign,
        and count as ``sqrt(n)`` (Higham and Mary, 2019). In an average all `n` count, since its pixels may
        be equal.
    hidden_value : float
        The largest number that the layer computes with and that need not show in its input or output,
        such as a mean that is subtracted and added again.
    dense_weight : array or None
        The weight, if the layer is only that matrix and a bias.
    """

    bound: float
    roundings: float = 0
    hidden_value: float = 0
    dense_weight: np.ndarray | None = None


Rule = Callable[[Any, Shape, Shape], LayerFacts]


def _require_finite_bias(layer: Any) -> None:
    """A bias has no effect on the bound, but a later maximum or ReLU would hide its NaN."""
    if layer.bias is not None:
        values_of(layer.bias)


def _dense(layer: Any, *_: Shape) -> LayerFacts:
    _require_finite_bias(layer)
    weight = values_of(layer.weight)
    return LayerFacts(spectral_norm(weight) * WEIGHT_MARGIN, math.sqrt(weight.shape[1]), dense_weight=weight)


def _my_dense(layer: Any, *_: Shape) -> LayerFacts:
    """Its weight has the inputs first, and it ends in a ReLU."""
    _require_finite_bias(layer)
    weight = values_of(layer.weight)
    return LayerFacts(spectral_norm(weight) * WEIGHT_MARGIN, math.sqrt(weight.shape[0]))


def _convolution(layer: Any, input_shape: Shape, output_shape: Shape) -> LayerFacts:
    _require_finite_bias(layer)
    options = blocks.operator_options(layer)
    if options["layout"][1] != "C":
        raise NoBound(f"its layout {options['layout']} does not have the channels first")

    if isinstance(layer, OrthogonalConv):
        # Not layer.operator_norm, which a subclass may have replaced.
        norm = OrthogonalConv.operator_norm(layer, input_shape)
    elif isinstance(layer, deconvolution.TRANSPOSED_CONVOLUTIONS):
        _require_right_deconvolution(layer, options)
        # It is the adjoint of the convolution from its output to its input, and has the same norm.
        norm = _kernel_norm(layer, options, output_shape, input_shape)
    else:
        norm = _kernel_norm(layer, options, input_shape, output_shape)
    products_per_output = input_shape[1] // options["num_group"] * math.prod(options["kernel"])
    return LayerFacts(norm * WEIGHT_MARGIN, math.sqrt(products_per_output))


def _require_right_deconvolution(layer: Any, options: dict[str, Any]) -> None:
    if np.dtype(layer.weight.dtype) == np.float32 or deconvolution.is_protected(layer):
        return
    if deconvolution.has_stride_with_dilation(options):
        raise NoBound("outside float32, MXNet gets a stride with a dilation wrong. Use its Manifold twin")


def _kernel_norm(layer: Any, options: dict[str, Any], input_shape: Shape, output_shape: Shape) -> float:
    windows = [options[key] for key in ("kernel", "stride", "pad", "dilate")]
    axes = [Axis(*sizes) for sizes in zip(input_shape[2:], output_shape[2:], *windows)]
    return convolution_norm(values_of(layer.weight), options["num_group"], axes)


def _pooling(layer: Any, input_shape: Shape, output_shape: Shape) -> LayerFacts:
    options = blocks.operator_options(layer)
    spatial = [index for index, letter in enumerate(options["layout"]) if letter not in "NC"]
    lengths = [input_shape[index] for index in spatial]
    if options["global_pool"]:
        axes = [Axis(length, outputs=1, size=length, stride=1, padding=0) for length in lengths]
    else:
        outputs = [output_shape[index] for index in spatial]
        windows = [options[key] for key in ("kernel", "stride", "pad")]
        axes = [Axis(*sizes) for sizes in zip(lengths, outputs, *windows)]

    is_average = options["pool_type"] == "avg"
    norm = pooling_norm(axes, is_average, counts_padding=options.get("count_include_pad", True))
    if is_average:
        return LayerFacts(norm, roundings=math.prod(axis.size for axis in axes))
    return LayerFacts(norm)


def _batch_norm(layer: Any, *_: Shape) -> LayerFacts:
    options = blocks.operator_options(layer)
    # Each context keeps its own running statistics.
    variances = values_on_each_context(layer.running_var) + options["eps"]
    if variances.min() <= 0:
        raise NoBound("a running variance plus epsilon is not positive")
    gains = 1 / np.sqrt(variances)
    if not options["fix_gamma"]:
        gains *= np.abs(values_of(layer.gamma))
    if isinstance(layer, BatchCentering):
        gains *= SCALE
    shifts = gains * np.abs(values_on_each_context(layer.running_mean)) + np.abs(values_of(layer.beta))
    return LayerFacts(gains.max() * WEIGHT_MARGIN, hidden_value=shifts.max())


def _activation(layer: Any, *_: Shape) -> LayerFacts:
    name = setting(layer, "act_type")
    if name not in SLOPES:
        raise NoBound(f"the slope of {name!r} is not known")
    return LayerFacts(SLOPES[name])


def _leaky_relu(layer: Any, *_: Shape) -> LayerFacts:
    return LayerFacts(max(1, abs(setting(layer, "alpha"))))


def _prelu(layer: Any, *_: Shape) -> LayerFacts:
    return LayerFacts(max(1, np.abs(values_of(layer.alpha)).max()))


def _elu(layer: Any, *_: Shape) -> LayerFacts:
    alpha = abs(setting(layer, "alpha"))
    return LayerFacts(max(1, alpha), hidden_value=alpha)


def _modrelu(layer: Any, *_: Shape) -> LayerFacts:
    if values_of(layer.bias).max() > 0:
        raise NoBound("it jumps at zero wherever its bias is positive")
    return LayerFacts(1)


def _half_fourier(layer: Any, *_: Shape) -> LayerFacts:
    root = math.sqrt(layer.in_units)
    return LayerFacts(root * WEIGHT_MARGIN, roundings=root)


def _always(facts: LayerFacts) -> Rule:
    return lambda *_: facts


def _in_1d_2d_3d(module: ModuleType, *patterns: str) -> list[type]:
    return [getattr(module, pattern.format(axes)) for pattern in patterns for axes in (1, 2, 3)]


CONVOLUTIONS = [
    *_in_1d_2d_3d(nn, "Conv{}D", "Conv{}DTranspose"),
    *_in_1d_2d_3d(conv, "ManifoldConv{}D", "ManifoldConv{}DTranspose"),
    OrthogonalConv1D,
    OrthogonalConv2D,
]
POOLINGS = _in_1d_2d_3d(nn, "MaxPool{}D", "AvgPool{}D", "GlobalMaxPool{}D", "GlobalAvgPool{}D")
# In inference, these return the very numbers that they get, so they add no rounding.
PASS_THROUGH = (nn.Flatten, nn.Dropout, Identity)
# These keep the shape, so they may also be the `act` of another layer.
ACTIVATIONS: dict[type, Rule] = {
    nn.Activation: _activation,
    nn.LeakyReLU: _leaky_relu,
    nn.ELU: _elu,
    nn.PReLU: _prelu,
    nn.SELU: _always(LayerFacts(SELU_SLOPE, hidden_value=SELU_SLOPE)),
    nn.GELU: _always(LayerFacts(GELU_SLOPE)),
    nn.Swish: _always(LayerFacts(SWISH_SLOPE)),
    ModReLU: _modrelu,
    GroupSort: _always(LayerFacts(1)),
}
RULES: dict[type, Rule] = {
    **ACTIVATIONS,
    **dict.fromkeys(PASS_THROUGH, _always(LayerFacts(1))),
    **dict.fromkeys([nn.Dense, ManifoldDense], _dense),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(POOLINGS, _pooling),
    **dict.fromkeys([nn.BatchNorm, nn.BatchNormReLU, BatchCentering], _batch_norm),
    MyDense: _my_dense,
    CenteredLayer: _always(LayerFacts(1)),  # MXNet's mean is a compensated sum, whose errors do not add up.
    HalfFourier: _half_fourier,
}


def own_activation(layer: Block) -> Block | None:
    """The activation that a dense or convolutional layer applies to its own output, if it has one."""
    if isinstance(layer, (nn.Dense, blocks.Convolution, OrthogonalConv)):
        return layer.act
    return None


def works_along_batch(layer: Block, ndim: int) -> bool:
    """Whether a known layer centres, sorts or keeps its channels along the first of `ndim` axes."""
    if isinstance(layer, CenteredLayer):
        axes = layer.axis or (0,)  # By default it averages over all the axes.
    elif isinstance(layer, GroupSort):
        axes = (setting(layer, "axis"),)
    elif isinstance(layer, (nn.BatchNorm, nn.BatchNormReLU)):
        axes = (blocks.operator_options(layer)["axis"],)
    else:
        return False
    return 0 in axes or -ndim in axes
