"""How a stock trainer, or one of a user's class, becomes a `ManifoldTrainer`, and when it cannot."""

from __future__ import annotations

import copyreg
import functools
from collections import Counter
from typing import Any

from mxnet.gluon import Trainer


@functools.cache
def combined_class(theirs: type, ours: type) -> type:
    """A class with the methods of a user's trainer, whose calls of `super` reach ours."""
    if theirs is Trainer:
        return ours

    def reduce(trainer: Any, protocol: int) -> Any:
        return empty_trainer, (theirs, ours), trainer.__getstate__()  # Pickle cannot find this class by name.

    return type(theirs.__name__, (theirs, ours), {"__module__": theirs.__module__, "__reduce_ex__": reduce})


def empty_trainer(theirs: type, ours: type) -> Any:
    return copyreg.__newobj__(combined_class(theirs, ours))  # type: ignore[attr-defined]


def is_under_construction(trainer: Trainer) -> bool:
    """Gluon's constructor meets the parameters first, and sets this attribute last."""
    return "_params_to_init" not in vars(trainer)


def kvstore_type(trainer: Trainer) -> str:
    kvstore = trainer._kvstore_params["kvstore"]
    return str(getattr(kvstore, "type", kvstore)).lower()


def require_supported(trainer: Trainer) -> None:
    for param, count in Counter(trainer._params).items():
        if count > 1:
            raise ValueError(f"{param.name} is listed twice among the trainer's parameters. List it once")
    obstacle = _obstacle(trainer)
    if obstacle is not None:
        raise ValueError(f"{obstacle}; or train with gluon.Trainer and the penalty, under restore=False")


def _obstacle(trainer: Trainer) -> str | None:
    """Why the trainer's update would not happen once, in this process, where we can correct it."""
    lost = "updates the weights on the kvstore, where restoring them to their manifolds would be lost"
    if trainer._kvstore_params["update_on_kvstore"]:
        return f"update_on_kvstore=True {lost}. Leave it unset"
    if "async" in kvstore_type(trainer):
        return f"kvstore={kvstore_type(trainer)!r} {lost}. Use 'dist_sync'"
    if trainer._kvstore_params["kvstore"] is None and len(trainer._contexts or ()) > 1:
        return "kvstore=None would not sum the gradients of several contexts. Use 'device'"
    for param in trainer._params:
        if param._stype != "default":
            return f"the row-sparse parameter {param.name} {lost}. Give it a trainer of its own"
    if trainer._update_on_kvstore:
        return f"its trainer has already stepped, and {lost}. Build another trainer first"
    return None
