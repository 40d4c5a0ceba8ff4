"""The one mechanism: a parameter that carries its constraint, and reads as ``A(W)`` in a forward pass.

`base` has what the parameter carries, and `upkeep` decides when its weight is projected. Each other
file overrides those methods of Gluon's `Parameter` that do one job.
"""

from __future__ import annotations

from mxnet.gluon import Parameter

from ...constraint import Constraint
from .. import patches
from .base import (
    forget_variable,
    has_shape,
    is_constrained,
    is_kept_feasible,
    is_plain,
    raw_array,
    require_data,
)
from .constraining import Constraining
from .initializing import Initializing
from .reading import Reading
from .saving import Saving

__all__ = [
    "ManifoldParameter",
    "forget_variable",
    "has_shape",
    "is_constrained",
    "is_plain",
    "is_kept_feasible",
    "raw_array",
    "require_adoptable",
    "require_data",
]


class ManifoldParameter(Reading, Initializing, Constraining, Saving):
    """A Gluon parameter with a constraint, which is Euclidean until `impose` sets another.

    It also mends what stock parameters get wrong in copies and after ``npx.set_np()``, so the biases
    beside a constrained weight are of this class too.
    """

    @classmethod
    def adopt(cls, param: Parameter) -> ManifoldParameter:
        """Change the class of a stock parameter in place, so that all who share it see the change."""
        require_adoptable(param)
        if type(param) is Parameter:
            patches.install()
            param.__class__ = cls
            param._constraint = Constraint()
            param._start_caches()
        return param


def require_adoptable(param: Parameter) -> None:
    if type(param) not in (Parameter, ManifoldParameter) or param._stype != "default":
        raise TypeError(f"{param.name} must be an ordinary dense Parameter, got {param!r}")
