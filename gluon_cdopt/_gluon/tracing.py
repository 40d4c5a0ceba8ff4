"""Tracing a graph whose layers need to know the shapes of their inputs, which a symbol does not have.

The user's code runs once. Where it reaches a function that `needs_shapes`, the graph gets a placeholder,
and the function draws a *sketch*: the same shapes, with no `A` and no choice of form. One inference
over the sketches then describes every input, and finds the deferred shapes. Last, each function runs
on variables that take the place of its inputs, and its result takes the placeholder's place.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .._arrays import Tensor, as_kind, is_numpy_kind, legacy
from .._checks import Shape
from .patches import Method


class Description(NamedTuple):
    """An array's shape and dtype; for a symbol, those on the traced batch, or None if unknown."""

    shape: Shape | None = None
    dtype: np.dtype | None = None


class _Postponed(NamedTuple):
    run: Method
    args: list[Any]
    placeholder: Symbol | None  # None for a check, which returns nothing.


@dataclasses.dataclass
class Trace:
    # The variables whose shapes are known, by name.
    known: dict[str, Description]
    # An eager block traces only to infer shapes, so all of its graph is a sketch.
    is_sketching: bool
    # Whether the postponed functions are running, with shapes known.
    is_finishing: bool = False
    # Whether a parameter or a function of this package took part.
    is_ours: bool = False
    # Whether A was left out of the finished graph, which then serves to infer shapes and never runs.
    is_provisional: bool = False
    postponed: list[_Postponed] = dataclasses.field(default_factory=list)
    # The sketch behind each placeholder, by the placeholder's name.
    sketches: dict[str, Symbol] = dataclasses.field(default_factory=dict)
    # The variables of the weights whose shapes are deferred.
    unshaped: dict[Parameter, Symbol] = dataclasses.field(default_factory=dict)
    # The effective weights traced so far, so that each is in the graph once.
    effective: dict[Any, Symbol] = dataclasses.field(default_factory=dict)
    # Parameters that the graph may depend on, though its block does not hold them.
    outside: dict[str, Parameter] = dataclasses.field(default_factory=dict)


trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def subgraph_name() -> str:
    """Which body of `foreach` or branch of `cond` is being traced. Its symbols are of no use outside it."""
    attributes = getattr(mx.AttrScope._current, "value", None)
    return attributes._attr.get("__subgraph_name__", "") if attributes else ""


def is_sketching() -> bool:
    current = trace.get()
    return current is not None and current.is_sketching


def can_postpone() -> bool:
    current = trace.get()
    return not (current is None or current.is_sketching or current.is_finishing or subgraph_name())


def needs_shapes(function: Method) -> Method:
    """Let a layer's method `describe` its tensors while a graph is traced, though symbols have no shapes.

    Parameters
    ----------
    function : callable
        It returns one tensor, or nothing. In a trace it runs twice: first with no shapes known, when it
        must give a result of the right shape, and then with the shapes of the first batch.

    Examples
    --------
    >>> from gluon_cdopt.authoring import Layer
    >>> class Trace(Layer):
    ...     @needs_shapes
    ...     def hybrid_forward(self, F, x):
    ...         shape = describe(x).shape
    ...         if shape is not None and shape[-1] != shape[-2]:
    ...             raise ValueError(f"{self.name} needs square matrices, got {shape}")
    ...         return F.linalg.extractdiag(x).sum(axis=-1)
    >>> layer = Trace(prefix="trace_")
    >>> layer.hybridize()
    >>> layer(mx.nd.ones((4, 2, 3)))
    Traceback (most recent call last):
    ValueError: trace needs square matrices, got (4, 2, 3)
    """

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        current = trace.get()
        if current is None or not any(isinstance(x, Symbol) for x in (*args, *kwargs.values())):
            return function(*args, **kwargs)
        current.is_ours = True
        if can_postpone():
            return _postpone(current, function, args, kwargs)
        return function(*args, **kwargs)

    return run


def _postpone(current: Trace, function: Method, args: Any, kwargs: Mapping[str, Any]) -> Symbol | None:
    """Sketch the call now, and note it for `finish`, with the array mode and the name scope that it has."""
    context = contextvars.copy_context()
    is_np_array = mx.npx.is_np_array()
    name_scope = getattr(mx.name.NameManager._current, "value", mx.name.NameManager())

    def run(*values: Any) -> Any:
        with mx.util.np_array(is_np_array), name_scope:
            return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :])))

    current.is_sketching = True
    try:
        sketch = function(*args, **kwargs)
    finally:
        current.is_sketching = False
    placeholder = None
    if sketch is not None:
        placeholder = _variable_like(sketch, f"__output{len(current.postponed)}")
        current.sketches[placeholder.name] = _computed(sketch)
    values = [*args, *kwargs.values()]
    current.postponed.append(_Postponed(functools.partial(context.run, run), values, placeholder))
    return placeholder


def _variable_like(x: Symbol, name: str) -> Symbol:
    # A layer may ask whether a convolution has fixed its input's channels.
    channels = x.attr("num_filter")
    attributes = {"num_filter": channels} if channels else None
    return as_kind(mx.sym.var(name, attr=attributes), is_numpy_kind(x))


def _is_variable(x: Symbol) -> bool:
    return legacy(x).get_children() is None


def _computed(x: Symbol) -> Symbol:
    """`x` as the output of an operator, since one variable cannot take the place of another."""
    return mx.sym.identity(legacy(x)) if _is_variable(x) else legacy(x)


def _substituted(symbols: list[Symbol], values: Mapping[str, Symbol], in_place: bool) -> list[Symbol]:
    """`symbols` with `values` in place of the variables of those names, which may also be in the values."""
    symbols = [values.get(x.name, x) if _is_variable(x) else x for x in symbols]
    # The first output of what is composed must be an operator with inputs.
    group = mx.sym.Group([mx.sym.identity(symbols[0]), *symbols, *values.values()])
    if not in_place:
        group = copy.copy(group)
    _, *outputs = group
    used = set(group.list_inputs())
    replacements = {name: x for name, x in zip(values, outputs[len(symbols) :]) if name in used}
    if replacements:
        group._compose(**replacements)
    return outputs[: len(symbols)]


def _infer(symbols: list[Symbol], known: Mapping[str, Description], attribute: str) -> list[Any]:
    """The "shape" or the "dtype" of each symbol, as far as it follows from the `known` variables."""
    group = mx.sym.Group(symbols)
    given = {name: getattr(known[name], attribute) for name in group.list_arguments() if name in known}
    given = {name: value for name, value in given.items() if value is not None}
    infer = group.infer_shape_partial if attribute == "shape" else group.infer_type_partial
    with contextlib.suppress(mx.MXNetError):
        _, outputs, _ = infer(**given)
        if outputs:
            return outputs
    if len(symbols) == 1:
        return [None]
    # Some shapes do not fit. Those before the fault can still be inferred, so its layer can explain it.
    return [_infer([x], known, attribute)[0] for x in symbols]


def _describe_all(symbols: list[Symbol], current: Trace | None) -> list[Description]:
    known = {} if current is None else current.known
    unknown = -1 if mx.npx.is_np_shape() else 0
    if current is not None and any(name in current.sketches for name in mx.sym.Group(symbols).list_inputs()):
        symbols = _substituted(symbols, current.sketches, in_place=False)
    return [
        Description(shape if shape and unknown not in shape else None, dtype and np.dtype(dtype))
        for shape, dtype in zip(_infer(symbols, known, "shape"), _infer(symbols, known, "dtype"))
    ]


def describe(x: Tensor, now: bool = False) -> Description:
    """The shape and the dtype of an array, or of a symbol on the batch that its graph is traced with.

    Parameters
    ----------
    x : array or symbol
        A symbol is described inside a function that `needs_shapes`.
    now : bool
        Whether to describe a symbol elsewhere too, which takes a walk over all of the graph before it.

    Returns
    -------
    named tuple ``(shape, dtype)``
        Each is None where it is not known.

    Examples
    --------
    >>> describe(mx.nd.ones((2, 3)))
    Description(shape=(2, 3), dtype=dtype('float32'))
    """
    if isinstance(x, NDArray):
        return Description(x.shape, np.dtype(x.dtype))
    current = trace.get()
    if current is not None and x.name in current.known and _is_variable(x):
        return current.known[x.name]
    if now or current is None or current.is_finishing:
        return _describe_all([legacy(x)[0]], current)[0]
    return Description()


def finish(current: Trace, graph: Symbol) -> Symbol:
    """`graph` with what was postponed in place of its placeholders."""
    if not current.postponed:
        return graph
    values: dict[str, Symbol] = {}

    def as_variable(x: Any) -> Any:
        if not isinstance(x, Symbol) or len(legacy(x)) > 1 or _is_variable(x):
            return x
        name = f"__input{len(values)}"
        values[name] = legacy(x)
        return _variable_like(x, name)

    calls = [(call, list(map(as_variable, call.args))) for call in current.postponed]
    _learn_shapes(current, {**values, **current.sketches})
    current.sketches = {}
    current.is_finishing = True
    for call, args in calls:
        result = call.run(*args)
        if call.placeholder is not None:
            values[call.placeholder.name] = _computed(result)
    outputs = _substituted(list(legacy(graph)), values, in_place=True)
    return as_kind(mx.sym.Group(outputs), is_numpy_kind(graph))


def _learn_shapes(current: Trace, symbols: dict[str, Symbol]) -> None:
    """Describe `symbols`, and give the deferred parameters their shapes, by one inference."""
    asked = {**symbols, **{param.name: x for param, x in current.unshaped.items()}}
    if not asked:
        return
    described = dict(zip(asked, _describe_all(list(asked.values()), current)))
    for param in current.unshaped:
        shape = described.pop(param.name).shape
        if shape is not None:
            param.shape = shape
            param.raw_var()  # This writes the shape into the graph.
    current.known.update(described)


def depend_on(params: Iterable[Parameter]) -> None:
    """Let the graph that is being traced read `params`, and be traced again if their constraints change."""
    current = trace.get()
    if current is not None:
        current.is_ours = True
        _add_by_name(current.outside, params)


def require_distinct_names(params: Iterable[Parameter]) -> None:
    _add_by_name({}, params)


def _add_by_name(named: dict[str, Parameter], params: Iterable[Parameter]) -> None:
    for param in params:
        if named.setdefault(param.name, param) is not param:
            raise ValueError(
                f"two parameters are named {param.name}, as in a network and its copy, and one graph cannot "
                "tell them apart. Do not hybridize the block that reads both, or build each anew"
            )
