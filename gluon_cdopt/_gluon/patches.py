"""Every attribute of MXNet that this package replaces.

Importing the package replaces none. They are installed when a program first builds or unpickles a
constraint, a `Constant` or one of our layers, and leave what other networks compute as it was. All
else is done to the one parameter, block or trainer that needs it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock
from mxnet.gluon.rnn import RecurrentCell
from mxnet.ndarray import register

REASONS: dict[tuple[Any, str], str] = {
    (Block, "__call__"): "a parameter must know that a forward pass is reading it",
    (HybridBlock, "forward"): "a layer that can fold A is handed its weight before A is applied",
    (RecurrentCell, "unroll"): "a sequence computes A once",
    (HybridBlock, "_get_graph"): "our layers are traced once their inputs' shapes are known",
    (HybridBlock, "_build_cache"): "a graph is fed constants, and weights that its block does not hold",
    (HybridBlock, "_call_cached_op"): "a graph gets raw weights, and is dropped when a constraint changes",
    (HybridBlock, "_infer_attrs"): "a graph that infers shapes leaves out the maps, and so their parameters",
    (HybridBlock, "export"): "no file is written for a stale graph or an unusable weight",
    (Block, "save"): "as for export",
    (Block, "load"): "a saved graph holds neither its constants nor a later constraint",
    (SymbolBlock, "__init__"): "Gluon would take a constant in a symbol for a trainable parameter",
    (Block, "cast"): "a cast that a constrained weight refuses changes no layer",
    (Block, "__str__"): "print shows the constraints of stock blocks",
    (Parameter, "data"): "a trainer that refuses a batch must put back the running statistics that it read",
    (register, "_imperative_invoke"): "a write to an effective weight would be lost, so it is refused",
}

Method = Callable[..., Any]
_waiting: dict[tuple[Any, str], Method] = {}
_lock = threading.Lock()


def replaces(owner: Any, name: str) -> Callable[[Method], Method]:
    """Have `install` replace an attribute by the decorated function, which takes the stock one first."""

    def wait(around: Method) -> Method:
        assert (owner, name) in REASONS
        _waiting[owner, name] = around
        return around

    return wait


def _calling(around: Method, stock: Method) -> Method:
    @functools.wraps(stock)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    return replacement


def install() -> None:
    with _lock:
        while _waiting:
            (owner, name), around = _waiting.popitem()
            setattr(owner, name, _calling(around, getattr(owner, name)))
