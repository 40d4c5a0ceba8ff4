"""The private parts of Gluon's layers that a proof must read, and that `OrthogonalConv` must change."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mxnet.gluon import Block
from mxnet.ndarray import NDArray

from .._gluon import deconvolution
from .._gluon.overrides import Override
from .._gluon.parameter import ManifoldParameter, raw_array

_METHODS_OF_A_CALL = ("forward", "hybrid_forward", "__call__", "__getattribute__")
# What this package puts on a block. They keep the block's formula.
_OUR_OVERRIDES = (Override, deconvolution._SafeForward)


def setting(layer: Block, name: str) -> Any:
    """A constructor's argument that the layer has kept, such as an activation's "alpha" or "act_type"."""
    return getattr(layer, f"_{name}")


def children(block: Block) -> dict[str, Block]:
    return block._children


def has_hooks(block: Block) -> bool:
    return bool(block._forward_hooks or block._forward_pre_hooks)


def replaced_methods(block: Block, base: type) -> list[str]:
    """The methods that may take part in the forward pass of `base`, and that `block` replaces."""
    names = {name for name, value in vars(block).items() if not isinstance(value, _OUR_OVERRIDES)}
    for cls in type(block).__mro__:
        if cls not in base.__mro__:
            names.update(vars(cls))
    return sorted(name for name in names if _may_take_part(base, name))


def _may_take_part(base: type, name: str) -> bool:
    """Whether the forward pass of `base` may use `name`. Any of its private methods is assumed to."""
    if name in _METHODS_OF_A_CALL:
        return True
    is_private = name.startswith("_") and not name.endswith("__")
    if not is_private or name == "_alias":  # Gluon uses _alias only to name a block.
        return False
    member = getattr(base, name, None)
    return callable(member) or isinstance(member, property)


def replace_parameters(layer: Block, old: Iterable[str], new: str, values: NDArray) -> None:
    """Give `layer` the parameter `new`, with `values`, in place of those whose attributes are in `old`."""
    for name in old:
        removed = layer._reg_params.pop(name)
        del layer.params._params[removed.name]
        delattr(layer, name)

    # Layers that shared the old parameters must share the new one, whichever of them gets here first.
    # So it is made in the dictionary that the others borrow from, and then looked up in each of those.
    dictionaries = [layer.params]
    while dictionaries[-1]._shared is not None:
        dictionaries.append(dictionaries[-1]._shared)
    for params in reversed(dictionaries):
        param = ManifoldParameter.adopt(params.get(new, shape=values.shape, dtype=values.dtype))

    if raw_array(param) is None:
        param._init_impl(values, removed.list_ctx())
    setattr(layer, new, param)
