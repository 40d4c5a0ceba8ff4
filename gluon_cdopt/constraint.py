"""One weight's constraint: its manifold, its layout and its beta."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from . import _arrays, _checks
from ._arrays import Tensor, operators
from ._checks import Shape
from ._kernels import norm
from .errors import InfeasibleWeightError
from .manifolds import Euclidean, Manifold
from .manifolds.check import require_sound_A
from .manifolds.restoring import project_if_needed
from .transfers import Layout, Rearrangement, Transfer, build_layout, identity, per_output

ManifoldClass = Callable[..., Manifold]


class ConstraintKeywords(NamedTuple):
    """The five keywords of `constrain` and of every constrained layer, as the user gave them."""

    manifold_class: ManifoldClass = Euclidean
    penalty_param: float = 0
    weight_var_transfer: Transfer | None = None
    manifold_args: Mapping[str, Any] | None = None
    restore: bool = True


def _on_weights(method: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Any], Any]:
    return _arrays.any_array(method, "weight_shape")


def _snapshot(value: Any) -> Any:
    """A copy of a mutable argument. The user may change it before the weight's shape is known."""
    if isinstance(value, NDArray):
        return value.copy()
    if isinstance(value, (np.ndarray, list, dict)):
        return copy.deepcopy(value)
    return value


class Constraint:
    """What the constraint keywords say of one weight. After `fit`, its methods take whole weights.

    With `gates` above one, the weight is that many matrices stacked along its first axis, and each lies
    on the manifold by itself. `manifold` is the one that the user asked for. The work is done by
    `working_manifold`: the same one, or the same set written for the transposed matrix, where that
    spares `layout` from transposing.
    """

    weight_shape: Shape = ()
    restore = True  # Released pickles do not say.
    manifold: Manifold
    working_manifold: Manifold
    layout: Layout

    def __init__(
        self,
        manifold_class: ManifoldClass = Euclidean,
        beta: float = 0,
        transfer: Transfer = per_output,
        manifold_args: Mapping[str, Any] | None = None,
        gates: int = 1,
        restore: bool = True,
    ) -> None:
        is_other_class = isinstance(manifold_class, type) and not issubclass(manifold_class, Manifold)
        if is_other_class or not callable(manifold_class):
            raise TypeError(
                "manifold_class must be a Manifold class, such as gluon_cdopt.manifolds.Stiefel, "
                f"not an instance or a name; got {manifold_class!r}"
            )
        if not callable(transfer):
            raise TypeError(f"weight_var_transfer must be a function of the shape, got {transfer!r}")
        if not (manifold_args is None or isinstance(manifold_args, Mapping)):
            raise TypeError(f"manifold_args must be a dict or None, got {manifold_args!r}")
        self.manifold_class = manifold_class
        self.transfer = transfer
        self.gates = gates
        self.manifold_args = {name: _snapshot(value) for name, value in (manifold_args or {}).items()}
        self.beta = _checks.number("penalty_param", beta, allow_zero=True)
        self.restore = _checks.flag("restore", restore)
        self.name = getattr(manifold_class, "__name__", repr(manifold_class))
        self.is_free = manifold_class is Euclidean
        signature = inspect.signature(manifold_class)
        try:
            signature.bind((), **self.manifold_args)
        except TypeError as error:
            accepted = list(signature.parameters)[1:] or "none"
            raise TypeError(f"manifold_args do not fit {self.name}: {error}. It takes {accepted}") from None

    def __repr__(self) -> str:
        if not self.weight_shape:
            return self.name
        return repr(self.manifold) if self.gates == 1 else f"{self.gates} x {self.manifold!r}"

    def same_manifold(self, other: Constraint) -> bool:
        def plain(value: Any) -> Any:
            return value.asnumpy() if isinstance(value, NDArray) else value

        ours, theirs = self.manifold_args, other.manifold_args
        return (
            self.manifold_class == other.manifold_class
            and ours.keys() == theirs.keys()
            and all(np.array_equal(plain(ours[key]), plain(theirs[key])) for key in ours)
        )

    def fit(self, weight_shape: Shape, dtype: Any) -> None:
        """Build the manifold and the layout for a weight of this shape."""
        layout = build_layout(self.transfer, (weight_shape[0] // self.gates, *weight_shape[1:]))
        if isinstance(layout, Rearrangement) and self._needs_transposing(layout, dtype):
            layout = dataclasses.replace(layout, transposed=True)
        self.manifold = self.working_manifold = self._build(layout.var_shape)
        require_sound_A(self.manifold, dtype)
        for_transpose = self.manifold.for_transpose()
        if for_transpose is not None and isinstance(layout, Rearrangement) and layout.transposed:
            self.working_manifold = for_transpose
            layout = dataclasses.replace(layout, transposed=False)
        self.layout = layout
        self.weight_shape = weight_shape

    def layout_note(self, weight_shape: Shape) -> str:
        """A sentence for an error, where the user may have meant a stack of matrices."""
        if len(weight_shape) < 3 or self.transfer is identity:
            return ""
        function = getattr(self.transfer, "func", self.transfer)  # It may be a `functools.partial`.
        name = getattr(function, "__name__", repr(self.transfer))
        seen = f" as one variable of shape {self.manifold.var_shape}" if self.weight_shape else ""
        return (
            f". The layout {name} read this {tuple(weight_shape)} weight{seen}. For a stack of matrices, "
            "pass weight_var_transfer=gluon_cdopt.transfers.identity"
        )

    def _build(self, var_shape: Shape) -> Manifold:
        manifold = self.manifold_class(var_shape, **self.manifold_args)
        if not isinstance(manifold, Manifold):
            raise TypeError(f"manifold_class must build a Manifold, but it returned {manifold!r}")
        return manifold

    def _needs_transposing(self, layout: Rearrangement, dtype: Any) -> bool:
        """Whether `layout` is a wide default, where the manifold needs a tall variable."""
        tall = getattr(self.manifold_class, "tall", None)
        if tall is False or not layout.orientable or layout.var_shape[0] > layout.var_shape[1]:
            return False
        if tall is None:  # The manifold does not say.
            return not self._has_feasible_point(layout.var_shape, dtype)
        return True

    def _has_feasible_point(self, var_shape: Shape, dtype: Any) -> bool:
        probe = np.random.RandomState(0).standard_normal(var_shape)
        try:
            self._build(var_shape).project((probe / np.linalg.norm(probe)).astype(dtype))
        except ValueError:
            return False
        return True

    @property
    def is_reshape(self) -> bool:
        """Whether each gate's variable is its entries in the order in which they are stored."""
        return isinstance(self.layout, Rearrangement) and not (self.layout.axes or self.layout.transposed)

    @property
    def is_row_wise(self) -> bool:
        """Whether each row of a table is constrained by itself."""
        manifold = self.working_manifold
        is_table = self.is_reshape and manifold.var_shape == self.weight_shape and len(self.weight_shape) == 2
        return is_table and manifold.any_batch and manifold.block_axes == 1

    def for_rows(self, count: int) -> Manifold:
        """The manifold of `count` rows of a row-wise table, or with -1 of any number."""
        return self.working_manifold._batch_of(count, self.weight_shape[1:])

    @property
    def can_stack(self) -> bool:
        return self.is_reshape and self.working_manifold.any_batch

    def matches(self, other: Constraint) -> bool:
        return self.transfer == other.transfer and self.gates == other.gates and self.same_manifold(other)

    def for_stack(self, count: int) -> Manifold:
        """The manifold of `count` weights whose constraints match this one, which `can_stack`."""
        return self.working_manifold._batch_of(count * self.gates, self.working_manifold.var_shape)

    def variables(self, weight: Tensor) -> list[Tensor]:
        """The working manifold's variable for each gate."""
        blocks = [weight] if self.gates == 1 else operators(weight).split(weight, self.gates, axis=0)
        return [self.layout.weight_to_var(block) for block in blocks]

    def weight(self, variables: list[Tensor]) -> Tensor:
        blocks = [self.layout.var_to_weight(variable) for variable in variables]
        return blocks[0] if self.gates == 1 else operators(blocks[0]).concat(*blocks, dim=0)

    @_on_weights
    def A(self, weight: Tensor) -> Tensor:
        return self.weight([self.working_manifold.A(X) for X in self.variables(weight)])

    @_on_weights
    def C(self, weight: Tensor) -> Tensor:
        residuals = [self.working_manifold.C(X) for X in self.variables(weight)]
        return residuals[0] if self.gates == 1 else operators(weight).stack(*residuals)

    @_on_weights
    def project(self, weight: NDArray) -> NDArray:
        return self.weight([self.working_manifold.project(X) for X in self.variables(weight)])

    def violation(self, weight: NDArray) -> float:
        with mx.autograd.pause():
            return norm(self.C(weight))

    def effective_violation(self, weight: NDArray) -> float:
        with mx.autograd.pause():
            return self.violation(self.A(weight))

    def squared_violation(self, weight: Tensor) -> Tensor:
        """``||C(weight)||_F^2`` with shape ``(1,)``, differentiable."""
        first, *others = map(self.working_manifold.squared_violation, self.variables(weight))
        return sum(others, first).reshape((1,))

    def project_if_needed(self, weight: NDArray, tolerance: float) -> NDArray:
        """`weight` itself if it is within `tolerance`, and otherwise its projection."""
        variables = self.variables(weight)
        tolerance_per_gate = tolerance / self.gates**0.5
        points = [project_if_needed(self.working_manifold, X, tolerance_per_gate) for X in variables]
        if all(point is X for point, X in zip(points, variables)):
            return weight
        return self.weight(points)

    def start_from(self, drawn: NDArray) -> tuple[NDArray, list[str]]:
        """Project what an initializer drew. Zeros that have no projection are drawn again, and are listed."""
        points, redrawn = [], []
        for X in self.variables(drawn):
            try:
                points.append(self.working_manifold.start_from(X))
            except InfeasibleWeightError:
                is_zero = ~self._blocks(X).any(axis=1)
                if not is_zero.any():
                    raise
                points.append(self._with_random_blocks(X, is_zero))
                redrawn.append(self._name_blocks(is_zero))
        return self.weight(points), redrawn

    def _blocks(self, X: NDArray) -> np.ndarray:
        """A variable in NumPy, with one row for each block that is constrained by itself."""
        return X.asnumpy().reshape(-1, self.working_manifold.block_size)

    def _with_random_blocks(self, X: NDArray, is_chosen: np.ndarray) -> NDArray:
        random = self.working_manifold.Init_point(dtype=X.dtype, ctx=X.context)
        mixed = np.where(is_chosen[:, None], self._blocks(random), self._blocks(X)).reshape(X.shape)
        return self.working_manifold.project(_arrays.from_numpy(mixed, ctx=X.context))

    def _name_blocks(self, is_chosen: np.ndarray) -> str:
        if is_chosen.size == 1:
            return "a gate" if self.gates > 1 else "the whole weight"
        kind = "rows" if self.working_manifold.block_axes == 1 else "blocks"
        indices = np.array2string(np.flatnonzero(is_chosen), threshold=10, separator=", ")
        return f"{is_chosen.sum()} of its {is_chosen.size} {kind}, {indices}"

    def project_effective(self, weight: NDArray) -> NDArray:
        """The projection of ``A(weight)``: the feasible weight that computes most nearly the same."""
        projected = self.project(self.A(weight))
        if relative_distance(weight, projected) <= 0.01:
            return projected
        # Far enough out, A flips signs, and may land on another part of the manifold by accident.
        nearest = self.project(weight)
        if norm(weight - nearest) < 0.9 * norm(weight - projected):
            return nearest
        return projected


def relative_distance(point: NDArray, reference: NDArray) -> float:
    """The distance between the two, as a share of the norm of `reference`."""
    distance, size = norm(point - reference), norm(reference)
    if size == 0:
        return math.inf if distance else 0.0
    return distance / size
