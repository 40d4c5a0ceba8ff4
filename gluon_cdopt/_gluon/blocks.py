"""Walking a network's blocks and parameters, and reading what stock layers keep private."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from mxnet.gluon import Block, HybridBlock, Parameter, rnn
from mxnet.gluon.nn.conv_layers import _Conv
from mxnet.gluon.rnn.rnn_layer import _RNNLayer

from .. import _checks
from .parameter import is_plain, require_data
from .patches import Method, replaces

Convolution = _Conv


def walk(block: Block, path: str = "") -> Iterator[tuple[str, Block]]:
    """`block` and all below it, each with the prefix of its checkpoint keys."""
    yield path, block
    for name, child in block._children.items():
        yield from walk(child, f"{path}{name}.")


def own_parameters(block: Block) -> dict[str, Parameter]:
    """A block's parameters by attribute name; those that are not attributes go by their full name."""
    named = dict(block._reg_params)
    if isinstance(block, rnn.ModifierCell):  # Its `params` are those of the cell that it wraps.
        return named
    others = {name: param for name, param in block.params.items() if param not in named.values()}
    return {**named, **others}


def map_key(path: str, place: int) -> str:
    """The checkpoint key of a weight's first map is ``weight_map``; of its second, ``weight_map1``."""
    return f"{path}_map{place or ''}"


def named_maps(path: str, param: Parameter) -> dict[str, Any]:
    return {map_key(path, place): weight_map for place, weight_map in enumerate(getattr(param, "maps", ()))}


def named_parameters(net: Block, path: str = "") -> dict[str, tuple[Block, Parameter]]:
    """Each parameter under `net` or in a map there, by dotted path, with the block that holds it."""
    require_block(net)
    named = {}
    for prefix, block in walk(net, path):
        for name, param in own_parameters(block).items():
            named[prefix + name] = block, param
            for key, weight_map in named_maps(prefix + name, param).items():
                named.update(named_parameters(weight_map.block, f"{key}."))
    return named


def require_block(net: Block) -> None:
    if not isinstance(net, Block):
        raise TypeError(f"expected a Gluon Block, got {type(net).__name__}")


def require_initialized(net: Block) -> None:
    for _, param in named_parameters(net).values():
        require_data(param)


def flattens_input(dense: Block) -> bool:
    return dense._flatten


def operator_options(layer: Block) -> dict[str, Any]:
    """What a stock convolution or embedding passes to its operator."""
    return layer._kwargs


def has_sparse_gradient(param: Parameter) -> bool:
    return param._grad_stype != "default"


def time_axis(layer: _RNNLayer) -> int:
    return layer._layout.find("T")


def casts_automatically() -> bool:
    """Whether `mx.contrib.amp` is converting the inputs of operators."""
    return getattr(sys.modules.get("mxnet.contrib.amp.amp"), "_amp_initialized", False)


@contextlib.contextmanager
def running_eagerly(block: HybridBlock) -> Iterator[None]:
    was_active = block._active
    block._active = False
    try:
        yield
    finally:
        block._active = was_active


@replaces(Block, "cast")
def _cast_all_or_none(stock: Method, net: Block, dtype: Any) -> None:
    for _, block in walk(net):
        for param in block.params.values():
            if not is_plain(param):
                _checks.float_dtype(f"the dtype of {param.name}", dtype)
    stock(net, dtype)
