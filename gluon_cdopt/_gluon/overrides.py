"""The methods that one block gets when it holds a constrained or mapped weight. Its class is left alone."""

from __future__ import annotations

import functools
from typing import Any

from mxnet.gluon import Block, HybridBlock

from . import deconvolution, folding, scope
from .patches import Method, replaces


class Override(functools.partial):
    """A function bound to one block. Unlike a closure, it follows the block into a copy or a pickle."""


def add_to(block: Block) -> None:
    """Give `block` the overrides that it needs and does not have yet."""
    own = vars(block)
    deconvolution.protect(block)
    if not isinstance(block, HybridBlock):
        own.setdefault("forward", Override(forward, block))
    elif "hybrid_forward" not in own and folding.product_for(block) is not None:
        own["hybrid_forward"] = Override(folding.hybrid_forward, block)
    if "__repr__" not in own:
        own["__repr__"] = Override(describe, block)


def forward(block: Block, *args: Any, **kwargs: Any) -> Any:
    """Make ``block.forward(x)`` a forward pass, as ``block(x)`` is."""
    return scope.as_forward_pass(type(block).forward, block, *args, **kwargs)


def describe(block: Block) -> str:
    """The block's own `repr`, followed by its weights' constraints and maps."""
    names = {param: name for name, param in block.params.items()}
    names.update({param: attribute for attribute, param in block._reg_params.items()})
    already_shown = getattr(block, "_shown_in_repr", ())
    notes = []
    for param, name in names.items():
        if getattr(param, "is_constrained", False) and param not in already_shown:
            notes.append(f"{name} on {param.declared.name}")
    for param, name in names.items():
        notes += [f"{name} through {weight_map}" for weight_map in getattr(param, "maps", ())]
    cls: Any = type(block)
    text = cls.__repr__(block)
    return f"{text} [{', '.join(notes)}]" if notes else text


@replaces(Block, "__str__")
def _str(stock: Method, block: Block) -> str:
    """Gluon's containers call a child's `__repr__` by name, and so find the override. `print` would not."""
    if "__repr__" in vars(block):
        return vars(block)["__repr__"]()
    return stock(block)
