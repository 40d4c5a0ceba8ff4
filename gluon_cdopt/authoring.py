"""What our layers are written with, for writing yours. `docs/layers.md` has a whole layer.

The functions ``check_size``, ``check_number``, ``check_flag`` and ``check_float_dtype`` take the name and the
value of a constructor's argument. Each returns the value in its usual form, or raises an error that says what
would work:

>>> check_float_dtype("dtype", np.float64), check_number("floor", 1), check_flag("center", True)
('float64', 1.0, True)
>>> check_size("units", 0)
Traceback (most recent call last):
ValueError: units must be a positive integer, got 0
"""

from ._arrays import Tensor, in_current_mode, legacy
from ._checks import Shape
from ._checks import flag as check_flag
from ._checks import float_dtype as check_float_dtype
from ._checks import number as check_number
from ._checks import size as check_size
from ._gluon.copying import Layer
from ._gluon.parameter import is_constrained
from ._gluon.tracing import describe, needs_shapes
from .nn._inputs import check_input, floating
from .nn._mkldnn import safe_to_reshape

__all__ = [
    "Layer",
    "Shape",
    "Tensor",
    "check_flag",
    "check_float_dtype",
    "check_input",
    "check_number",
    "check_size",
    "describe",
    "floating",
    "in_current_mode",
    "is_constrained",
    "legacy",
    "needs_shapes",
    "safe_to_reshape",
]
