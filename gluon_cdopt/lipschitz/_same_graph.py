"""Whether a block's cached graph still is what its layers describe.

Gluon drops a graph when its own block gains a child, but not when anything further down changes.
"""

from __future__ import annotations

import json
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, SymbolBlock
from mxnet.gluon.block import _regroup

from .._arrays import as_kind, is_numpy_kind
from .._gluon import blocks, graphs
from .._gluon.tracing import Description


def is_current(block: Block) -> bool:
    """Whether calling `block` computes what a new trace would, from the parameters that it holds now."""
    if not getattr(block, "_active", False) or isinstance(block, SymbolBlock):
        return True
    graphs.drop_if_stale(block)
    # A graph finds its parameters by name.
    params = {param for _, param in blocks.named_parameters(block).values()}
    params.update(param for is_input, param in block._cached_op_args if not is_input)
    if len({param.name for param in params}) < len(params):
        return False
    if not block._cached_graph:
        return True
    twin = graphs.shallow_copy(block, _cached_graph=(), _cached_op=None, _cached_op_args=[])
    inputs, output = block._cached_graph
    known = getattr(block, "_traced_on", {})  # Our layers choose their forms by these shapes.
    described = [known.get(x.name, Description((1,))) for x in inputs]
    args = [as_kind(mx.nd.empty(shape, dtype=dtype), is_numpy_kind(output)) for shape, dtype in described]
    try:
        fresh = twin._get_graph(*_regroup(args, block._in_format))[1]
    except (ValueError, mx.MXNetError):  # The layers no longer fit those shapes.
        return False
    return _structure(json.loads(fresh.tojson(False))) == _structure(json.loads(output.tojson(False)))


def _structure(graph: dict[str, Any], has_names: bool = True) -> list[Any]:
    """All that a graph computes with. Names are numbered anew in each trace, but for those of its inputs."""

    def essence(node: dict[str, Any]) -> Any:
        if node["op"] == "null":
            return node["name"] if has_names else None
        settings = {key: value for key, value in node.get("attrs", {}).items() if not key.startswith("__")}
        bodies = [_structure(body, has_names=False) for body in node.get("subgraphs", ())]
        return node["op"], settings, [source[:2] for source in node["inputs"]], bodies

    return [*map(essence, graph["nodes"]), graph["heads"]]
