"""Applying `A` to a layer's activations instead of its weight, where its manifold offers that."""

from __future__ import annotations

import math

from .._gluon.folding import LazyWeight
from ..manifolds.base import Fold
from ..transfers import Rearrangement


def fold(weight: LazyWeight, rows: int, axis: int) -> Fold | None:
    """A function of `rows` activations that does the work of `A`, so that a layer can use the raw weight.

    With `axis` 0 it takes the outputs ``(rows, len(weight))`` of a product in which output ``k`` reads
    only ``weight[k]``. With `axis` 1 it takes the runs of ``len(weight)`` inputs that meet such runs of the
    flattened weight. The result is None where applying `A` to the weight is cheaper, or the only way.
    """
    constraint = weight.param.constraint
    layout = constraint.layout
    if not isinstance(layout, Rearrangement) or len(layout.var_shape) != 2:
        return None
    units, *rest = constraint.weight_shape
    matrix = (units, math.prod(rest)) if axis == 0 else (math.prod(rest), units)
    if constraint.is_reshape and layout.var_shape == matrix:
        return constraint.working_manifold.fold(layout.weight_to_var(weight.raw), rows, axis)
    if axis == 0:  # Where A multiplies the whole weight by one number, the layout does not matter.
        return constraint.working_manifold.fold(layout.weight_to_var(weight.raw), rows, None)
    return None
