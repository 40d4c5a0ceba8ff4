"""Dotted paths, by which a parameter is found again in another instance of the same network."""

from __future__ import annotations

from typing import NamedTuple

from mxnet.gluon import Block, Parameter

from .._gluon import blocks


class Location(NamedTuple):
    """A parameter, with the layer that holds it and the dotted path of that layer."""

    layer_path: str
    layer: Block
    attribute: str
    param: Parameter

    @property
    def path(self) -> str:
        return join(self.layer_path, self.attribute)


def join(first: str, second: str) -> str:
    return f"{first}.{second}" if first else second


def locations(net: Block, prefix: str = "") -> list[Location]:
    """The parameters of the layers of `net`, without those of their maps. A shared one appears each time."""
    found = []
    for layer_prefix, layer in blocks.walk(net, prefix):
        own = blocks.own_parameters(layer)
        for name, param in own.items():
            attribute = name
            if name not in layer._reg_params:
                # It is no attribute, and its full name starts with a prefix that Gluon numbers automatically.
                short_name = name.removeprefix(layer.params.prefix)
                attribute = name if short_name in own else short_name
            found.append(Location(layer_prefix.removesuffix("."), layer, attribute, param))
    return found


def by_path(net: Block, prefix: str = "") -> dict[str, Parameter]:
    """The parameters of `net` and of its maps, each under every path that leads to it."""
    named = {}
    for location in locations(net, prefix):
        named[location.path] = location.param
        for key, weight_map in blocks.named_maps(location.path, location.param).items():
            named.update(by_path(weight_map.block, f"{key}."))
    return named


def first_paths(net: Block) -> dict[Parameter, str]:
    first: dict[Parameter, str] = {}
    for path, param in by_path(net).items():
        first.setdefault(param, path)
    return first
