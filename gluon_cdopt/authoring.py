"""What our layers are written with, for writing yours. `docs/layers.md` has an example."""

from ._arrays import Tensor, in_current_mode, legacy
from ._checks import Shape
from ._gluon.copying import Layer
from ._gluon.parameter import is_constrained
from ._gluon.tracing import describe, needs_shapes
from .nn._inputs import check_input, floating

__all__ = [
    "Layer",
    "Shape",
    "Tensor",
    "check_input",
    "describe",
    "floating",
    "in_current_mode",
    "is_constrained",
    "legacy",
    "needs_shapes",
]
