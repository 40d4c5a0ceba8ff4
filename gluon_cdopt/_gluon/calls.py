"""Which Gluon call is in progress.

A constrained parameter must read as ``A(W)`` in every block that uses it: stock layers, tied
layers, a parent that reads a child's weight. Gluon tells a parameter nothing about its readers and
blocks do not know their parents, so the call stack is the one place that has the answer.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, NamedTuple

from mxnet.gluon import Block

EAGER = "forward"
TRACING = "_get_graph"
BUILDING = "_build_cache"
RUNNING_GRAPH = "_call_cached_op"
UNROLLING = "unroll"


class Call(NamedTuple):
    """A running method of a block."""

    method: str
    block: Block
    frame: FrameType

    def local(self, name: str) -> Any:
        return self.frame.f_locals[name]

    @property
    def memo(self) -> dict[Any, Any]:
        """Storage that ends with the call."""
        if "<memo>" not in self.frame.f_locals:
            self.frame.f_locals["<memo>"] = {}
        return self.local("<memo>")


def innermost(*methods: str) -> Call | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in methods:
            block = frame.f_locals.get("self")
            if isinstance(block, Block):
                return Call(frame.f_code.co_name, block, frame)
        frame = frame.f_back
    return None


def reading_block() -> Block | None:
    """The block whose forward pass asks for a parameter now.

    None outside any forward pass, and while Gluon feeds a cached graph, which applies `A` itself.
    """
    call = innermost(EAGER, TRACING, BUILDING, RUNNING_GRAPH)
    return call.block if call is not None and call.method in (EAGER, TRACING) else None
