"""Putting maps on a network's weights, and taking them off."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from mxnet.gluon import Block, HybridBlock, Parameter

from .._gluon import blocks, deconvolution
from .._gluon.attaching import require_traceable
from .._gluon.lookup import Names, find_parameters
from .._gluon.parameter import ManifoldParameter, require_data, upkeep
from ..network import make_plain
from . import applying, statistics
from .adapter import Adapter
from .applying import WeightMap


def parametrize(block: Block, name: Names, weight_map: HybridBlock) -> Adapter:
    """Make parameters read as ``weight_map(weight)`` in a forward pass, after `A` if they are constrained.

    The new parameters are in ``block.collect_params()`` and in checkpoints, beside the original keys. They
    are initialized at once if the weight has values, and otherwise by the first batch.

    A `BatchNorm` in `block` that is frozen by now keeps its running statistics, and normalizes by them in
    training too, until it is unfrozen or the last map is removed.

    Parameters
    ----------
    block : Block
        The whole network, if the adapter is to be saved.
    name : str or list of str
        As in `constrain`. All the matches are mapped, or none. Patterns skip the maps' own parameters.
    weight_map : HybridBlock
        From `gluon_cdopt.maps`, or any block that keeps the shape of a matrix with one row for each output.
        Each match gets its own copy, after any maps that it has.

    Returns
    -------
    maps.Adapter
        The new parameters, as a `ParameterDict` that can be saved and loaded by itself.

    Examples
    --------
    >>> from gluon_cdopt.maps import LowRank
    >>> net = mx.gluon.nn.HybridSequential()
    >>> net.add(mx.gluon.nn.Dense(6, in_units=8))
    >>> net.initialize()
    >>> trainer = mx.gluon.Trainer(parametrize(net, "0.weight", LowRank(2)), "adam")
    >>> print(net[0])
    Dense(8 -> 6, linear) [weight through LowRank(2)]
    """
    if not isinstance(weight_map, HybridBlock):
        raise TypeError(f"weight_map must be a HybridBlock, such as maps.LowRank(4); got {weight_map!r}")
    deconvolution.wait_until_readable()
    matches = find_parameters(block, name)
    record = statistics.Record(len(matches))
    maps = {}
    for path, (layer, weight) in matches.items():
        place = len(getattr(weight, "maps", ()))
        own_copy = new_map(weight_map, layer, weight, blocks.map_key(path, place), record)
        own_copy.move_to(weight)
        if weight.has_data:
            own_copy.fit(weight)
        maps[own_copy] = weight, place
    adapter = Adapter(block)
    adapter._add(maps, [])

    # Nothing can fail from here on.
    record.start(block)
    attach_all(block, maps)
    return adapter


def new_map(
    template: HybridBlock, layer: Block, weight: Parameter, key: str, record: statistics.Record
) -> WeightMap:
    """A copy of `template` for a weight of `layer`. It is not attached yet."""
    require_traceable(layer, weight)
    dtype = np.dtype(weight.dtype).name
    if dtype not in ("float32", "float64"):
        raise ValueError(
            f"cannot map {weight.name}, which is {dtype}: maps compute in float32 or float64. "
            "Call net.cast('float32') first"
        )
    ManifoldParameter.adopt(weight)
    return WeightMap(template, layer, weight, f"{layer.prefix}{key}.", record)


def attach_all(net: Block, maps: Mapping[WeightMap, tuple[ManifoldParameter, int]]) -> None:
    layers_of: dict[Parameter, list[Block]] = {}
    for layer, param in blocks.named_parameters(net).values():
        layers_of.setdefault(param, []).append(layer)
    for weight_map, (weight, _) in maps.items():
        applying.attach(layers_of[weight], weight, weight_map)


def unparametrize(block: Block, name: Names, merge: bool = True) -> None:
    """Remove the maps of parameters, in place.

    Parameters
    ----------
    block : Block
    name : str or list of str
        As in `constrain`. A pattern passes over the parameters that have no map.
    merge : bool
        Whether the weight becomes what the maps make of it in inference, and is then unconstrained.
        Otherwise it and its constraint stay as they are.

    Examples
    --------
    >>> from gluon_cdopt.maps import Scale
    >>> layer = mx.gluon.nn.Dense(1, in_units=2, weight_initializer="ones")
    >>> layer.initialize()
    >>> _ = parametrize(layer, "weight", Scale(3))
    >>> unparametrize(layer, "weight")
    >>> layer.weight.data().asnumpy()
    array([[3., 3.]], dtype=float32)
    """
    found = find_parameters(block, name)
    matches = {path: param for path, (_, param) in found.items() if getattr(param, "maps", ())}
    if not matches:
        raise ValueError(f"{name} has no map; parametrize adds one")
    statistics.hold_until_last_map(block)
    if merge:
        for param in matches.values():
            require_data(param)
            upkeep.require_accepted(param)
        make_plain(matches, math.inf)
    for param in matches.values():
        param.drop_maps()
