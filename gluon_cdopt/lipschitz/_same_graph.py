"""Whether a hybridized block's cached graph still computes what its layers describe.

A proof reads the layers, but the network runs its graph. Gluon drops a graph when its own block gains a
child, and keeps it when anything further down changes.
"""

from __future__ import annotations

import json
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, SymbolBlock
from mxnet.gluon.block import _regroup
from mxnet.symbol import Symbol

from .._arrays import as_kind, is_numpy_kind
from .._gluon import blocks, graphs
from .._gluon.tracing import Description


def is_current(block: Block) -> bool:
    """Whether calling `block` computes what a new trace would, from the parameters that it holds now."""
    is_hybridized = isinstance(block, HybridBlock) and block._active
    if not is_hybridized or isinstance(block, SymbolBlock):
        return True
    graphs.drop_if_stale(block)
    if _has_two_parameters_of_one_name(block):
        return False
    if not block._cached_graph:
        return True
    try:
        new_output = _traced_again(block)
    except (ValueError, mx.MXNetError):  # The layers no longer fit the shapes that they were traced on.
        return False
    _, cached_output = block._cached_graph
    return _structure(_as_json(new_output)) == _structure(_as_json(cached_output))


def _has_two_parameters_of_one_name(block: HybridBlock) -> bool:
    """A graph finds its parameters by name, so it may then read another one than the layer holds."""
    params = {param for _, param in blocks.named_parameters(block).values()}
    params.update(param for is_input, param in block._cached_op_args if not is_input)
    return len({param.name for param in params}) < len(params)


def _traced_again(block: HybridBlock) -> Symbol:
    """The output of a new trace, on the first one's shapes, by which our layers chose their operators."""
    variables, output = block._cached_graph
    traced_on = getattr(block, "_traced_on", {})
    inputs = []
    for variable in variables:
        shape, dtype = traced_on.get(variable.name, Description((1,)))
        inputs.append(as_kind(mx.nd.empty(shape, dtype=dtype), is_numpy_kind(output)))
    untraced = graphs.shallow_copy(block, _cached_graph=(), _cached_op=None, _cached_op_args=[])
    _, new_output = untraced._get_graph(*_regroup(inputs, block._in_format))
    return new_output


def _as_json(output: Symbol) -> dict[str, Any]:
    return json.loads(output.tojson(remove_amp_cast=False))


def _structure(graph: dict[str, Any], is_subgraph: bool = False) -> list[Any]:
    """What a graph computes, without the names that each trace numbers anew.

    Only the variables of the outermost graph, which are its inputs and parameters, keep their names.
    """
    nodes: list[Any] = []
    for node in graph["nodes"]:
        if node["op"] == "null":  # A variable.
            nodes.append(None if is_subgraph else node["name"])
            continue
        options = {key: value for key, value in node.get("attrs", {}).items() if not key.startswith("__")}
        sources = [source[:2] for source in node["inputs"]]
        subgraphs = [_structure(subgraph, is_subgraph=True) for subgraph in node.get("subgraphs", ())]
        nodes.append((node["op"], options, sources, subgraphs))
    return [nodes, graph["heads"]]
