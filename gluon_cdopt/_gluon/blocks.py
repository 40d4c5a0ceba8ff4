"""Walking, inspecting and copying Gluon blocks."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock, rnn
from mxnet.gluon.rnn.rnn_layer import _RNNLayer

from .._layout import Transfer, per_transposed_filter
from ..transfers import per_output
from .deconvolution import TRANSPOSED_CONVOLUTIONS, wait_until_readable
from .parameter import ManifoldParameter, require_data

RECURRENT = (_RNNLayer, rnn.RNNCell, rnn.LSTMCell, rnn.GRUCell)


def walk(block: Block, path: str = "") -> Iterator[tuple[str, Block]]:
    """`block` and all below it, each with the prefix of its checkpoint keys."""
    yield path, block
    for name, child in block._children.items():
        yield from walk(child, f"{path}{name}.")


def own_parameters(block: Block) -> dict[str, Parameter]:
    """A block's parameters by attribute name; those that are not attributes go by their full name."""
    named = dict(block._reg_params)
    return {**named, **{name: p for name, p in block.params.items() if p not in named.values()}}


def named_parameters(net: Block) -> dict[str, tuple[Block, Parameter]]:
    """Each parameter under `net` by dotted path, with the block that holds it."""
    if not isinstance(net, Block):
        raise TypeError(f"expected a Gluon Block, got {type(net).__name__}")
    return {
        path + name: (block, param)
        for path, block in walk(net)
        for name, param in own_parameters(block).items()
    }


def find_parameter(net: Block, name: str) -> tuple[Block, Parameter]:
    """Look up a dotted path, a checkpoint key or a parameter's full name."""
    named = named_parameters(net)
    if name in named:
        return named[name]
    wanted = net._collect_params_with_prefix().get(name)
    for block, param in named.values():
        if param is wanted or param.name == name:
            return block, param
    raise ValueError(f"{type(net).__name__} has no parameter {name!r}. It has: {', '.join(named) or 'none'}")


def require_traceable(net: Block, param: Parameter) -> None:
    if any(isinstance(block, SymbolBlock) and param in block.params.values() for _, block in walk(net)):
        raise TypeError(
            f"{param.name} belongs to a SymbolBlock, whose graph is fixed. "
            "Build the network from Gluon layers, load the weights into it, and constrain that"
        )


def require_initialized(net: Block) -> None:
    for _, param in named_parameters(net).values():
        require_data(param)


def adopt_parameters(block: Block) -> None:
    for param in own_parameters(block).values():
        if type(param) is Parameter and param._stype == "default":
            ManifoldParameter.adopt(param)


def default_layout(block: Block, param: Parameter) -> tuple[Transfer, int]:
    """The transfer that gives one row per output of `block`, and the number of gates stacked in `param`."""
    if isinstance(block, TRANSPOSED_CONVOLUTIONS) and param is block.weight:
        return functools.partial(per_transposed_filter, groups=block._kwargs["num_group"]), 1
    if isinstance(block, RECURRENT) and param.name.endswith("h2h_weight"):
        return per_output, param.shape[0] // block._hidden_size
    return getattr(block, "_default_transfer", per_output), 1


def flattens_input(dense: Block) -> bool:
    return dense._flatten


def time_axis(layer: _RNNLayer) -> int:
    return layer._layout.find("T")


def use_dense_gradient(block: Block, param: Parameter) -> None:
    """`A` and the penalty give every row of an embedding a gradient, so it cannot stay sparse."""
    if param._grad_stype != "default":
        param._grad_stype = "default"
        getattr(block, "_kwargs", {})["sparse_grad"] = False
        if param._data is not None:
            param._init_grad()


@contextlib.contextmanager
def running_eagerly(block: HybridBlock) -> Iterator[None]:
    active, block._active = block._active, False
    try:
        yield
    finally:
        block._active = active


def _prepare_to_copy(net: Block) -> None:
    wait_until_readable()
    # A closed name scope remembers where it was opened, and would drag that block into a copy.
    for _, block in walk(net):
        if block._scope._name_scope is None:
            block._scope._old_scope = None


def state_without_graph(block: HybridBlock) -> dict[str, Any]:
    """What a copy or a pickle of `block` should hold."""
    _prepare_to_copy(block)
    return {**vars(block), "_cached_graph": (), "_cached_op": None, "_cached_op_args": []}


def independent_copy(net: Block) -> Block:
    """A deep copy of any block, without its compiled graphs or its trainer."""
    _prepare_to_copy(net)
    skipped: dict[int, Any] = {}
    for _, block in walk(net):
        skipped[id(getattr(block, "_cached_op", None))] = None
        if isinstance(block, HybridBlock) and not isinstance(block, SymbolBlock):
            skipped[id(block._cached_graph)] = ()
    for param in net.collect_params().values():
        skipped[id(param._trainer)] = None
    duplicate = copy.deepcopy(net, skipped)
    for _, block in walk(duplicate):
        if isinstance(block, HybridBlock):
            block._clear_cached_op()
    for param in duplicate.collect_params().values():
        param._var = None
        if param._data is not None:
            param._init_grad()
    return duplicate
