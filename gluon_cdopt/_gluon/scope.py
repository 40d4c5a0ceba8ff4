"""Who is reading a parameter. Gluon does not say, so each forward pass sets a context variable."""

from __future__ import annotations

import enum
from contextvars import ContextVar
from typing import Any

from mxnet.gluon import Block, HybridBlock
from mxnet.gluon.rnn import RecurrentCell
from mxnet.symbol import Symbol

from .patches import Method, replaces
from .turns import Hold


class Reader(enum.Enum):
    FORWARD = "a block's own code"
    HYBRID_FORWARD = "Gluon, which hands the parameters to hybrid_forward"
    GRAPH = "Gluon, which feeds a cached graph that applies A itself"


class Call:
    """A block's call in progress. All the calls of one forward pass share its `network` and its `hold`."""

    __slots__ = ("args", "block", "hold", "network", "reader")

    def __init__(self, block: Block, args: Any, reader: Reader, outer: Call | None) -> None:
        self.block = block
        self.args = args
        self.reader = reader
        self.network: Block = block if outer is None else outer.network
        self.hold: Hold = Hold() if outer is None else outer.hold


call: ContextVar[Call | None] = ContextVar("call", default=None)
# The effective weights of the sequence that a cell is unrolling, so that it computes each only once.
sequence: ContextVar[dict[Any, Any] | None] = ContextVar("sequence", default=None)


def within(variable: ContextVar[Any], value: Any, function: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` while `variable` has `value`."""
    token = variable.set(value)
    try:
        return function(*args, **kwargs)
    finally:
        variable.reset(token)


def _read_by(reader: Reader) -> Method:
    """A function that runs a block's method as a `Call`."""

    # Every block of every network pays for each Python frame here, so this does not use `within`.
    def run(method: Method, block: Block, /, *args: Any, **kwargs: Any) -> Any:
        outer = call.get()
        current = Call(block, args, reader, outer)
        token = call.set(current)
        try:
            return method(block, *args, **kwargs)
        finally:
            call.reset(token)
            if outer is None:
                current.hold.release()

    return run


as_forward_pass = _read_by(Reader.FORWARD)
feeding_a_graph = _read_by(Reader.GRAPH)
replaces(Block, "__call__")(as_forward_pass)
replaces(HybridBlock, "forward")(_read_by(Reader.HYBRID_FORWARD))


@replaces(RecurrentCell, "unroll")
def _unroll(stock: Method, /, *args: Any, **kwargs: Any) -> Any:
    return within(sequence, {}, as_forward_pass, stock, *args, **kwargs)


def is_symbolic() -> bool:
    """Whether the forward pass in progress was called on symbols."""
    current = call.get()
    return current is not None and _has_symbol(current.args)


def _has_symbol(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_has_symbol, value))
    return isinstance(value, Symbol)
