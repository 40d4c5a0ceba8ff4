"""Maps for `parametrize`, and the adapter that it returns.

Each map takes a weight as a matrix with a row for each output, and keeps its shape.
"""

from .adapter import Adapter
from .blocks import LowRank, Rotation, Scale, WeightNorm

__all__ = ["Adapter", "LowRank", "Rotation", "Scale", "WeightNorm"]
