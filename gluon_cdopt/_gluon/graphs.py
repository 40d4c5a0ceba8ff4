"""Cached graphs: one for each block, whatever its batches, until a constraint that it reads changes."""

from __future__ import annotations

import threading
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock
from mxnet.gluon.block import _flatten
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .._arrays import Constant, in_current_mode, legacy
from . import patches, scope, tracing
from .patches import Method, replaces
from .tracing import Trace, describe

_changes = 0
# Threads may share a block's first call.
_building = threading.RLock()


class _Graph(tuple):
    """Gluon's pair of inputs and output, with `Trace.outside`, as of the `checked_at`-th change."""

    outside: dict[str, Parameter]
    checked_at: int

    def __reduce__(self) -> Any:
        return tuple, (tuple(self),)  # Anyone's SymbolBlock may be pickled.


def _keep(block: HybridBlock, outside: dict[str, Parameter]) -> None:
    graph = _Graph(block._cached_graph)
    graph.outside, graph.checked_at = outside, _changes
    block._cached_graph = graph


def _outside(block: HybridBlock) -> dict[str, Parameter]:
    return getattr(block._cached_graph, "outside", {})


def invalidate(param: Parameter) -> None:
    """Make every cached graph that depends on `param` be traced again before its next use."""
    global _changes
    _changes += 1
    param._changed_at = _changes


def drop_if_stale(block: Block) -> None:
    graph = getattr(block, "_cached_graph", ())
    since = getattr(graph, "checked_at", 0)
    if not graph or since == _changes:
        return
    params = [*block.collect_params().values(), *_outside(block).values()]
    changed = [param for param in params if getattr(param, "_changed_at", 0) > since]
    if isinstance(block, SymbolBlock):
        for param in changed:
            if param._constrained_at > since:
                raise TypeError(fixed_graph_message(param))
    if changed:
        block._clear_cached_op()
    if block._cached_op is not None:
        _keep(block, _outside(block))


def fixed_graph_message(param: Parameter) -> str:
    return (
        f"{param.name} belongs to a SymbolBlock, whose graph is fixed. "
        "Build the network from Gluon layers, load the weights into it, and constrain that"
    )


@replaces(HybridBlock, "_get_graph")
def _get_graph(stock: Method, block: HybridBlock, *args: Any) -> Any:
    drop_if_stale(block)
    if block._cached_graph:
        return block._cached_graph
    arrays = [x for x in _flatten(args, "input")[0] if x is not None]
    names = [f"data{i}" for i in range(len(arrays))] if len(arrays) > 1 else ["data"]
    known = {name: describe(x) for name, x in zip(names, arrays) if isinstance(x, NDArray)}
    traced_on = dict(known)
    current = Trace(known, is_sketching=not block._active, is_provisional=not block._active)

    def run() -> Any:
        # Gluon makes its symbols out of sight, so the call is given one to show that it is symbolic.
        call = scope.Call(block, [mx.sym.var("data")], scope.Reader.HYBRID_FORWARD)
        inputs, output = scope.within(scope.call, call, stock, block, *args)
        if not current.is_ours:
            return block._cached_graph
        block._cached_graph = ()
        return inputs, tracing.finish(current, output)

    graph = scope.within(tracing.trace, current, run)
    block._traced_on = traced_on if current.is_ours else {}
    if current.outside:
        tracing.add_by_name(dict(current.outside), block.collect_params().values())
    if current.is_ours and not current.is_provisional:
        block._cached_graph = graph
        _keep(block, current.outside)
    return graph


@replaces(HybridBlock, "_build_cache")
def _build_cache(stock: Method, block: HybridBlock, *args: Any) -> None:
    graph = block._get_graph(*args)
    if not block._cached_graph:  # Its own infer_shape may know what the sketch could not tell.
        block._cached_graph = graph
        _keep(block, {})
        try:
            block._deferred_infer_shape(*args)
        finally:
            block._clear_cached_op()
        graph = block._get_graph(*args)
        if not block._cached_graph:
            raise ValueError(f"{block.name} reads a constrained weight whose shape it cannot infer")
    if (outside := _outside(block)) and not block._cached_op_args:
        # When this list is not empty, Gluon binds the graph's inputs from it, not from collect_params.
        used = [outside[name] for name in graph[1].list_inputs() if name in outside]
        block._cached_op_args = [(False, param) for param in (*block.collect_params().values(), *used)]
    scope.feeding(stock, block, *args)
    _keep(block, outside)


@replaces(HybridBlock, "_call_cached_op")
def _call_cached_op(stock: Method, block: HybridBlock, *args: Any) -> Any:
    if block._cached_op is None or getattr(block._cached_graph, "checked_at", 0) != _changes:
        with _building:
            drop_if_stale(block)
            if block._cached_op is None:
                block._build_cache(*args)
    if not (traced_on := vars(block).get("_traced_on")):
        return scope.feeding(stock, block, *args)
    # An input that the graph cannot take goes to the layers, which cast it or say what is wrong with it.
    if not (mx.npx.is_np_shape() and any(0 in x.shape for x in _arrays_in(args))):
        try:
            return scope.feeding(stock, block, *args)
        except mx.MXNetError:
            if [x.dtype for x in _arrays_in(args)] == [first.dtype for first in traced_on.values()]:
                raise
    return HybridBlock.forward(twin_of(block, _active=False), *args)


def _arrays_in(args: Any) -> list[NDArray]:
    return [x for x in _flatten(args, "input")[0] if isinstance(x, NDArray)]


def twin_of(block: HybridBlock, **changes: Any) -> HybridBlock:
    """A shallow copy. The block itself must keep its graph, which another thread may be running."""
    twin = object.__new__(type(block))
    vars(twin).update(vars(block), **changes)
    return twin


@replaces(HybridBlock, "export")
@replaces(Block, "save")
def _write_graphs(stock: Method, net: Block, /, *args: Any, **kwargs: Any) -> Any:
    def prepare(block: Block) -> None:
        drop_if_stale(block)
        for param in block.params.values():
            if getattr(param, "is_constrained", False) and param._data is not None:
                param._reduce()  # Gluon would write the graph before it asked for this.

    return stock(net.apply(prepare), *args, **kwargs)


@replaces(Block, "load")
def _load(stock: Method, net: Block, /, *args: Any, **kwargs: Any) -> None:
    def drop(block: Block) -> None:
        if isinstance(block, HybridBlock) and block._cached_graph:
            params = block.collect_params()
            is_ours = not all(getattr(param, "is_plain", True) for param in params.values())
            inputs = block._cached_graph[1].list_inputs()
            if is_ours or any(Constant._named(name.rpartition("_")[0]) for name in inputs):
                block._clear_cached_op()

    try:
        stock(net, *args, **kwargs)
    finally:
        net.apply(drop)


class _GraphConstant(Parameter):
    """A graph input that Gluon feeds and exports like a parameter, but that no block owns."""

    def __init__(self, name: str, constant: Constant, dtype: str) -> None:
        super().__init__(name, grad_req="null", shape=constant.value.shape, dtype=dtype)
        self._constant = constant

    def data(self, ctx: mx.Context | None = None) -> NDArray:
        return in_current_mode(self._constant._array(self.dtype, ctx or mx.current_context()))

    def _reduce(self) -> NDArray:
        return self.data(mx.cpu())


def _graph_input(constant: Constant, like: Symbol) -> Symbol:
    current = tracing.trace.get()
    if current is None:
        return mx.sym.var(constant.name, shape=constant.value.shape)
    dtype = np.dtype(describe(like, now=True).dtype or "float32").name
    name = f"{constant.name}_{dtype}"
    if name not in current.outside:
        tracing.depend_on([_GraphConstant(name, constant, dtype)])
    return legacy(current.outside[name].var())


Constant._graph_input, Constant._prepare_gluon = _graph_input, staticmethod(patches.install)


@replaces(SymbolBlock, "__init__")
def _supply_constants(stock: Method, block: SymbolBlock, /, *args: Any, **kwargs: Any) -> None:
    stock(block, *args, **kwargs)
    params = list(block.params.values())
    if any(hasattr(param, "_changed_at") for param in params):
        _keep(block, {})
    placed = [param for param in params if param._data is not None or param._deferred_init]
    for param in params:
        if (constant := Constant._named(param.name)) is not None and param not in placed:
            param.grad_req, param.shape = "null", constant.value.shape
            param.init = mx.init.Constant(constant.value)
            if placed:
                param.initialize(ctx=placed[0].list_ctx())
