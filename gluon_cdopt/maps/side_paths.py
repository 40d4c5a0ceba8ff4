"""Applying `LowRank` and `Rotation` to a layer's activations, where that is cheaper than mapping its weight.

``x (W + U V')'`` needs the gradient of the whole sum, which costs as much as training `W`. In
``x W' + (x V) U'`` a frozen `W` takes no gradient, and neither does it in ``(x R') W'``.

Each layer's function returns its product, or None to have the layer use the effective weight.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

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
    return _product_through(maps, _Dense(units, width, rows, flatten), x, weight, bias)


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
    return _product_through(maps, _Convolution(in_channels, options), x, weight, bias)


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


class _Dense(NamedTuple):
    """The operators of a dense layer's side path."""

    units: int
    width: int
    rows: int
    flatten: bool

    def product(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        shape = self.units, self.width
        if bias is None:
            return _kernels.trained_linear(x, matrix, shape, self.flatten)
        if _kernels.trains_slowly_in_mkldnn(x, shape):
            return self.add_bias(_kernels.trained_linear(x, matrix, shape, self.flatten), bias)
        return operators(x).FullyConnected(x, matrix, bias, num_hidden=self.units, flatten=self.flatten)

    def add_bias(self, y: Tensor, bias: Tensor) -> Tensor:
        total = _kernels.add_to_rows(y.reshape((-1, self.units)), bias, (self.rows, self.units))
        return operators(y).reshape_like(total, y)

    def low_rank_product(self, x: Tensor, left: Tensor, v: Tensor, rank: int) -> Tensor:
        narrow = _kernels.linear(x, v.transpose((1, 0)), rank, self.flatten)
        return _kernels.linear(narrow, left, self.units)

    def rotate(self, x: Tensor, rotation: Rotation, blocks: Tensor) -> Tensor:
        return operators(x).reshape_like(rotation.rotate(x, blocks, inverse=True), x)


class _Convolution(NamedTuple):
    """The operators of a convolution's side path. `options` are those of the layer's own operator."""

    in_channels: int
    options: dict[str, Any]

    @property
    def one_pixel(self) -> Shape:
        return (1,) * len(self.options["kernel"])

    def product(self, x: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
        return operators(x).Convolution(x, filters, bias, **{**self.options, "no_bias": bias is None})

    def add_bias(self, y: Tensor, bias: Tensor) -> Tensor:
        return operators(y).broadcast_add(y, bias.reshape((1, -1, *self.one_pixel)))

    def low_rank_product(self, x: Tensor, left: Tensor, v: Tensor, rank: int) -> Tensor:
        F, channels = operators(x), self.options["num_filter"]
        filters = v.transpose((1, 0)).reshape((rank, self.in_channels, *self.options["kernel"]))
        narrow = F.Convolution(x, filters, **{**self.options, "num_filter": rank, "no_bias": True})
        mixer = left.reshape((channels, rank, *self.one_pixel))
        return F.Convolution(narrow, mixer, kernel=self.one_pixel, num_filter=channels, no_bias=True)

    def rotate(self, x: Tensor, rotation: Rotation, blocks: Tensor) -> Tensor:
        F, size = operators(x), rotation.block_size
        by_channel = x.swapaxes(0, 1)
        slabs = by_channel.reshape((self.in_channels // size, size, -1))
        return F.reshape_like(F.batch_dot(blocks, slabs), by_channel).swapaxes(0, 1)


def _product_through(
    maps: list[WeightMap], layer: _Dense | _Convolution, x: Tensor, weight: LazyWeight, bias: Tensor | None
) -> Tensor:
    """The product of `x` with the mapped weight. The map that the weight meets last meets `x` first."""
    updates = []
    for weight_map in reversed(maps):
        block, own = weight_map.block, _parameters(weight_map, weight)
        if isinstance(block, Rotation):
            x = layer.rotate(x, block, own["blocks"])
        else:
            left = block.left_factor(own["u"], own.get("s"))
            updates.append(layer.low_rank_product(x, left, own["v"], block.rank))
    base = _before_maps(weight)
    if bias is not None and _bias_trains_alone(weight):
        # MKLDNN would give the bias a gradient only together with the weight's.
        y = layer.add_bias(layer.product(x, stop_gradient(base), None), bias)
    else:
        y = layer.product(x, base, bias)
    for update in updates:
        y = operators(y).elemwise_add(y, update)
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
