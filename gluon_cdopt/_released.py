"""Where to find the private names that pickles from earlier releases use."""

from __future__ import annotations

import sys
import types
from typing import Any

from . import _arrays, constraint, transfers
from ._gluon import folding, overrides
from .maps import released as released_maps
from .nn import basic, fourier
from .training import converting, trainer, updater


def _old_module(name: str, **members: Any) -> None:
    module = types.ModuleType(f"{__package__}.{name}")
    vars(module).update(members)
    sys.modules[module.__name__] = module


# 0.1.0 and 0.2.0
sys.modules[f"{__package__}._constant"] = _arrays
sys.modules[f"{__package__}._layout"] = transfers
sys.modules[f"{__package__}.trainer"] = trainer
# How a trainer had grouped its weights, which it works out again.
_old_module("_gluon.stacks", Bundle=types.SimpleNamespace)
# A constraint's keywords, which an unpickled parameter turns into a `Constraint`.
vars(constraint)["Recipe"] = types.SimpleNamespace
vars(basic)["HalfFourier"] = fourier.HalfFourier

# 0.3.0
_old_module("_gluon.mapping", __getattr__=released_maps.find_name)
sys.modules[f"{__package__}._gluon.updater"] = updater
_old_module("_gluon.trainer", _blank=converting.empty_trainer)
_old_module(
    "_gluon.stand_ins",
    StandIn=overrides.Override,
    describe=overrides.describe,
    forward=overrides.forward,
    hybrid_forward=folding.hybrid_forward,
)
