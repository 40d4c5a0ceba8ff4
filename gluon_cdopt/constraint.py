"""One weight's constraint: its manifold and its layout."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from . import _ops
from ._checks import Shape
from ._layout import Layout, Rearrangement, Transfer, build_layout
from ._ops import Tensor, norm, operators
from .errors import InfeasibleWeightError
from .manifolds import Euclidean, Manifold
from .transfers import per_output

ManifoldClass = Callable[..., Manifold]
MAX_STEP_HALVINGS = 8


def _on_weights(method: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Any], Any]:
    return _ops.any_array(method, "weight_shape")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A constraint before the weight's shape is known.

    With `gates` above one, the weight is that many blocks stacked along its first axis, and each
    lies on the manifold by itself.
    """

    manifold_class: ManifoldClass = Euclidean
    transfer: Transfer = per_output
    manifold_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    gates: int = 1

    def __post_init__(self) -> None:
        is_other_class = isinstance(self.manifold_class, type) and not issubclass(
            self.manifold_class, Manifold
        )
        if is_other_class or not callable(self.manifold_class):
            raise TypeError(
                "manifold_class must be a Manifold class, such as gluon_cdopt.manifolds.Stiefel, "
                f"not an instance or a name; got {self.manifold_class!r}"
            )
        if not callable(self.transfer):
            raise TypeError(f"weight_var_transfer must be a function of the shape, got {self.transfer!r}")
        if not isinstance(self.manifold_args, Mapping):
            raise TypeError(f"manifold_args must be a dict or None, got {self.manifold_args!r}")
        signature = inspect.signature(self.manifold_class)
        try:
            signature.bind((), **self.manifold_args)
        except TypeError as error:
            accepted = list(signature.parameters)[1:] or "none"
            raise TypeError(f"manifold_args do not fit {self.name}: {error}. It takes {accepted}") from None

    @property
    def name(self) -> str:
        return getattr(self.manifold_class, "__name__", repr(self.manifold_class))

    @property
    def is_free(self) -> bool:
        return self.manifold_class is Euclidean

    def same_manifold(self, other: Recipe) -> bool:
        def plain(value: Any) -> Any:
            return value.asnumpy() if isinstance(value, NDArray) else value

        ours, theirs = self.manifold_args, other.manifold_args
        return (
            self.manifold_class == other.manifold_class
            and ours.keys() == theirs.keys()
            and all(np.array_equal(plain(ours[key]), plain(theirs[key])) for key in ours)
        )

    def _manifold(self, var_shape: Shape) -> Manifold:
        manifold = self.manifold_class(var_shape, **self.manifold_args)
        if not isinstance(manifold, Manifold):
            raise TypeError(f"manifold_class must build a Manifold, but it returned {manifold!r}")
        return manifold

    def fit(self, block_shape: Shape, dtype: Any) -> tuple[Manifold, Layout]:
        """Build the manifold, turning a wide default layout if the manifold needs a tall one."""
        layout = build_layout(self.transfer, block_shape)
        tall = getattr(self.manifold_class, "tall", None)
        can_turn = isinstance(layout, Rearrangement) and layout.orientable
        if tall is False or not can_turn or layout.var_shape[0] > layout.var_shape[1]:
            return self._manifold(layout.var_shape), layout
        if tall is None:
            try:
                manifold = self._manifold(layout.var_shape)
                probe = np.random.RandomState(0).standard_normal(layout.var_shape)
                manifold.project((probe / np.linalg.norm(probe)).astype(dtype))
                return manifold, layout
            except ValueError:
                pass
        layout = dataclasses.replace(layout, transposed=True)  # type: ignore[type-var]
        return self._manifold(layout.var_shape), layout


class Constraint:
    """A recipe fitted to a weight's shape. Its methods take and return whole weights.

    `manifold` is the one that the user asked for. The work is done by `working_manifold` on
    `layout`, which differ from it only in skipping a transposition.
    """

    def __init__(self, recipe: Recipe, weight_shape: Shape, dtype: Any) -> None:
        self.weight_shape = weight_shape
        self.gates = recipe.gates
        self.manifold, self.layout = recipe.fit((weight_shape[0] // self.gates, *weight_shape[1:]), dtype)
        self.working_manifold = self.manifold
        twin = self.manifold._for_transpose()
        if twin is not None and isinstance(self.layout, Rearrangement) and self.layout.transposed:
            self.working_manifold, self.layout = twin, dataclasses.replace(self.layout, transposed=False)

    def __repr__(self) -> str:
        return repr(self.manifold) if self.gates == 1 else f"{self.gates} x {self.manifold!r}"

    def variables(self, weight: Tensor) -> list[Tensor]:
        """The working manifold's variable for each gate."""
        blocks = [weight] if self.gates == 1 else operators(weight).split(weight, self.gates, axis=0)
        return [self.layout.weight_to_var(block) for block in blocks]

    def _weight(self, variables: list[Tensor]) -> Tensor:
        blocks = [self.layout.var_to_weight(variable) for variable in variables]
        return blocks[0] if self.gates == 1 else operators(blocks[0]).concat(*blocks, dim=0)

    @_on_weights
    def A(self, weight: Tensor) -> Tensor:
        return self._weight([self.working_manifold.A(X) for X in self.variables(weight)])

    @_on_weights
    def C(self, weight: Tensor) -> Tensor:
        residuals = [self.working_manifold.C(X) for X in self.variables(weight)]
        return residuals[0] if self.gates == 1 else operators(weight).stack(*residuals)

    @_on_weights
    def project(self, weight: NDArray) -> NDArray:
        return self._weight([self.working_manifold.project(X) for X in self.variables(weight)])

    def violation(self, weight: NDArray) -> float:
        with mx.autograd.pause():
            return norm(self.C(weight))

    def squared_violation(self, weight: NDArray) -> NDArray:
        """``||C(weight)||_F^2`` with shape ``(1,)``, differentiable."""
        first, *others = map(self.working_manifold._squared_violation, self.variables(weight))
        return sum(others, first).reshape((1,))

    def start_from(self, drawn: NDArray) -> NDArray:
        """The projection of freshly drawn values; a random point if they are degenerate, as zeros are."""
        manifold, points = self.working_manifold, []
        for X in self.variables(drawn):
            try:
                points.append(manifold.Init_point(X))
            except InfeasibleWeightError:
                points.append(_ops.legacy(manifold.Init_point(dtype=X.dtype, ctx=X.context)))
        return self._weight(points)

    def settle(self, weight: NDArray) -> tuple[NDArray, float]:
        """The projected weight, and its distance from the effective weight relative to its norm."""
        effective = self.A(weight)
        # Far enough out, A flips signs and may land on the manifold by accident.
        flipped = np.vdot(weight.asnumpy(), effective.asnumpy()) < 0
        projected = self.project(weight if flipped else effective)
        distance = norm(projected - effective)
        return projected, distance / norm(projected) if distance else 0.0

    def restore(self, weight: NDArray, tolerance: float) -> None:
        """Move `weight`, in place and only if needed, until ``||C(A(weight))||_F <= tolerance``."""
        share = tolerance / math.sqrt(self.gates)
        variables = self.variables(weight)
        self._write(weight, variables, [self.working_manifold._restore(X, share) for X in variables])

    def finish_step(self, previous: NDArray, weight: NDArray, max_step: float, tolerance: float) -> None:
        """Cap the optimizer's step from `previous` to `weight`, then restore `weight`, in place."""
        share = tolerance / math.sqrt(self.gates)
        variables = self.variables(weight)
        pairs = zip(self.variables(previous), variables)
        self._write(weight, variables, [self._advance(old, new, max_step, share) for old, new in pairs])

    def _advance(self, old: NDArray, new: NDArray, max_step: float, tolerance: float) -> NDArray:
        manifold = self.working_manifold
        point = manifold._cap_step(old, new, max_step)
        for _ in range(MAX_STEP_HALVINGS):
            try:
                return manifold._restore(point, tolerance)
            except InfeasibleWeightError:
                point = (old + point) / 2
        return manifold._restore(old, tolerance)

    def _write(self, weight: NDArray, before: list[NDArray], after: list[NDArray]) -> None:
        if any(old is not new for old, new in zip(before, after)):
            self._weight(after).copyto(weight)
