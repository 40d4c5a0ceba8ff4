"""The private names that pickles from released versions use."""

import sys
import types

from . import _arrays, constraint, transfers
from .nn import basic, fourier
from .training import trainer

sys.modules[f"{__package__}._constant"] = _arrays
sys.modules[f"{__package__}._layout"] = transfers
sys.modules[f"{__package__}.trainer"] = trainer
# How a trainer had grouped its weights, which it works out again.
sys.modules[f"{__package__}._gluon.stacks"] = sys.modules[__name__]
Bundle = types.SimpleNamespace
# A constraint's keywords, which `ManifoldParameter.__setstate__` turns into a `Constraint`.
vars(constraint)["Recipe"] = types.SimpleNamespace
vars(basic)["HalfFourier"] = fourier.HalfFourier
