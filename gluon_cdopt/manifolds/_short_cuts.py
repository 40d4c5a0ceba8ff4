"""Which of its parent's short cuts a subclass of a manifold may inherit.

A short cut is a faster way to a result that `Manifold` can also get from `C` and `A`. It is right only
for the formulas that it was written for. `Stiefel.restore`, for one, never calls `C`: it knows that the
constraint is ``X'X = I``. So a subclass that overrides `C` must get the general `Manifold.restore` back.
"""

from __future__ import annotations

import math
from typing import Any

_FORMULAS = ("C", "A", "_gram")
_PROJECTION = ("project", "closed_form_projection")
_TRAINING_STEP = ("riemannian_gradient", "cap_step", "restore", "retract")

# Each short cut, and the methods that it assumes are unchanged.
_ASSUMPTIONS = {
    "fold": _FORMULAS,
    "squared_violation": _FORMULAS,
    "restore": _FORMULAS,
    "has_constant_norm": _FORMULAS,
    "retract": (*_FORMULAS, "cap_step", "restore"),
    # These two hand the methods a stack of variables, or a transposed one, which an override may not expect.
    "any_batch": (*_FORMULAS, *_PROJECTION, *_TRAINING_STEP),
    "for_transpose": (
        *_FORMULAS,
        *_PROJECTION,
        *_TRAINING_STEP,
        "Init_point",
        "start_from",
        "squared_violation",
        "fold",
    ),
}


def drop_outdated_short_cuts(cls: type, root: Any) -> None:
    """Give `cls` the general version, from `root`, of each short cut whose assumptions it overrides."""
    outdated = [name for name in _ASSUMPTIONS if _is_outdated(cls, name)]
    for name in outdated:
        provider: Any = cls.__mro__[int(inheritance_depth(cls, name))]
        # An abstract base with no C of its own wrote its short cuts for the subclasses that supply one.
        is_abstract = getattr(provider, "C", None) is root.C
        source = provider if is_abstract else root
        setattr(cls, name, vars(source)[name])


def _is_outdated(cls: type, short_cut: str) -> bool:
    """Whether something that the short cut assumes is overridden below the class that defines it."""
    depth = inheritance_depth(cls, short_cut)
    return any(inheritance_depth(cls, assumed) < depth for assumed in _ASSUMPTIONS[short_cut])


def inheritance_depth(cls: type, name: str) -> float:
    """How far up `cls` finds the attribute `name`: 0 in itself, 1 in its parent, and infinity if nowhere."""
    for depth, base in enumerate(cls.__mro__):
        if name in vars(base):
            return depth
    return math.inf
