"""One weight's constraint: its manifold, its layout and its beta."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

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
from .manifolds.restoring import restored
from .transfers import Layout, Rearrangement, Transfer, build_layout, identity, per_output

ManifoldClass = Callable[..., Manifold]
# A weight counts as near its manifold if projecting moves it by no more than this share of its norm.
NEAR = 1e-2


def _on_weights(method: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Any], Any]:
    return _arrays.any_array(method, "weight_shape")


def _snapshot(value: Any) -> Any:
    """An argument that its owner can no longer change while the weight's shape is still unknown."""
    if isinstance(value, NDArray):
        return value.copy()
    return copy.deepcopy(value) if isinstance(value, (np.ndarray, list, dict)) else value


class Constraint:
    """What the constraint keywords say of one weight. After `fit`, its methods take whole weights.

    With `gates` above one, the weight is that many blocks stacked along its first axis, and each lies
    on the manifold by itself. `manifold` is the one that the user asked for. The work is done by
    `working_manifold` on `layout`, which differ from it only in skipping a transposition.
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
        self.manifold_class, self.transfer, self.gates = manifold_class, transfer, gates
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
        if isinstance(layout, Rearrangement) and self._needs_turning(layout, dtype):
            layout = dataclasses.replace(layout, transposed=True)
        self.manifold = self.working_manifold = self._build(layout.var_shape)
        require_sound_A(self.manifold, dtype)
        twin = self.manifold.for_transpose()
        if twin is not None and isinstance(layout, Rearrangement) and layout.transposed:
            self.working_manifold, layout = twin, dataclasses.replace(layout, transposed=False)
        self.layout, self.weight_shape = layout, weight_shape

    def layout_note(self, weight_shape: Shape) -> str:
        """A sentence for an error, where the user may have meant a stack of matrices."""
        if len(weight_shape) < 3 or self.transfer is identity:
            return ""
        name = getattr(getattr(self.transfer, "func", self.transfer), "__name__", repr(self.transfer))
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

    def _needs_turning(self, layout: Rearrangement, dtype: Any) -> bool:
        """Whether `layout` is a wide default, where the manifold needs a tall variable."""
        tall = getattr(self.manifold_class, "tall", None)
        if tall is False or not layout.orientable or layout.var_shape[0] > layout.var_shape[1]:
            return False
        if tall is None:
            try:
                probe = np.random.RandomState(0).standard_normal(layout.var_shape)
                self._build(layout.var_shape).project((probe / np.linalg.norm(probe)).astype(dtype))
                return False
            except ValueError:
                pass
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

    def restored(self, weight: NDArray, tolerance: float) -> NDArray:
        """`weight` itself if it is within `tolerance`, and otherwise its projection."""
        variables = self.variables(weight)
        points = [restored(self.working_manifold, X, tolerance / self.gates**0.5) for X in variables]
        return weight if all(map(operator.is_, points, variables)) else self.weight(points)

    def start_from(self, drawn: NDArray) -> tuple[NDArray, list[str]]:
        """Fresh values projected, with random blocks for zero ones that cannot be; and which those are."""
        manifold, points, redrawn = self.working_manifold, [], []
        for X in self.variables(drawn):
            try:
                points.append(manifold.start_from(X))
            except InfeasibleWeightError:
                blocks = X.asnumpy().reshape(-1, math.prod(X.shape[-(manifold.block_axes or 0) :]))
                if not (zero := ~blocks.any(axis=1)).any():
                    raise
                random = manifold.Init_point(dtype=X.dtype, ctx=X.context).asnumpy().reshape(blocks.shape)
                mixed = np.where(zero[:, None], random, blocks).reshape(X.shape)
                points.append(manifold.project(_arrays.from_numpy(mixed, ctx=X.context)))
                indices = np.array2string(np.flatnonzero(zero), threshold=10, separator=", ")
                kind = "rows" if manifold.block_axes == 1 else "blocks"
                whole = "a gate" if self.gates > 1 else "the whole weight"
                redrawn.append(
                    whole if zero.size == 1 else f"{zero.sum()} of its {zero.size} {kind}, {indices}"
                )
        return self.weight(points), redrawn

    def settle(self, weight: NDArray) -> tuple[NDArray, float]:
        """The projected weight, and its distance from the effective weight relative to its norm."""
        effective = self.A(weight)
        projected = self.project(effective)
        if (distance := relative_distance(weight, projected)) > NEAR:
            # Far enough out, A flips signs, and may land on the manifold by accident.
            nearest = self.project(weight)
            projected = nearest if norm(weight - nearest) < 0.9 * distance * norm(projected) else projected
        return projected, relative_distance(effective, projected)


def relative_distance(point: NDArray, reference: NDArray) -> float:
    distance, size = norm(point - reference), norm(reference)
    return distance / size if size else (float("inf") if distance else 0.0)
