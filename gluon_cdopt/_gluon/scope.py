"""Who is reading a parameter.

Gluon tells a parameter nothing about its readers, so every block's `forward` is wrapped to say so. The
wrappers set context variables, and change nothing that an unconstrained network computes.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock
from mxnet.gluon.rnn import RecurrentCell
from mxnet.ndarray import NDArray, register
from mxnet.symbol import Symbol

Method = Callable[..., Any]


class Call:
    """A forward pass in progress.

    `collects` is true in Gluon's own code that hands the parameters to `hybrid_forward`. `doubts` holds
    the warnings to give when the pass ends, unless it says by then which form of a weight it means.
    """

    __slots__ = ("args", "block", "collects", "doubts")

    def __init__(self, block: Block | None, args: Any, collects: bool = False) -> None:
        self.block, self.args, self.collects = block, args, collects
        self.doubts: dict[Any, Callable[[], None]] = {}


# Gluon is feeding a cached graph, which applies A itself.
FEEDING = Call(None, ())
call: ContextVar[Call | None] = ContextVar("call", default=None)
# The effective weights of the sequence that a cell is unrolling.
sequence: ContextVar[dict[Any, Any] | None] = ContextVar("sequence", default=None)


def within(variable: ContextVar[Any], value: Any, function: Method, /, *args: Any, **kw: Any) -> Any:
    token = variable.set(value)
    try:
        return function(*args, **kw)
    finally:
        variable.reset(token)


def as_forward_pass(method: Method, collects: bool = False) -> Method:
    """A block's `method`, run as a `Call`."""

    # Every block of every network pays for each Python frame here, so this does not use `within`.
    def scoped(block: Block, /, *args: Any, **kwargs: Any) -> Any:
        token = call.set(current := Call(block, args, collects))
        try:
            result = method(block, *args, **kwargs)
        finally:
            call.reset(token)
        if current.doubts:
            for warn in current.doubts.values():
                warn()
        return result

    return scoped


def is_symbolic() -> bool:
    """Whether the forward pass in progress was called on symbols."""

    def has_symbol(value: Any) -> bool:
        return any(map(has_symbol, value)) if isinstance(value, (list, tuple)) else isinstance(value, Symbol)

    current = call.get()
    return current is not None and has_symbol(current.args)


def replace(cls: type, name: str, wrap: Callable[[Method], Method]) -> None:
    """Replace a method of Gluon's by what `wrap` makes of it."""
    stock = getattr(cls, name)
    wrapper = functools.wraps(stock)(wrap(stock))
    vars(wrapper)["is_replacement"] = True
    setattr(cls, name, wrapper)


def wraps(cls: type, name: str) -> Callable[[Method], Method]:
    """`replace` a method by the decorated function, which takes the stock one first."""

    def install(around: Method) -> Method:
        replace(cls, name, lambda stock: lambda *args, **kwargs: around(stock, *args, **kwargs))
        return around

    return install


_for_every_class: dict[str, Callable[[Method], Method]] = {}


def _wrap_family(cls: type[Block]) -> None:
    for name, wrap in _for_every_class.items():
        method = inspect.getattr_static(cls, name)
        if inspect.isfunction(method) and not hasattr(method, "is_replacement"):
            replace(cls, name, wrap)
    for subclass in cls.__subclasses__():
        _wrap_family(subclass)


def replace_in_every_block(name: str, wrap: Callable[[Method], Method]) -> None:
    """`replace` for each class of block that defines `name`, now or later."""
    _for_every_class[name] = wrap
    _wrap_family(Block)


def _init_subclass(cls: type, **kwargs: Any) -> None:
    super(Block, cls).__init_subclass__(**kwargs)
    _wrap_family(cls)


Block.__init_subclass__ = classmethod(_init_subclass)
_GLUONS_FORWARD = HybridBlock.forward


def _with_late_forward(stock: Method) -> Method:
    """`Block.__call__` for a block whose `forward` may have been assigned after its class was made."""
    scoped = as_forward_pass(stock)
    return lambda block, *args: (stock if hasattr(block.forward, "is_replacement") else scoped)(block, *args)


replace_in_every_block("forward", lambda stock: as_forward_pass(stock, stock is _GLUONS_FORWARD))
replace(Block, "__call__", _with_late_forward)


@wraps(RecurrentCell, "unroll")
def _unroll(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return within(sequence, {}, stock, *args, **kwargs)


def _refuse_write(*_: Any) -> None:
    raise ValueError(
        "inside a forward pass, a constrained parameter's data() is the effective weight A(W), a temporary "
        "array, so this write would be lost. Write to gluon_cdopt.raw_weight(param), under autograd.pause()"
    )


class _ReadOnly:
    __slots__ = ()
    __setitem__ = _sync_copyfrom = _refuse_write


class _ReadOnlyLegacy(_ReadOnly, NDArray):
    __slots__ = ()


class _ReadOnlyNumpy(_ReadOnly, mx.np.ndarray):
    pass


_invoke = register._imperative_invoke


def _invoke_unless_read_only(handle: Any, inputs: Any, keys: Any, values: Any, out: Any, *rest: Any) -> Any:
    if out is not None and any(isinstance(x, _ReadOnly) for x in (out if type(out) is list else [out])):
        _refuse_write()
    return _invoke(handle, inputs, keys, values, out, *rest)


def read_only(array: NDArray) -> NDArray:
    """A view of `array` that refuses every write, as do its own views."""
    register._imperative_invoke = _invoke_unless_read_only  # Set late: other programs need not pay for it.
    if mx.npx.is_np_array():
        view, cls = array.as_np_ndarray(), _ReadOnlyNumpy
    else:
        view, cls = array.as_np_ndarray().as_nd_ndarray(), _ReadOnlyLegacy
    view.__class__ = cls
    return view
