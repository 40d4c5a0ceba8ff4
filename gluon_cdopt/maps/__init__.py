"""Maps for `parametrize`. Each takes a weight as a matrix with a row for each output, and keeps its shape."""

from .blocks import LowRank, Rotation, Scale, WeightNorm

__all__ = ["LowRank", "Rotation", "Scale", "WeightNorm"]
