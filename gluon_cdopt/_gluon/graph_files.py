"""Graphs that leave their block or come from outside: `export`, `save`, `load` and `SymbolBlock`."""

from __future__ import annotations

from typing import Any

from mxnet.gluon import Block, HybridBlock, SymbolBlock

from . import constants, graphs
from .parameter import ManifoldParameter, is_plain
from .patches import Method, replaces


@replaces(HybridBlock, "export")
@replaces(Block, "save")
def _check_before_writing(stock: Method, net: Block, /, *args: Any, **kwargs: Any) -> Any:
    """Gluon writes the graph's file before it asks for the weights, one of which may refuse."""

    def check(block: Block) -> None:
        graphs.drop_if_stale(block)
        for param in block.params.values():
            if isinstance(param, ManifoldParameter) and param.has_data:
                param._reduce()

    net.apply(check)
    return stock(net, *args, **kwargs)


@replaces(Block, "load")
def _load_without_our_graphs(stock: Method, net: Block, /, *args: Any, **kwargs: Any) -> None:
    """A saved graph lacks its constants' values, and may predate a constraint. So it is traced again."""

    def drop_graph(block: Block) -> None:
        if not (isinstance(block, HybridBlock) and block._cached_graph):
            return
        _, output = block._cached_graph
        has_constants = any(map(constants.is_constant, output.list_inputs()))
        if has_constants or not all(map(is_plain, block.collect_params().values())):
            block._clear_cached_op()

    try:
        stock(net, *args, **kwargs)
    finally:
        net.apply(drop_graph)


@replaces(SymbolBlock, "__init__")
def _init_symbol_block(stock: Method, block: SymbolBlock, /, *args: Any, **kwargs: Any) -> None:
    stock(block, *args, **kwargs)
    if any(map(graphs.changed_at, block.params.values())):
        graphs.mark_current(block, {})  # The symbol was made with the constraints as they are now.
    constants.supply(block)
