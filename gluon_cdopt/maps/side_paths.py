"""Applying `LowRank` and `Rotation` to a layer's activations, where that is cheaper than mapping its weight.

``x (W + U V')'`` needs the gradient of the whole sum, which costs as much as training `W`. In
``x W' + (x V) U'`` a frozen `W` takes no gradient, and neither does it in ``(x R') W'``.

Each layer's function returns its product, or None to have the layer use the effective weight.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from mxnet.symbol import Symbol

from .. import _kernels
from .._arrays import Tensor, legacy, needs_gradient, operators, stop_gradient
from .._checks import Shape
from .._gluon.folding import LazyWeight
from .._kernels import ELEMENTWISE_COST, OPERATOR_COST
from .applying import WeightMap
from .blocks import LowRank, Rotation

# In multiply-adds, as measured: a map's passes over one entry, forward and backward, beside its products.
LOW_RANK_COST = 4 * ELEMENTWISE_COST
ROTATION_COST = 10 * ELEMENTWISE_COST
# Starting the operators that a map has on the activations, and not on the weight.
SIDE_PATH_COST = 6 * OPERATOR_COST


def dense(x: Tensor, weight: LazyWeight, bias: Tensor | None, rows: int, flatten: bool) -> Tensor | None:
    """``x @ W.T + bias`` through the maps, for an `x` with about `rows` rows."""
    units, width = weight.param.shape
    entries = {LowRank: rows * (units + width), Rotation: rows * width}
    maps = maps_on_activations(weight, entries, gradient_cost=rows * units * width, like=x)
    if not maps:
        return None
    F = operators(x)

    def product(x: Tensor, base: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None and not _kernels.trains_slowly_in_mkldnn(x, (units, width)):
            return F.FullyConnected(x, base, bias, num_hidden=units, flatten=flatten)
        return add_bias(_kernels.trained_linear(x, base, (units, width), flatten), bias)

    def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
        if bias is None:
            return y
        return F.reshape_like(_kernels.add_to_rows(y.reshape((-1, units)), bias, (rows, units)), y)

    def update(x: Tensor, left: Tensor, v: Tensor, rank: int) -> Tensor:
        return _kernels.linear(_kernels.linear(x, v.transpose((1, 0)), rank, flatten), left, units)

    def rotate(x: Tensor, rotation: Rotation, blocks: Tensor) -> Tensor:
        return F.reshape_like(rotation.rotate(x, blocks, inverse=True), x)

    return _through(maps, x, weight, bias, product, add_bias, update, rotate)


def convolution(
    x: Tensor, weight: LazyWeight, bias: Tensor | None, shape: Shape, options: dict[str, Any]
) -> Tensor | None:
    """The convolution through the maps, for an `x` of about `shape`, with channels first and no groups."""
    channels, in_channels, *kernel = weight.param.shape
    pixels = max(1, shape[0] * math.prod(shape[2:]) // math.prod(options["stride"]))
    filter_size = in_channels * math.prod(kernel)
    # MKLDNN pads the side path's few channels to a whole block, in each of three products.
    padding_cost = 3 * _kernels.CHANNELS_PER_BLOCK * pixels * (filter_size + channels)
    entries: dict[Any, int] = {LowRank: math.prod(shape) + pixels * channels + padding_cost // LOW_RANK_COST}
    if math.prod(kernel) == 1:  # The blocks of a larger kernel mix pixels, differently for each output.
        entries[Rotation] = math.prod(shape)
    maps = maps_on_activations(weight, entries, gradient_cost=pixels * channels * filter_size, like=x)
    if not maps:
        return None
    F = operators(x)
    ones = (1,) * len(kernel)

    def product(x: Tensor, base: Tensor, bias: Tensor | None) -> Tensor:
        return F.Convolution(x, base, bias, **{**options, "no_bias": bias is None})

    def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
        return y if bias is None else F.broadcast_add(y, bias.reshape((1, -1, *ones)))

    def update(x: Tensor, left: Tensor, v: Tensor, rank: int) -> Tensor:
        filters = v.transpose((1, 0)).reshape((rank, in_channels, *kernel))
        narrow = F.Convolution(x, filters, **{**options, "num_filter": rank, "no_bias": True})
        mixer = left.reshape((channels, rank, *ones))
        return F.Convolution(narrow, mixer, kernel=ones, num_filter=channels, no_bias=True)

    def rotate(x: Tensor, rotation: Rotation, blocks: Tensor) -> Tensor:
        by_channel = x.swapaxes(0, 1)
        slabs = by_channel.reshape((in_channels // rotation.block_size, rotation.block_size, -1))
        return F.reshape_like(F.batch_dot(blocks, slabs), by_channel).swapaxes(0, 1)

    return _through(maps, x, weight, bias, product, add_bias, update, rotate)


def embedding(indices: Tensor, weight: LazyWeight, count: int, options: dict[str, Any]) -> Tensor | None:
    """The rows at about `count` indices. Both maps act on each row by itself, so no other row needs them."""
    length, width = weight.param.shape
    entries = dict.fromkeys([LowRank, Rotation], count * width)
    maps = maps_on_activations(weight, entries, gradient_cost=0, like=indices)
    if not maps:
        return None
    F = operators(indices)
    vectors = F.Embedding(indices, _before_maps(weight), **{**options, "sparse_grad": False})
    for weight_map in maps:
        block, own = weight_map.block, _parameters(weight_map, weight)
        if isinstance(block, Rotation):
            vectors = F.reshape_like(block.rotate(vectors, own["blocks"]), vectors)
            continue
        left = block.left_factor(own["u"], own.get("s"))
        narrow = F.Embedding(indices, left, input_dim=length, output_dim=block.rank, dtype=weight.param.dtype)
        vectors = F.elemwise_add(vectors, _kernels.linear(narrow, own["v"], width))
    return vectors


def maps_on_activations(
    weight: LazyWeight, entries: dict[Any, int], gradient_cost: int, like: Tensor
) -> list[WeightMap]:
    """The weight's maps if they are cheaper on the activations, and otherwise none.

    `entries` has, for each class of map that the layer can apply, how many activations it would go over.
    `gradient_cost` counts the multiply-adds of the weight's gradient.
    """
    maps = [weight_map for weight_map in weight.param.maps if not weight_map.is_disabled]
    if not maps or any(type(weight_map.block) not in entries for weight_map in maps):
        return []
    costs = {"weight": 0, "activations": 0}
    for weight_map in maps:
        per_entry = _cost_per_entry(weight_map.block)
        costs["weight"] += per_entry * math.prod(weight.param.shape)
        costs["activations"] += per_entry * entries[type(weight_map.block)] + SIDE_PATH_COST
    if needs_gradient(like) and weight.param.is_frozen():
        costs["weight"] += gradient_cost
    return maps if _kernels.cheapest(costs) == "activations" else []


def _cost_per_entry(block: LowRank | Rotation) -> int:
    """The multiply-adds that a map's forward and backward pass spend on each entry that it goes over."""
    if isinstance(block, LowRank):
        return 3 * block.rank + LOW_RANK_COST
    return 3 * block.block_size + ROTATION_COST


def _through(
    maps: list[WeightMap],
    x: Tensor,
    weight: LazyWeight,
    bias: Tensor | None,
    product: Callable[..., Tensor],
    add_bias: Callable[..., Tensor],
    update: Callable[..., Tensor],
    rotate: Callable[..., Tensor],
) -> Tensor:
    """The product of `x` with the mapped weight. The map that the weight meets last meets `x` first."""
    updates = []
    for weight_map in reversed(maps):
        block, own = weight_map.block, _parameters(weight_map, weight)
        if isinstance(block, Rotation):
            x = rotate(x, block, own["blocks"])
        else:
            updates.append(update(x, block.left_factor(own["u"], own.get("s")), own["v"], block.rank))
    base = _before_maps(weight)
    if bias is not None and _bias_trains_alone(weight):
        # MKLDNN would give the bias a gradient only together with the weight's.
        y = add_bias(product(x, stop_gradient(base), None), bias)
    else:
        y = product(x, base, bias)
    for term in updates:
        y = operators(y).elemwise_add(y, term)
    return y


def _bias_trains_alone(weight: LazyWeight) -> bool:
    return weight.param.is_frozen() and not all(bias.is_frozen() for bias in weight.param.biases)


def _before_maps(weight: LazyWeight) -> Tensor:
    return weight.param.constraint.A(weight.raw) if weight.param.is_constrained else weight.raw


def _parameters(weight_map: WeightMap, weight: LazyWeight) -> dict[str, Tensor]:
    """The map's effective parameters, as legacy tensors of the same kind as the weight."""
    weight_map.prepare(weight.param)
    own = weight_map.block._reg_params
    if isinstance(weight.raw, Symbol):
        return {name: legacy(param.var()) for name, param in own.items()}
    return {name: legacy(param.data(weight.raw.context)) for name, param in own.items()}
