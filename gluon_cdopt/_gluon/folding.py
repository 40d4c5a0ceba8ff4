"""Folding: a layer multiplies by its raw weight, and applies `A` to the activations where that is cheaper.

A layer class takes part by registering a *folded product*. A block of that class, ours or stock, gets
this module's `hybrid_forward` in place of its own once it holds a constrained or mapped weight.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from mxnet.gluon import Block, HybridBlock

from .._arrays import Tensor, in_current_mode
from . import tracing
from .patches import Method

_products: dict[type, Method] = {}


class LazyWeight(NamedTuple):
    """A layer's weight before `A` and its maps are applied. `raw` is a legacy array or symbol."""

    param: Any
    raw: Tensor

    def effective(self) -> Tensor:
        return self.param.effective(self.raw)


def folded_product_of(*classes: type[HybridBlock]) -> Callable[[Method], Method]:
    """Register a function that takes the arguments of these classes' `hybrid_forward`, and a `LazyWeight`.

    It returns the layer's output, or None to leave the work to `hybrid_forward` and the effective weight.
    """

    def register(product: Method) -> Method:
        _products.update(dict.fromkeys(classes, product))
        return product

    return register


def product_for(block: Block) -> Method | None:
    """The folded product of a block's class. A subclass with its own `hybrid_forward` has none."""
    for cls in type(block).__mro__:
        if cls in _products:
            computes_the_same = type(block).hybrid_forward is cls.hybrid_forward  # type: ignore[attr-defined]
            return _products[cls] if computes_the_same else None
    return None


def takes_lazy_weight(block: Block, param: Any) -> bool:
    override = vars(block).get("hybrid_forward")
    return getattr(override, "func", None) is hybrid_forward and block.weight is param


def hybrid_forward(block: Block, F: ModuleType, *inputs: Any, **params: Any) -> Any:
    if isinstance(params.get("weight"), LazyWeight):
        return _fold_or_apply(block, F, *inputs, **params)
    return type(block).hybrid_forward(block, F, *inputs, **params)


@tracing.needs_shapes
def _fold_or_apply(block: Block, F: ModuleType, *inputs: Any, weight: LazyWeight, **params: Any) -> Any:
    product = product_for(block)
    if product is not None and weight.param.has_shape and not tracing.is_sketching():
        output = product(block, F, *inputs, weight=weight, **params)
        if output is not None:
            return output
    effective = in_current_mode(weight.effective())
    return type(block).hybrid_forward(block, F, *inputs, weight=effective, **params)
