"""A proof of how much a network can stretch distances: the product of a bound for each of its layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock, nn
from mxnet.gluon.contrib.nn import Identity
from mxnet.ndarray import NDArray

from .. import _checks
from .._arrays import from_numpy, in_current_mode
from .._checks import Shape
from .._gluon import blocks, deconvolution, layers
from .._gluon.layers import setting
from ..nn import conv
from ..nn.basic import CenteredLayer, MyDense
from ..nn.dense import ManifoldDense
from ..nn.fourier import HalfFourier
from ..nn.modrelu import ModReLU
from ._norms import Axis, convolution_norm, pooling_norm, spectral_norm
from ._weights import NoBound, on_each_context, served
from .conv import OrthogonalConv, OrthogonalConv1D, OrthogonalConv2D
from .sorting import GroupSort

# For each layer with weights: a forward pass may round A(W) otherwise than it is rounded here.
ROUNDING_MARGIN = 1 + 1e-5
# The steepest slope of each function, rounded up. Swish's is the same for every beta.
SLOPES = {"relu": 1, "tanh": 1, "softrelu": 1, "softsign": 1, "sigmoid": 0.25}
SELU_SLOPE, GELU_SLOPE, SWISH_SLOPE = 1.7581, 1.129, 1.0999
STATED = "lipschitz_constant"

# From a layer, and the shapes of its input and its output, to its bound.
Rule = Callable[[Any, Shape, Shape], float]


def _dense(layer: Any, *_: Shape) -> float:
    return spectral_norm(served(layer.weight)) * ROUNDING_MARGIN


def _convolution(layer: Any, inputs: Shape, outputs: Shape) -> float:
    options = blocks.operator_options(layer)
    if options["layout"][1] != "C":
        raise NoBound(f"its layout {options['layout']} does not have the channels first")
    if isinstance(layer, deconvolution.TRANSPOSED_CONVOLUTIONS):
        inputs, outputs = outputs, inputs  # It is the adjoint of that convolution.
    settings = (options[key] for key in ("kernel", "stride", "pad", "dilate"))
    axes = list(map(Axis, inputs[2:], outputs[2:], *settings))
    return convolution_norm(served(layer.weight), options["num_group"], axes) * ROUNDING_MARGIN


def _pooling(layer: Any, inputs: Shape, outputs: Shape) -> float:
    options = blocks.operator_options(layer)
    places = [index for index, letter in enumerate(options["layout"]) if letter not in "NC"]
    if options["global_pool"]:
        axes = [Axis(inputs[i], 1, inputs[i], 1, 0) for i in places]
    else:
        windows = zip(places, options["kernel"], options["stride"], options["pad"])
        axes = [Axis(inputs[i], outputs[i], *window) for i, *window in windows]
    return pooling_norm(axes, options["pool_type"] == "avg", options.get("count_include_pad", True))


def _batch_norm(layer: Any, *_: Shape) -> float:
    options = blocks.operator_options(layer)
    variances = on_each_context(layer.running_var) + options["eps"]  # Each context keeps its own.
    if variances.min() <= 0:
        raise NoBound("a running variance plus epsilon is not positive")
    gains = 1 if options["fix_gamma"] else np.abs(served(layer.gamma))
    return (gains / np.sqrt(variances)).max() * ROUNDING_MARGIN


def _activation(layer: Any, *_: Shape) -> float:
    if (name := setting(layer, "act_type")) not in SLOPES:
        raise NoBound(f"the slope of {name!r} is not known")
    return SLOPES[name]


def _modrelu(layer: Any, *_: Shape) -> float:
    if served(layer.bias).max() > 0:
        raise NoBound("it jumps at zero wherever its bias is positive")
    return 1


def _always(bound: float) -> Rule:
    return lambda *_: bound


def _named(module: Any, *patterns: str) -> list[type]:
    return [getattr(module, pattern.format(axes)) for pattern in patterns for axes in (1, 2, 3)]


# These keep the shape, so they may also be the `act` of another layer.
_ACTIVATIONS: dict[type, Rule] = {
    nn.Activation: _activation,
    nn.LeakyReLU: lambda layer, *_: max(1, abs(setting(layer, "alpha"))),
    nn.ELU: lambda layer, *_: max(1, abs(setting(layer, "alpha"))),
    nn.PReLU: lambda layer, *_: max(1, np.abs(served(layer.alpha)).max()),
    nn.SELU: _always(SELU_SLOPE),
    nn.GELU: _always(GELU_SLOPE),
    nn.Swish: _always(SWISH_SLOPE),
    ModReLU: _modrelu,
    GroupSort: _always(1),
}
_RULES: dict[type, Rule] = {
    **_ACTIVATIONS,
    **dict.fromkeys([nn.Dense, ManifoldDense, MyDense], _dense),
    **dict.fromkeys(_named(nn, "Conv{}D", "Conv{}DTranspose"), _convolution),
    **dict.fromkeys(_named(conv, "ManifoldConv{}D", "ManifoldConv{}DTranspose"), _convolution),
    **dict.fromkeys(
        [OrthogonalConv1D, OrthogonalConv2D],
        lambda conv, inputs, _: OrthogonalConv.operator_norm(conv, inputs) * ROUNDING_MARGIN,
    ),
    **dict.fromkeys(_named(nn, "MaxPool{}D", "AvgPool{}D", "GlobalMaxPool{}D", "GlobalAvgPool{}D"), _pooling),
    **dict.fromkeys([nn.BatchNorm, nn.BatchNormReLU], _batch_norm),
    **dict.fromkeys([nn.Flatten, nn.Dropout, Identity, CenteredLayer], _always(1)),
    HalfFourier: lambda layer, *_: math.sqrt(layer.in_units) * ROUNDING_MARGIN,
}
_CHAINS = (nn.Sequential, nn.HybridSequential)


def _naming(block: Any, path: str) -> str:
    return f"{path} ({type(block).__name__} {getattr(block, 'name', '')})"


def _states_constant(block: Block) -> bool:
    """Whether `block` has a constant, other than one inherited from a class with another forward pass."""
    stater = next((cls for cls in type(block).__mro__ if STATED in vars(cls)), None)
    return STATED in vars(block) or (stater is not None and not layers.overrides(block, stater))


def _act(block: Block) -> Any:
    """The activation that a dense or convolutional layer applies to its own output, or None."""
    return block.act if isinstance(block, (nn.Dense, blocks.Convolution, OrthogonalConv)) else None


def _known_class(block: Block, path: str) -> type:
    """The class whose rule holds for `block`."""
    known = next((cls for cls in type(block).__mro__ if cls in _RULES or cls in _CHAINS), None)
    if known is None:
        cause = "no bound is known for this kind of block"
    elif replaced := layers.overrides(block, known):
        cause = f"it replaces {' and '.join(replaced)} of {known.__name__}"
    elif layers.has_hooks(block):
        cause = "it has a forward hook, which may change its arrays"
    elif not isinstance(_act(block), (type(None), *_ACTIVATIONS)):
        cause = "its act is not one of the known activations"
    else:
        return known
    raise TypeError(
        f"cannot vouch for {_naming(block, path)}: {cause}. If you can prove a bound, state it in the "
        f"block's attribute {STATED}, as a number or as a method that takes the input's shape"
    )


def _run(block: Block, path: str, x: NDArray) -> NDArray:
    try:
        if not isinstance(block, HybridBlock):
            return block(x)
        with blocks.running_eagerly(block):
            return block(x)
    except mx.MXNetError as error:
        cause = str(error).strip().splitlines()[-1]
        raise ValueError(
            f"{_naming(block, path)} cannot take an input of shape {x.shape}: {cause}"
        ) from error


def _require_current_graph(block: Block, path: str, x: NDArray, y: NDArray) -> None:
    traced, expected = block(x).asnumpy(), y.asnumpy()
    limit = 1e-3 * np.abs(expected).max()
    if traced.shape != expected.shape or not np.allclose(traced, expected, 0, limit, equal_nan=True):
        raise ValueError(
            f"cannot vouch for {_naming(block, path)}: its graph does not compute what its layers do. "
            "If they were changed after its first call, call hybridize() again"
        )


def _bound(block: Block, path: str, x: NDArray) -> tuple[float, NDArray]:
    """The bound of `block`, and its output for `x`."""
    known = None if _states_constant(block) else _known_class(block, path)
    if known is None:
        y, stated = _run(block, path, x), getattr(block, STATED)
        if not isinstance(y, NDArray):
            raise TypeError(f"{_naming(block, path)} must return one array, got {type(y).__name__}")
        value = stated(x.shape) if callable(stated) else stated
        return _checks.number(f"{STATED} of {_naming(block, path)}", value, allow_zero=True), y
    if known in _CHAINS:
        bound, y = 1.0, x
        for name, child in layers.children(block).items():
            factor, y = _bound(child, f"{path}[{name}]" if name.isdigit() else f"{path}.{name}", y)
            bound *= factor
    else:
        y = _run(block, path, x)
        try:
            bound = float(_RULES[known](block, x.shape, y.shape))
        except NoBound as cause:
            raise ValueError(f"cannot vouch for {_naming(block, path)}: {cause}") from None
        if _act(block) is not None:
            bound *= _bound(block.act, f"{path}.act", y)[0]
    if layers.has_graph(block):
        _require_current_graph(block, path, x, y)
    return bound, y


def lipschitz_bound(net: Block, input_shape: Any) -> float:
    """An upper bound on ``||net(x) - net(y)|| / ||x - y||``, in the 2-norm and in inference mode.

    It is the product of a bound for each layer, from the weights that the forward pass uses now. It holds
    for the function in exact arithmetic: the rounding of a forward pass's outputs is not in it.

    Parameters
    ----------
    net : Block
        A layer, or nested `Sequential`s of layers: dense, convolutional, pooling, activation, flatten,
        dropout and batch-norm ones, stock or from this package. Any other block may state its own bound
        in an attribute ``lipschitz_constant``: a number, or a method that takes the input's shape.
    input_shape : tuple of int
        With the batch axis, for which 1 is enough. The layers run once on an input of this shape.

    Returns
    -------
    float

    Raises
    ------
    TypeError
        Naming a block of an unknown kind, or with a forward pass of its own, or with a forward hook.
    ValueError
        Naming a block whose weights are not finite, that cannot take its input, or whose graph is stale.

    Examples
    --------
    >>> net = mx.gluon.nn.HybridSequential()
    >>> net.add(OrthogonalConv2D(4, 3, padding=1), GroupSort(), mx.gluon.nn.AvgPool2D())
    >>> net.initialize()
    >>> round(lipschitz_bound(net, (1, 3, 8, 8)), 3)
    0.5
    """
    params = [param for _, param in blocks.named_parameters(net).values()]
    probe = np.random.RandomState(0).standard_normal(_checks.shape("input_shape", input_shape))
    dtype, ctx = (params[0].dtype, params[0].list_ctx()[0]) if params else ("float32", None)
    with mx.autograd.pause():
        return _bound(net, "net", in_current_mode(from_numpy(probe, dtype, ctx)))[0]
