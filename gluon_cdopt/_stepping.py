"""What follows the optimizer's update: capping each constrained weight's step, and restoring the weight.

Weights are handled in *parts*: a stack of small ones, one large one, or the rows of a table that a batch
touched. All parts share one blocking read. Only a part that the quick way fails takes the careful way.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from . import _kernels, _reads
from ._gluon.parameter import ManifoldParameter
from ._gluon.updater import set_rows
from ._kernels import norm
from ._reads import Task, as_task
from .errors import InfeasibleWeightError
from .manifolds import Manifold
from .manifolds.base import MAX_CORRECTION

MAX_STEP_HALVINGS = 8
# What rounding may hide of a step's squared length, when it is taken from products of whole weights.
LENGTH_MARGIN = 1e-4


class RoundingError(InfeasibleWeightError):
    """Even the projection breaks the tolerance."""


class Part:
    """One weight, as its manifold's variable for each gate."""

    def __init__(self, params: list[ManifoldParameter], weight: NDArray) -> None:
        self.params, self.weight, self.constraint = params, weight, params[0].constraint
        self.manifold = self.constraint.working_manifold
        self.share = self.constraint.gates**-0.5  # Of the tolerance, for each member of a variable.

    def gather(self, keep: bool = False) -> list[NDArray]:
        """The variables. To `keep` them through an update, they must not be views of the weight."""
        return self.constraint.variables(self.weight.copy() if keep else self.weight)

    def scatter(self, variables: list[NDArray]) -> None:
        self.constraint.weight(variables).copyto(self.weight)

    def pieces(self, variable: NDArray) -> list[tuple[ManifoldParameter, Manifold, NDArray]]:
        """A variable as the careful way takes it."""
        return [(self.params[0], self.manifold, variable)]


class Stack(Part):
    """Small weights with equal constraints, as one variable."""

    def __init__(self, params: list[ManifoldParameter], weight: NDArray) -> None:
        super().__init__(params, weight)
        self.single = self.manifold
        self.manifold = self.constraint.for_stack(len(params))
        self.weight = weight.reshape(self.manifold.var_shape)

    def gather(self, keep: bool = False) -> list[NDArray]:
        return [self.weight.copy() if keep else self.weight]

    def scatter(self, variables: list[NDArray]) -> None:
        variables[0].copyto(self.weight)

    def pieces(self, variable: NDArray) -> list[tuple[ManifoldParameter, Manifold, NDArray]]:
        gates = self.constraint.gates
        return [(self.params[i // gates], self.single, variable[i]) for i in range(len(variable))]


class Rows(Part):
    """Some rows of a row-wise table."""

    def __init__(self, params: list[ManifoldParameter], weight: NDArray, indices: NDArray) -> None:
        super().__init__(params, weight)
        self.indices, self.manifold = indices, self.constraint.for_rows(len(indices))
        self.share = self.constraint.weight_shape[0] ** -0.5

    def gather(self, keep: bool = False) -> list[NDArray]:
        return [self.weight.take(self.indices)]

    def scatter(self, variables: list[NDArray]) -> None:
        set_rows(self.weight, self.indices, variables[0])


@contextlib.contextmanager
def guarded(parts: list[Part], max_step: float, tolerance: float) -> Iterator[None]:
    """Cap and restore, in place, the steps that the parts take inside. Any exception undoes them."""
    before = [part.gather(keep=True) for part in parts]
    try:
        yield
        _finish_steps(parts, before, max_step, tolerance)
    except BaseException:  # A notebook's stop button too.
        for part, variables in zip(parts, before):
            part.scatter(variables)
        raise


def _finish_steps(parts: list[Part], before: list[list[NDArray]], max_step: float, tolerance: float) -> None:
    after = [part.gather() for part in parts]
    steps = [(part, *ends) for part, *pair in zip(parts, before, after) for ends in zip(*pair)]
    quick = _reads.run(_advance(p.manifold, old, new, max_step, tolerance * p.share) for p, old, new in steps)
    points = (
        _advance_carefully(part, old, new, max_step, tolerance * part.share) if point is None else point
        for (part, old, new), point in zip(steps, quick)
    )
    for part, variables in zip(parts, after):
        ends = [next(points) for _ in variables]
        if any(end is not variable for end, variable in zip(ends, variables)):
            part.scatter(ends)


def _advance(manifold: Manifold, old: NDArray, new: NDArray, max_step: float, tolerance: float) -> Task:
    is_one_long_step = type(manifold).cap_step is Manifold.cap_step and manifold._block_size == new.size
    if is_one_long_step and new.size > _kernels.MAX_BLIND_CAP and max_step**2 > 2 * LENGTH_MARGIN:
        # Three products show that the step fits, where cutting it takes five slow passes.
        fits = []

        def check(products: np.ndarray) -> bool:
            size, overlap, end = map(float, products.ravel())
            fits.append(size - 2 * overlap + end <= (max_step**2 - LENGTH_MARGIN) * size)
            return fits[0]

        products = _kernels.products(old, new)
        point = yield from _reads.provided(check, products, as_task(manifold.restore(new, tolerance)))
        if fits[0]:
            return point
    return (yield from as_task(manifold.restore(manifold.cap_step(old, new, max_step), tolerance)))


def _advance_carefully(part: Part, old: NDArray, new: NDArray, max_step: float, tolerance: float) -> NDArray:
    ends = []
    for (param, manifold, start), (_, _, end) in zip(part.pieces(old), part.pieces(new)):
        with _naming(param):
            ends.append(_shorten_until_feasible(param, manifold, start, end, max_step, tolerance))
    return mx.nd.stack(*ends).reshape(new.shape)


def _shorten_until_feasible(
    param: ManifoldParameter,
    manifold: Manifold,
    old: NDArray,
    new: NDArray,
    max_step: float,
    tolerance: float,
) -> NDArray:
    start = _restored(manifold, old, tolerance)  # The weight may have been written to in place.
    if not np.isfinite(new.asnumpy()).all():
        raise FloatingPointError(
            f"the optimizer's step makes the weight {param.name} infinite or NaN, so the constrained "
            "weights were put back. Training has diverged: resume from a checkpoint, at a lower learning rate"
        )
    wide = old.astype("float64")
    step = (manifold.cap_step(wide, new.astype("float64"), max_step) - wide).astype(old.dtype)
    cause = ""
    for _ in range(MAX_STEP_HALVINGS):
        try:
            point = _restored(manifold, start + step, tolerance)
            distance = norm(point - start)
            if distance <= 2 * norm(step) + MAX_CORRECTION / 2 * norm(start):
                return point
            cause = f"the nearest feasible point found is {distance:.3g} away. Lower the learning rate"
        except RoundingError as error:
            cause = str(error)
            param.warn("stuck", f"is stuck, with its steps shortened or dropped: {cause}")
        except InfeasibleWeightError as error:
            cause = str(error)
        step = step / 2
    param.warn("stuck", f"is stuck, and even {0.5**MAX_STEP_HALVINGS:.1%} of its step was dropped: {cause}")
    return start


def _restored(manifold: Manifold, X: NDArray, tolerance: float) -> NDArray:
    """A point with ``||C(A(.))||_F <= tolerance``, by the manifold's own way or else by projection."""

    def violation(point: NDArray) -> float:
        return math.sqrt(manifold.squared_violations(point).asnumpy().max())

    (point,) = _reads.run([as_task(manifold.restore(X, tolerance))])
    if point is not None:
        return point
    point = manifold.project(X)
    remaining = violation(manifold.A(point))
    if remaining <= tolerance:
        return point
    if violation(X) < 1 and violation(manifold.A(X)) <= tolerance:
        return X  # Rounding was kinder to it than to its projection.
    raise RoundingError(
        f"rounding alone leaves ||C|| = {remaining:.3g} on {manifold!r}, above the tolerance "
        f"{tolerance:.3g}. Raise the tolerance, or use float64",
        remaining,
    )


def repair(params: list[ManifoldParameter], tolerance: float) -> bool:
    """Bring weights that start anywhere onto their manifolds, all or none. Returns whether any moved."""
    parts = [Part([param], param.raw()) for param in params]
    starts = [(part, X) for part in parts for X in part.gather()]
    quick = _reads.run(as_task(part.manifold.restore(X, tolerance * part.share)) for part, X in starts)
    repaired: dict[Part, list[NDArray]] = {part: [] for part in parts}
    for (part, X), point in zip(starts, quick):
        with _naming(part.params[0]):
            repaired[part].append(
                _restored(part.manifold, X, tolerance * part.share) if point is None else point
            )
    for part, variables in repaired.items():
        part.params[0].assign(part.constraint.weight(variables).copy())
    return any(point is not X for (_, X), point in zip(starts, quick))


@contextlib.contextmanager
def _naming(param: ManifoldParameter) -> Iterator[None]:
    try:
        yield
    except InfeasibleWeightError as error:
        raise InfeasibleWeightError(f"cannot keep {param.name} feasible: {error}", error.violation) from None
