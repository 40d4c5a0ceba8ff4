"""Applying `A` to a layer's output instead of its weight, where a cost model says that is cheaper."""

from __future__ import annotations

import math
from collections.abc import Callable

from .._gluon.parameter import ManifoldParameter
from .._layout import Rearrangement
from .._ops import Tensor, legacy, operators, times, trained_linear
from ..manifolds import Manifold, Oblique, Sphere, Stiefel
from ..transfers import row_major

# An elementwise pass over one entry takes as long as this many multiply-adds inside a matrix product.
ELEMENTWISE_COST = 40


def manifold_of_rows(param: ManifoldParameter) -> Manifold | None:
    """The working manifold, if its variable is the weight itself with one row per output."""
    if not (param.is_constrained and param.has_shape):
        return None
    layout = param.constraint.layout
    rows = (param.shape[0], math.prod(param.shape[1:]))
    is_plain = isinstance(layout, Rearrangement) and not layout.axes and not layout.transposed
    return param.constraint.working_manifold if is_plain and layout.var_shape == rows else None


def _is_on_sphere(param: ManifoldParameter) -> bool:
    is_known = param.is_constrained and param.has_shape
    return (
        is_known
        and param.recipe.manifold_class is Sphere
        and isinstance(param.constraint.layout, Rearrangement)
    )


def folded(
    param: ManifoldParameter, weight: Tensor, product: Callable[[Tensor], Tensor], rows: int
) -> Tensor:
    """``product(A(weight))``, for a linear `product` whose output ``k`` reads only ``weight[k]``.

    `product` returns a matrix with about `rows` rows and one column per output.
    """
    F = operators(weight)
    manifold = param.constraint.working_manifold if _is_on_sphere(param) else manifold_of_rows(param)
    if manifold is not None:
        units, width = param.shape[0], math.prod(param.shape[1:])
        matrix = weight if len(param.shape) == 2 else weight.reshape((units, width))
        if type(manifold) in (Sphere, Oblique) and rows < width:
            factors = manifold._factors(matrix)  # type: ignore[attr-defined]
            return F.broadcast_mul(product(weight), factors.reshape((1, -1)))
        if isinstance(manifold, Stiefel) and manifold._is_built_in:
            strategy = _cheapest_for_stiefel(rows, units, width, manifold._by_rows)
            if strategy == "gram":
                return trained_linear(product(weight), manifold._mixer(matrix), (units, units))
            if strategy == "gram-free":
                raw = product(weight)
                back = times(-0.5 * raw, matrix, rows, width)
                return F.elemwise_add(1.5 * raw, trained_linear(back, matrix, (units, width)))
    return product(legacy(param.effective(weight)))


def mixer_of_runs(param: ManifoldParameter, weight: Tensor) -> Tensor | None:
    """The symmetric `M`, if `A` multiplies each run of ``len(weight)`` consecutive entries by it.

    That is what Stiefel does in a tall row-major layout, so a layer can apply `M` to its input instead.
    """
    if not param.is_constrained:
        return None
    manifold, layout = param.constraint.working_manifold, param.constraint.layout
    is_stiefel = isinstance(manifold, Stiefel) and manifold._is_built_in and not manifold._by_rows
    if is_stiefel and isinstance(layout, Rearrangement) and layout == row_major(param.shape):
        return None if layout.transposed else manifold._mixer(layout.weight_to_var(weight))  # type: ignore[attr-defined]
    return None


def _cheapest_for_stiefel(rows: int, units: int, width: int, by_rows: bool) -> str:
    """Compare the multiply-adds that each form of ``h A(W)'`` adds to a forward and backward pass."""
    size, small = units * width, min(units, width)
    gram = 2 * size * small + ELEMENTWISE_COST * (size + 8 * small**2)
    costs = {
        "weight": gram + 3 * size * small,
        "gram-free": 6 * rows * size + ELEMENTWISE_COST * (2 * size + 6 * rows * units),
    }
    if by_rows:
        costs["gram"] = gram + 3 * rows * units**2
    return min(costs, key=costs.__getitem__)
