"""What a block gets when it holds a constrained weight. Its class, and other blocks, are left alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mxnet.gluon import Block, HybridBlock

from .._arrays import Tensor, in_current_mode
from . import deconvolution, scope, tracing
from .parameter import ManifoldParameter, Unmapped, folds, is_constrained
from .patches import Method, replaces

# For a stock `hybrid_forward`, one that applies A where it is cheapest. It takes the stock one first.
_folding: dict[Method, Method] = {}


class StandIn(functools.partial):
    """A function bound to one block. Unlike a closure, it follows the block into a copy or a pickle."""

    __func__ = property(lambda self: self.func)


def folds_in(cls: type[HybridBlock]) -> Callable[[Method], Method]:
    return lambda method: _folding.setdefault(cls.hybrid_forward, method)


def folded(stock: Method, block: Block, F: ModuleType, x: Tensor, weight: Any, *args: Any, **kw: Any) -> Any:
    """What the function `stock`, a `hybrid_forward`, gives for a weight that may be `Unmapped`."""
    if isinstance(weight, Unmapped):
        if stock in _folding and weight.param.has_shape and not tracing.is_sketching():
            return _folding[stock](stock, block, F, x, weight, *args, **kw)
        weight = in_current_mode(weight.param.effective(weight.raw))
    return stock(block, F, x, weight, *args, **kw)


@folds
def hybrid_forward(block: Block, F: ModuleType, x: Tensor, weight: Any, *args: Any, **kwargs: Any) -> Any:
    run = tracing.needs_shapes(folded) if isinstance(weight, Unmapped) else folded
    return run(type(block).hybrid_forward, block, F, x, weight, *args, **kwargs)


def forward(block: Block, *args: Any, **kwargs: Any) -> Any:
    """For those who call `forward` themselves."""
    return scope.as_forward_pass(type(block).forward, block, *args, **kwargs)


def describe(block: Block) -> str:
    cls: Any = type(block)
    text, shown = cls.__repr__(block), getattr(block, "_shown_in_repr", ())
    named = {**{p: name for name, p in block.params.items()}, **{p: n for n, p in block._reg_params.items()}}
    notes = [
        f"{name} on {p.declared.name}" for p, name in named.items() if is_constrained(p) and p not in shown
    ]
    notes += [f"{name} through {each}" for p, name in named.items() for each in getattr(p, "maps", ())]
    return f"{text} [{', '.join(notes)}]" if notes else text


@replaces(Block, "__str__")
def _str(stock: Method, block: Block) -> str:
    """Containers call their children's `__repr__` by name, and so find the stand-in. Python does not."""
    return vars(block)["__repr__"]() if "__repr__" in vars(block) else stock(block)


def adapt(block: Block) -> None:
    own = vars(block)
    if "__repr__" in own:
        return
    deconvolution.protect(block)
    if not isinstance(block, HybridBlock):
        own.setdefault("forward", StandIn(forward, block))
    elif type(block).hybrid_forward in _folding:
        own.setdefault("hybrid_forward", StandIn(hybrid_forward, block))
    own["__repr__"] = StandIn(describe, block)


ManifoldParameter.adapt_block = staticmethod(adapt)
