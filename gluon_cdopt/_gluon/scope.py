"""Who is reading a parameter. Gluon does not say, so each forward pass sets a context variable."""

from __future__ import annotations

import enum
from contextvars import ContextVar
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock
from mxnet.gluon.rnn import RecurrentCell
from mxnet.symbol import Symbol

from .patches import Method, replaces


class Reader(enum.Enum):
    FORWARD = "a block's own code"
    HYBRID_FORWARD = "Gluon, which hands the parameters to hybrid_forward"
    GRAPH = "Gluon, which feeds a cached graph that applies A itself"


class Call:
    """A forward pass in progress. `checked` holds the weights that its outermost call has checked."""

    __slots__ = ("args", "block", "checked", "reader")

    def __init__(self, block: Block, args: Any, reader: Reader) -> None:
        outer = call.get()
        self.block, self.args, self.reader = block, args, reader
        self.checked: set[Any] = set() if outer is None else outer.checked


call: ContextVar[Call | None] = ContextVar("call", default=None)
# The effective weights of the sequence that a cell is unrolling.
sequence: ContextVar[dict[Any, Any] | None] = ContextVar("sequence", default=None)
# Once a program has weight maps, this is given each outermost block that is called in training mode.
before_training: Method | None = None


def within(variable: ContextVar[Any], value: Any, function: Method, /, *args: Any, **kw: Any) -> Any:
    token = variable.set(value)
    try:
        return function(*args, **kw)
    finally:
        variable.reset(token)


def read_by(reader: Reader) -> Method:
    """A function that runs a block's method as a `Call`."""

    # Every block of every network pays for each Python frame here, so this does not use `within`.
    def run(method: Method, block: Block, /, *args: Any, **kwargs: Any) -> Any:
        token = call.set(Call(block, args, reader))
        try:
            return method(block, *args, **kwargs)
        finally:
            call.reset(token)

    return run


as_forward_pass = read_by(Reader.FORWARD)
replaces(HybridBlock, "forward")(read_by(Reader.HYBRID_FORWARD))
feeding = read_by(Reader.GRAPH)


@replaces(Block, "__call__")
def _call(stock: Method, block: Block, /, *args: Any) -> Any:
    if before_training and call.get() is None and mx.autograd.is_training():
        before_training(block)
    token = call.set(Call(block, args, Reader.FORWARD))
    try:
        return stock(block, *args)
    finally:
        call.reset(token)


@replaces(RecurrentCell, "unroll")
def _unroll(stock: Method, /, *args: Any, **kwargs: Any) -> Any:
    return within(sequence, {}, as_forward_pass, stock, *args, **kwargs)


def is_symbolic() -> bool:
    """Whether the forward pass in progress was called on symbols."""

    def has_symbol(value: Any) -> bool:
        return any(map(has_symbol, value)) if isinstance(value, (list, tuple)) else isinstance(value, Symbol)

    current = call.get()
    return current is not None and has_symbol(current.args)
