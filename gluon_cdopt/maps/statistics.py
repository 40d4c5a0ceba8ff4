"""Running statistics behind an adapter: which layers hold theirs, and which an adapter's file needs."""

from __future__ import annotations

import hashlib
import weakref
from collections import UserDict
from typing import Any

from mxnet.gluon import Block, Parameter
from mxnet.gluon.nn.basic_layers import _BatchNorm

from .._gluon import blocks, graphs
from .._gluon.parameter import ManifoldParameter, raw_array
from . import paths
from .files import Contents


def is_statistic(location: paths.Location) -> bool:
    """Whether it is a running statistic, as in `BatchNorm` or in a user's layer that follows its naming."""
    return location.attribute.startswith("running_") and location.param.grad_req == "null"


def of_network(net: Block) -> list[Parameter]:
    return [location.param for location in paths.locations(net) if is_statistic(location)]


class Record:
    """What one call of `parametrize` knows of the running statistics. The maps of that call share it.

    It goes into every copy of a mapped layer, so it refers to statistics by name, and to no block.
    """

    def __init__(self, map_count: int) -> None:
        self.map_count = map_count
        # The statistics that could move while the maps were trained, in blocks around the adapted network.
        self.trained_beside: set[str] = set()
        # The base's statistics, as they were when the maps were attached. None stands for unknown values.
        self.digests: dict[str, bytes | None] = {}
        self._held_gammas: list[Parameter] = []
        self._known_networks: weakref.WeakSet[Block] = weakref.WeakSet()

    def start(self, net: Block) -> None:
        """Note the statistics of `net` as they are, and hold those of its frozen layers."""
        self._known_networks.add(net)
        self.digests = {param.name: _digest(param) for param in of_network(net)}
        for _, layer in blocks.walk(net):
            if isinstance(layer, _BatchNorm) and is_frozen(layer):
                self.hold(layer)

    def note_loaded(self, net: Block, contents: Contents) -> None:
        """A file has replaced the statistics of `net`, which may have moved before the maps were attached."""
        first_paths = paths.first_paths(net)
        for param in of_network(net):
            path = first_paths[param]
            if path in contents.arrays:
                self.digests[param.name] = _digest(param) if path in contents.unmoved else None

    def hold(self, layer: _BatchNorm) -> None:
        if not isinstance(layer._kwargs, HeldOptions):
            layer._kwargs = HeldOptions(layer._kwargs, _trainable(layer))
        if self not in layer._kwargs.records:
            layer._kwargs.records.append(self)
            self._held_gammas.append(layer.gamma)
            graphs.invalidate(layer.gamma)

    def remove_map(self) -> None:
        self.map_count -= 1
        if self.map_count == 0:
            for gamma in self._held_gammas:
                graphs.invalidate(gamma)

    def note_training_in(self, network: Block) -> None:
        """`network` is the outermost block of a training pass. Only one that is new to us is looked into."""
        if network in self._known_networks:
            return
        self._known_networks.add(network)
        for location in paths.locations(network):
            if is_statistic(location) and not _asks_for_running_statistics(location.layer):
                self.trained_beside.add(location.param.name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_known_networks"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._known_networks = weakref.WeakSet()


class HeldOptions(UserDict):
    """The options that a held `BatchNorm` passes to its operator, in place of the layer's own dict.

    `use_global_stats` reads as True for as long as the layer is frozen and one of `records` has a map left.
    """

    def __init__(self, options: dict[str, Any], trainable: list[Parameter]) -> None:
        super().__init__(options)
        self.trainable = [ManifoldParameter.adopt(param) for param in trainable]
        self.records: list[Record] = []

    def __getitem__(self, name: str) -> Any:
        if name == "use_global_stats" and self._is_held():
            return True
        return self.data[name]

    def has_maps(self) -> bool:
        return any(record.map_count for record in self.records)

    def _is_held(self) -> bool:
        return self.has_maps() and all(param.is_frozen() for param in self.trainable)


def is_unmoved(param: Parameter, records: set[Record]) -> bool:
    """Whether it is a statistic that some of `records` saw at their start, and all with its present value."""
    at_start = {record.digests[param.name] for record in records if param.name in record.digests}
    return bool(at_start) and at_start == {_digest(param)}


def is_frozen(layer: _BatchNorm) -> bool:
    """Whether it has a `gamma` or `beta` that can train, and none that does."""
    trainable = _trainable(layer)
    return bool(trainable) and all(param.grad_req == "null" for param in trainable)


def hold_until_last_map(net: Block) -> None:
    """Have the held layers of `net` wait for all its maps to go, even those that a part of it got later."""
    records = {
        weight_map.record for param in paths.first_paths(net) for weight_map in getattr(param, "maps", ())
    }
    for _, layer in blocks.walk(net):
        options = getattr(layer, "_kwargs", None)
        if isinstance(options, HeldOptions) and options.has_maps():
            for record in records:
                record.hold(layer)


def _trainable(layer: _BatchNorm) -> list[Parameter]:
    return [param for param in (layer.gamma, layer.beta) if param._differentiable]


def _asks_for_running_statistics(layer: Block) -> bool:
    """Whether the user built it with ``use_global_stats=True``, so that its statistics never move."""
    if not isinstance(layer, _BatchNorm):
        return False
    options = layer._kwargs.data if isinstance(layer._kwargs, HeldOptions) else layer._kwargs
    return options["use_global_stats"]


def _digest(param: Parameter) -> bytes | None:
    values = raw_array(param)
    if values is None:
        return None
    return hashlib.sha256(values.asnumpy().astype("float64").tobytes()).digest()
