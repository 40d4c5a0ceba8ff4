"""The private names that pickles from released versions use."""

import sys
import types

from . import _arrays, constraint, transfers
from .nn import basic, fourier

sys.modules[f"{__package__}._constant"] = _arrays
sys.modules[f"{__package__}._layout"] = transfers
# A constraint's keywords, which `ManifoldParameter.__setstate__` turns into a `Constraint`.
vars(constraint)["Recipe"] = types.SimpleNamespace
vars(basic)["HalfFourier"] = fourier.HalfFourier
