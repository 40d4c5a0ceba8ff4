"""Applying `A` to a layer's activations instead of its weight, where its manifold offers that."""

from __future__ import annotations

import math
from typing import Any

from .._arrays import Tensor, legacy
from .._gluon.parameter import Unmapped
from .._gluon.tracing import is_sketching
from ..manifolds.base import Fold
from ..transfers import Rearrangement


def effective(weight: Any) -> Tensor:
    """``A(W)`` as a legacy tensor, from what a folding `hybrid_forward` was handed."""
    return weight.param.effective(weight.raw) if isinstance(weight, Unmapped) else legacy(weight)


def fold(weight: Any, rows: int, axis: int) -> Fold | None:
    """A map of `rows` activations that stands in for `A`, so that a layer can multiply by the raw weight.

    With `axis` 0 it takes the outputs ``(rows, len(weight))`` of a product in which output ``k`` reads
    only ``weight[k]``. With `axis` 1 it takes the runs of ``len(weight)`` inputs that meet such runs of the
    flattened weight.
    """
    if not isinstance(weight, Unmapped) or is_sketching():
        return None
    constraint = weight.param.constraint
    layout, (units, *rest) = constraint.layout, constraint.weight_shape
    if not isinstance(layout, Rearrangement) or len(layout.var_shape) != 2:
        return None
    matrix = (units, math.prod(rest)) if axis == 0 else (math.prod(rest), units)
    if constraint.is_reshape and layout.var_shape == matrix:
        return constraint.working_manifold.fold(layout.weight_to_var(weight.raw), rows, axis)
    if axis == 0:  # A number, which no layout gets in the way of.
        return constraint.working_manifold.fold(layout.weight_to_var(weight.raw), rows, None)
    return None
