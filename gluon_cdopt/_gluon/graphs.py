"""Cached graphs: one for each block, whatever its batches, until a constraint that it reads changes.

A clock ticks at each change of a constraint or a map, and the parameter notes the time. A graph notes
when it was last known to be current, so that a call has only two numbers to compare.
"""

from __future__ import annotations

import functools
import threading
from contextvars import ContextVar
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock
from mxnet.gluon.block import _flatten
from mxnet.ndarray import NDArray

from .._arrays import constant_inputs
from . import constants, scope, tracing
from .patches import Method, replaces
from .tracing import Description, Trace, describe

_clock = 0
# Threads may share a block's first call.
_building = threading.RLock()
# Whether Gluon is inferring deferred shapes, from a graph that leaves out `A` and the maps.
is_inferring = ContextVar("is_inferring", default=False)


class _Graph(tuple):
    """Gluon's pair of inputs and output."""

    # The parameters that it reads although its block does not hold them.
    outside: dict[str, Parameter]
    current_at: int

    def __reduce__(self) -> Any:
        return tuple, (tuple(self),)  # Anyone's SymbolBlock may be pickled.


def invalidate(param: Parameter) -> None:
    """Make every cached graph that depends on `param` be traced again before its next use."""
    global _clock
    _clock += 1
    param._changed_at = _clock


def changed_at(param: Parameter) -> int:
    return getattr(param, "_changed_at", 0)


def mark_current(block: HybridBlock, outside: dict[str, Parameter]) -> None:
    graph = _Graph(block._cached_graph)
    graph.outside = outside
    graph.current_at = _clock
    block._cached_graph = graph


def _current_at(block: HybridBlock) -> int:
    return getattr(block._cached_graph, "current_at", 0)


def _outside(block: HybridBlock) -> dict[str, Parameter]:
    return getattr(block._cached_graph, "outside", {})


def drop_if_stale(block: Block) -> None:
    if not (isinstance(block, HybridBlock) and block._cached_graph):
        return
    since = _current_at(block)
    if since == _clock:
        return
    params = [*block.collect_params().values(), *_outside(block).values()]
    changed = [param for param in params if changed_at(param) > since]
    if isinstance(block, SymbolBlock):
        for param in changed:
            if getattr(param, "_constrained_at", 0) > since:
                raise TypeError(fixed_graph_message(param))
    if changed:
        block._clear_cached_op()
    if block._cached_op is not None:
        mark_current(block, _outside(block))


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
    inputs = _describe_inputs(args)
    only_infers_shapes = not block._active  # An eager block has no other use for a graph.
    trace = Trace(dict(inputs), is_sketching=only_infers_shapes, is_provisional=only_infers_shapes)

    def run() -> Any:
        # Gluon makes its symbols out of sight, so the call is given one to show that it is symbolic.
        call = scope.Call(block, [mx.sym.var("data")], scope.Reader.HYBRID_FORWARD, scope.call.get())
        variables, output = scope.within(scope.call, call, stock, block, *args)
        if not trace.is_ours:
            return block._cached_graph
        block._cached_graph = ()
        return variables, tracing.finish(trace, output)

    as_input = functools.partial(constants.as_input, trace)
    graph = scope.within(constant_inputs, as_input, scope.within, tracing.trace, trace, run)
    block._traced_on = inputs if trace.is_ours else {}
    if trace.outside:
        tracing.require_distinct_names([*trace.outside.values(), *block.collect_params().values()])
    if trace.is_ours and not trace.is_provisional:
        block._cached_graph = graph
        mark_current(block, trace.outside)
    return graph


def _describe_inputs(args: Any) -> dict[str, Description]:
    """The arrays among `args`, under the names that Gluon gives their variables."""
    inputs = [x for x in _flatten(args, "input")[0] if x is not None]
    names = ["data"] if len(inputs) == 1 else [f"data{index}" for index in range(len(inputs))]
    return {name: describe(x) for name, x in zip(names, inputs) if isinstance(x, NDArray)}


@replaces(HybridBlock, "_infer_attrs")
def _infer_attrs(stock: Method, /, *args: Any) -> None:
    scope.within(is_inferring, True, stock, *args)


@replaces(HybridBlock, "_build_cache")
def _build_cache(stock: Method, block: HybridBlock, *args: Any) -> None:
    graph = block._get_graph(*args)
    if not block._cached_graph:
        graph = _trace_again_with_shapes(block, graph, args)
    outside = _outside(block)
    if outside and not block._cached_op_args:
        # When this list is not empty, Gluon binds the graph's inputs from it, not from collect_params.
        _, output = graph
        used = [outside[name] for name in output.list_inputs() if name in outside]
        block._cached_op_args = [(False, param) for param in (*block.collect_params().values(), *used)]
    scope.feeding_a_graph(stock, block, *args)
    mark_current(block, outside)


def _trace_again_with_shapes(block: HybridBlock, provisional: Any, args: Any) -> Any:
    """The first trace could not infer a weight's shape. The block's own `infer_shape` may know it."""
    block._cached_graph = provisional
    mark_current(block, {})
    try:
        block._deferred_infer_shape(*args)
    finally:
        block._clear_cached_op()
    graph = block._get_graph(*args)
    if not block._cached_graph:
        raise ValueError(f"{block.name} reads a constrained weight whose shape it cannot infer")
    return graph


@replaces(HybridBlock, "_call_cached_op")
def _call_cached_op(stock: Method, block: HybridBlock, *args: Any) -> Any:
    if block._cached_op is None or _current_at(block) != _clock:
        with _building:
            drop_if_stale(block)
            if block._cached_op is None:
                block._build_cache(*args)
    traced_on = vars(block).get("_traced_on")
    if not traced_on:  # The graph has nothing of ours in it.
        return scope.feeding_a_graph(stock, block, *args)
    # An input that the graph cannot take goes to the layers, which cast it or say what is wrong with it.
    if mx.npx.is_np_shape() and any(0 in x.shape for x in _arrays_in(args)):
        return _run_eagerly(block, args)
    try:
        return scope.feeding_a_graph(stock, block, *args)
    except mx.MXNetError:
        traced_dtypes = [description.dtype for description in traced_on.values()]
        if [x.dtype for x in _arrays_in(args)] == traced_dtypes:
            raise
    return _run_eagerly(block, args)


def _run_eagerly(block: HybridBlock, args: Any) -> Any:
    return HybridBlock.forward(shallow_copy(block, _active=False), *args)


def _arrays_in(args: Any) -> list[NDArray]:
    return [x for x in _flatten(args, "input")[0] if isinstance(x, NDArray)]


def shallow_copy(block: HybridBlock, **changes: Any) -> HybridBlock:
    """`block` with some attributes changed. It must itself keep its graph, which a thread may be running."""
    duplicate = object.__new__(type(block))
    vars(duplicate).update(vars(block), **changes)
    return duplicate
