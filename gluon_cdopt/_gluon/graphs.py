"""Cached graphs: what is known while one is traced, and keeping them from going stale.

Layers choose their forms by the size of their input, which a symbol does not have. So a graph is traced
twice: a rehearsal collects the layers' questions, which one inference answers, and the weights that they
read, which may be stacked. A block then keeps one graph for each order of size of its inputs.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock
from mxnet.gluon.block import _flatten
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .._arrays import Constant, Tensor, in_current_mode, legacy
from .._checks import Shape
from . import scope
from .scope import wraps


class Description(NamedTuple):
    """An array's shape and dtype; for a symbol, those on the traced batch, or None if unknown."""

    shape: Shape | None = None
    dtype: np.dtype | None = None


@dataclasses.dataclass
class Trace:
    root: HybridBlock
    inputs: dict[str, Any]
    # By the block that asks, in order. None in the rehearsal.
    answers: dict[int, list[Description]] | None = None
    questions: list[tuple[int, Symbol]] = dataclasses.field(default_factory=list)
    effective: dict[Any, Symbol] = dataclasses.field(default_factory=dict)
    # Parameters that the graph may depend on, though its root does not hold them.
    outside: dict[str, Parameter] = dataclasses.field(default_factory=dict)
    # Set when A is left out. Such a graph serves to infer shapes, and never runs.
    provisional: bool = False

    @property
    def is_rehearsal(self) -> bool:
        return self.answers is None and bool(self.questions)


@dataclasses.dataclass
class _Plan:
    """What a block remembers beside its cached graph."""

    outside: dict[str, Parameter]
    follows_size: bool
    size: Any
    other_sizes: dict[Any, dict[str, Any]] = dataclasses.field(default_factory=dict)


trace: ContextVar[Trace | None] = ContextVar("trace", default=None)
GRAPH_ATTRIBUTES: dict[str, Any] = {
    "_cached_graph": (),
    "_cached_op": None,
    "_cached_op_args": [],
    "_plan": None,
}
HybridBlock._plan, HybridBlock._checked_at = None, 0
_changes = 0


def subgraph_name() -> str:
    """Which body of `foreach` or branch of `cond` is being traced. Its symbols are of no use outside it."""
    attributes = getattr(mx.AttrScope._current, "value", None)
    return attributes._attr.get("__subgraph_name__", "") if attributes else ""


def _infer(symbols: list[Symbol], inputs: dict[str, Any], attribute: str) -> list[Any]:
    group = mx.sym.Group(symbols)
    used = set(group.list_arguments())
    known = {name: getattr(x, attribute) for name, x in inputs.items() if name in used}
    with contextlib.suppress(mx.MXNetError):
        method = group.infer_shape_partial if attribute == "shape" else group.infer_type_partial
        if outputs := method(**known)[1]:
            return outputs
    # Something does not fit. The first layer that it concerns can still say what.
    return [None] if len(symbols) == 1 else [_infer([x], inputs, attribute)[0] for x in symbols]


def _describe_all(symbols: list[Symbol], inputs: dict[str, Any]) -> list[Description]:
    if not symbols:
        return []
    unknown = -1 if mx.npx.is_np_shape() else 0
    return [
        Description(shape if shape and unknown not in shape else None, dtype and np.dtype(dtype))
        for shape, dtype in zip(_infer(symbols, inputs, "shape"), _infer(symbols, inputs, "dtype"))
    ]


def describe(x: Tensor, now: bool = False) -> Description:
    """The shape and dtype of `x`. Unless `now`, which walks the whole graph, a rehearsal learns nothing."""
    if isinstance(x, NDArray):
        return Description(x.shape, np.dtype(x.dtype))
    current, asker = trace.get(), scope.call.get()
    if current is not None and asker is not None and not now and not subgraph_name():
        if current.answers is None:
            current.questions.append((id(asker.block), legacy(x)[0]))
            return Description()
        if answers := current.answers.get(id(asker.block)):
            return answers.pop(0)
    return _describe_all([legacy(x)[0]], {} if current is None else current.inputs)[0]


def depend_on(params: Iterable[Parameter]) -> None:
    """Let the graph that is being traced read `params`, and be traced again if their constraints change."""
    if (current := trace.get()) is not None:
        _add_by_name(current.outside, params)


def _add_by_name(named: dict[str, Parameter], params: Iterable[Parameter]) -> None:
    for param in params:
        if named.setdefault(param.name, param) is not param:
            raise ValueError(
                f"two parameters are named {param.name}, as in a network and its copy, and one graph cannot "
                "tell them apart. Do not hybridize the block that reads both, or build each anew"
            )


def invalidate(param: Parameter) -> None:
    """Make every cached graph that depends on `param` be traced again before its next use."""
    global _changes
    _changes += 1
    param._changed_at = _changes


def _parameters(block: HybridBlock) -> list[Parameter]:
    return [*block.collect_params().values(), *(block._plan.outside.values() if block._plan else ())]


def _drop_if_stale(block: Block) -> None:
    if isinstance(block, HybridBlock) and block._checked_at != _changes:
        since = block._checked_at
        if block._cached_graph and any(getattr(p, "_changed_at", 0) > since for p in _parameters(block)):
            block._clear_cached_op()
        block._checked_at = _changes


def _arrays_in(args: Any) -> list[Any]:
    return [x for x in _flatten(args, "input")[0] if x is not None]


def _size(args: Any) -> Any:
    """What the choice of forms may depend on, with sizes to a factor of four."""
    arrays = [x for x in _arrays_in(args) if isinstance(x, NDArray)]
    return mx.current_context().device_typeid, *(
        (x.dtype, (int(x.size).bit_length() + 1) // 2) for x in arrays
    )


@wraps(HybridBlock, "_clear_cached_op")
def _clear_cached_op(stock: Any, block: HybridBlock) -> None:
    vars(block).pop("_plan", None)
    stock(block)


@wraps(HybridBlock, "_get_graph")
def _get_graph(stock: Any, block: HybridBlock, *args: Any) -> Any:
    _drop_if_stale(block)
    if block._cached_graph:
        return block._cached_graph
    arrays = _arrays_in(args)
    inputs = {
        f"data{i}" if len(arrays) > 1 else "data": x for i, x in enumerate(arrays) if isinstance(x, NDArray)
    }

    def run(current: Trace) -> Any:
        # Gluon makes its symbols out of sight, so the pass is given one to show that it is symbolic.
        traced = scope.as_forward_pass(lambda *_: stock(block, *args), collects=True)
        try:
            return scope.within(trace, current, traced, block, mx.sym.var("data"))
        finally:
            block._cached_graph = ()

    final = rehearsal = Trace(block, inputs)
    graph = run(rehearsal)
    if rehearsal.questions:
        answers: dict[int, list[Description]] = {}
        symbols = [symbol for _, symbol in rehearsal.questions]
        for (asker, _), description in zip(rehearsal.questions, _describe_all(symbols, inputs)):
            answers.setdefault(asker, []).append(description)
        graph = run(final := Trace(block, inputs, answers))
    if final.outside:
        _add_by_name(dict(final.outside), block.collect_params().values())
    needs_plan = bool(rehearsal.questions or final.outside)
    # An eager block traces only to infer shapes.
    if not final.provisional and (block._active or not needs_plan):
        block._cached_graph = graph
        if needs_plan:
            block._plan = _Plan(final.outside, bool(rehearsal.questions), _size(args))
    return graph


@wraps(HybridBlock, "_build_cache")
def _build_cache(stock: Any, block: HybridBlock, *args: Any) -> None:
    is_fresh = not block._cached_graph
    graph = block._get_graph(*args)
    if not block._cached_graph:
        block._cached_graph = graph
        try:
            block._deferred_infer_shape(*args)
        finally:
            block._clear_cached_op()
        graph = block._get_graph(*args)
        if not block._cached_graph:
            raise ValueError(f"{block.name} reads a constrained weight whose shape it cannot infer")
    if (is_fresh or block._plan) and not block._cached_op_args:
        # When this list is not empty, Gluon binds the graph's inputs from it, not from collect_params.
        used, own = set(graph[1].list_inputs()), set(block.collect_params().values())
        block._cached_op_args = [(False, p) for p in _parameters(block) if p in own or p.name in used]
    scope.within(scope.call, scope.FEEDING, stock, block, *args)


@wraps(HybridBlock, "_call_cached_op")
def _call_cached_op(stock: Any, block: HybridBlock, *args: Any) -> Any:
    _drop_if_stale(block)
    plan = block._plan
    if plan and plan.follows_size and not block._backend and (size := _size(args)) != plan.size:
        _switch_graph(block, plan, size, args)
    return scope.within(scope.call, scope.FEEDING, stock, block, *args)


def _switch_graph(block: HybridBlock, plan: _Plan, size: Any, args: Any) -> None:
    names = [*GRAPH_ATTRIBUTES, "_in_format", "_out_format"]
    kept = plan.other_sizes
    kept[plan.size] = {name: getattr(block, name) for name in names}
    try:
        if size not in kept:
            block._clear_cached_op()
            block._build_cache(*args)
            kept[size] = {name: getattr(block, name) for name in names}
    finally:
        vars(block).update(kept.get(size, kept[plan.size]))
        if block._plan:
            block._plan.other_sizes = kept


@wraps(HybridBlock, "export")
@wraps(Block, "save")
def _write_graphs(stock: Any, block: Block, /, *args: Any, **kwargs: Any) -> Any:
    return stock(block.apply(_drop_if_stale), *args, **kwargs)


@wraps(Block, "load")
def _load_graphs(stock: Any, net: Block, /, *args: Any, **kwargs: Any) -> None:
    """A saved graph holds neither its constants nor a constraint that was set later, so trace again."""

    def drop(block: Block) -> None:
        if isinstance(block, HybridBlock) and block._cached_graph:
            params = block.collect_params()
            is_ours = any(getattr(param, "is_constrained", False) for param in params.values())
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
    current = trace.get()
    if current is None:
        return mx.sym.var(constant.name, shape=constant.value.shape)
    dtype = np.dtype(_infer([legacy(like)[0]], current.inputs, "dtype")[0] or "float32").name
    name = f"{constant.name}_{dtype}"
    if name not in current.outside:
        current.outside[name] = _GraphConstant(name, constant, dtype)
    return legacy(current.outside[name].var())


Constant._graph_input = _graph_input


@wraps(SymbolBlock, "__init__")
def _supply_constants(stock: Any, block: SymbolBlock, /, *args: Any, **kwargs: Any) -> None:
    """Gluon takes a constant in a symbol for a new, trainable parameter."""
    stock(block, *args, **kwargs)
    params = list(block.params.values())
    placed = [param for param in params if param._data is not None or param._deferred_init]
    for param in params:
        if (constant := Constant._named(param.name)) is not None and param not in placed:
            param.grad_req, param.shape, param.init = (
                "null",
                constant.value.shape,
                mx.init.Constant(constant.value),
            )
            if placed:
                param.initialize(ctx=placed[0].list_ctx())
