"""What Gluon's layers keep private: their settings, hooks and children, and which parameters they hold."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mxnet.gluon import Block
from mxnet.ndarray import NDArray

from .._gluon import deconvolution
from .._gluon.overrides import Override
from .._gluon.parameter import ManifoldParameter, raw_array

_RUNS_A_BLOCK = ("forward", "hybrid_forward", "__call__", "__getattribute__")


def setting(layer: Block, name: str) -> Any:
    """What a stock layer has kept of an argument, such as an activation's "alpha" or "act_type"."""
    return getattr(layer, f"_{name}")


def children(block: Block) -> dict[str, Block]:
    return block._children


def has_hooks(block: Block) -> bool:
    return bool(block._forward_hooks or block._forward_pre_hooks)


def overrides(block: Block, base: type) -> list[str]:
    """The methods that may take part in the forward pass of `base`, and that `block` replaces."""

    def takes_part(name: str) -> bool:
        is_helper = name.startswith("_") and not name.endswith("__") and name != "_alias"
        member = getattr(base, name, None)
        return name in _RUNS_A_BLOCK or (is_helper and (callable(member) or isinstance(member, property)))

    ours = (Override, deconvolution._SafeForward)
    own = [name for name, value in vars(block).items() if not isinstance(value, ours)]
    inherited = [name for cls in type(block).__mro__ if cls not in base.__mro__ for name in vars(cls)]
    return sorted(set(filter(takes_part, own + inherited)))


def replace_parameters(layer: Block, old: Iterable[str], new: str, values: NDArray) -> None:
    """Give `layer` one parameter with `values`, in place of those whose attributes are named in `old`."""
    for name in old:
        last = layer._reg_params.pop(name)
        del layer.params._params[last.name]
        delattr(layer, name)
    # Layers that shared the old parameters must share the new one, whichever of them comes first.
    sharers = [layer.params]
    while sharers[-1]._shared is not None:
        sharers.append(sharers[-1]._shared)
    for params in reversed(sharers):
        param = ManifoldParameter.adopt(params.get(new, shape=values.shape, dtype=values.dtype))
    if raw_array(param) is None:
        param._init_impl(values, last.list_ctx())
    setattr(layer, new, param)
