"""A *group* is what the optimizer updates in one call: one parameter, or a stack of small equal ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from .._arrays import legacy
from .._gluon.blocks import has_sparse_gradient
from .._gluon.parameter import is_kept_feasible, raw_array
from .._host import View
from ..constraint import Constraint
from ..manifolds import Manifold

# Starting an operator for each small weight costs more than its arithmetic, so equal ones are stacked.
MAX_ENTRIES_TO_STACK = 2**14
# Fewer than this do not pay for joining and splitting them.
MIN_WEIGHTS_IN_STACK = 4
# A stack of this size stays in the cache.
MAX_ENTRIES_IN_STACK = 2**18


class Group:
    """During a step it holds a `weight` and a `gradient`. Those of a stack have a new first axis."""

    weight: NDArray
    gradient: NDArray

    def __init__(self, params: list[Parameter]) -> None:
        self.params = params
        self.is_sparse = has_sparse_gradient(params[0])
        self.is_float32 = np.dtype(params[0].dtype) == np.float32
        self.entries = math.prod(params[0].shape or ())  # Of each parameter.
        self._views: dict[str, list[View]] = {}

    def load(self, context: int) -> None:
        """Take the first context's weights, and the gradients of the context with this index."""
        self.gradient = stacked([legacy(param._grad[context]) for param in self.params])
        self.weight = stacked([raw_array(param) for param in self.params])

    def store(self) -> None:
        """Write a stack back to its parameters. A single weight was updated in place."""
        if len(self.params) > 1:
            weights = [raw_array(param) for param in self.params]
            mx.nd.split(self.weight, len(weights), axis=0, squeeze_axis=True, out=weights)

    def copy_to_other_contexts(self) -> None:
        for param in self.params:
            first, *others = param._data
            for other in others:
                first.copyto(other)

    def squared_gradient_norm(self) -> float:
        values = self.gradient.data if self.is_sparse else self.gradient
        if self.is_sparse and not values.size:
            return 0
        (view,) = self._views_of("screened", [values])
        return view.sum_of_squares()

    def _views_of(self, name: str, arrays: list[NDArray]) -> list[View]:
        """NumPy views of `arrays`, kept under `name` for as long as the arrays stay the same."""
        views = self._views.get(name)
        if not views or views[0].array is not arrays[0]:
            views = self._views[name] = [View(array) for array in arrays]
        return views


class ConstrainedGroup(Group):
    """A group that also shows its arrays as a list of NumPy *variables* of `manifold`.

    Of a table with a sparse gradient, the variable is just the `rows` that the batch looked up.
    """

    direction: NDArray

    def __init__(self, params: list[Parameter]) -> None:
        super().__init__(params)
        self.constraint: Constraint = params[0].constraint
        self._is_reshape = self.constraint.is_reshape
        if self.constraint.can_stack and len(params) * self.constraint.gates > 1:
            self._whole_manifold = self.constraint.for_stack(len(params))
        else:
            self._whole_manifold = self.constraint.working_manifold
        self.manifold = self._whole_manifold
        self.rows: NDArray | None = None
        # The variables as they were before the step.
        self.start: list[np.ndarray] = []

    @property
    def has_gradient(self) -> bool:
        """False if a sparse gradient has no row."""
        return self.rows is not None or self.gradient.stype == "default"

    @property
    def share_of_tolerance(self) -> float:
        """The part of a weight's tolerance that each of its gates, or rows, may use."""
        parts = self.constraint.gates if self.rows is None else len(self.weight)
        return parts**-0.5

    def remember_start(self, moves_only_given_rows: bool) -> None:
        if self.is_sparse:
            self._choose_rows(moves_only_given_rows)
        variables = self.variables("weight")
        if [X.shape for X in variables] != [X.shape for X in self.start]:
            self.start = [np.empty_like(X) for X in variables]  # Fresh memory costs more than the copy.
        for start, X in zip(self.start, variables):
            start[...] = X

    def _choose_rows(self, moves_only_given_rows: bool) -> None:
        indices = self.gradient.indices
        if moves_only_given_rows and indices.size and self.constraint.is_row_wise:
            self.rows = indices
            self.manifold = self.constraint.for_rows(len(indices))
            return
        self.rows = None
        self.manifold = self._whole_manifold
        if indices.size or not moves_only_given_rows:
            self.gradient = self.gradient.tostype("default")

    def return_to_start(self) -> None:
        for start, X in zip(self.start, self.variables("weight")):
            X[...] = start
        self.write_back("weight")

    def variables(self, name: str, may_have_readers: bool = True) -> list[np.ndarray]:
        """Those of "weight", "gradient" or "direction". A write to them counts after `write_back`."""
        array = getattr(self, name)
        if self.rows is not None:
            arrays = [array.take(self.rows) if array.stype == "default" else array.data]
        else:
            if self.is_sparse and array.stype != "default":
                array = array.tostype("default")
            arrays = [array] if self._is_reshape else self.constraint.variables(array.copy())
        shape = (-1, *self.manifold.var_shape)
        views = self._views_of(name, arrays)
        return [X for view in views for X in view.read(may_have_readers).reshape(shape)]

    def write_back(self, name: str) -> None:
        array, views = getattr(self, name), self._views[name]
        for view in views:
            view.write_back()
        if self.rows is not None:
            _set_rows(array, self.rows, views[0].array)
        elif not self._is_reshape:
            self.constraint.weight([view.array for view in views]).copyto(array)

    def members(self, start: np.ndarray, end: np.ndarray) -> Iterator[tuple[Parameter, Manifold, Any, Any]]:
        """Split both ends of a variable's step, into one pair for each gate of each parameter."""
        manifold = self.constraint.working_manifold if self.rows is None else self.manifold
        shape = (-1, *manifold.var_shape)
        for place, (own_start, own_end) in enumerate(zip(start.reshape(shape), end.reshape(shape))):
            yield self.params[place // self.constraint.gates], manifold, own_start, own_end


def stacked(arrays: list[NDArray]) -> NDArray:
    return mx.nd.stack(*arrays) if len(arrays) > 1 else arrays[0]


def _set_rows(table: NDArray, indices: NDArray, rows: NDArray) -> None:
    if table.stype != "default":
        mx.nd.sparse.row_sparse_array((rows, indices), table.shape, table.context).copyto(table)
        return
    # ``table[indices] = rows`` would build an index for every entry.
    places = indices.reshape((1, -1))
    mx.nd._internal._scatter_set_nd(lhs=table, rhs=rows, indices=places, shape=table.shape, out=table)


class Grouping:
    """A trainer's groups, which are kept until a parameter changes in a way that bears on them."""

    def __init__(self) -> None:
        self._traits: list[tuple[Any, ...]] = []
        self._groups: list[Group] = []

    def load(self, params: list[Parameter], context: int = 0) -> list[Group]:
        traits = [_traits_of(param) for param in params]
        if traits != self._traits:
            self._groups = _form_groups(params)
            self._traits = traits
        for group in self._groups:
            group.load(context)
        return self._groups


def _traits_of(param: Parameter) -> tuple[Any, ...]:
    """All that decides which group a parameter is in, but for its shape, which cannot change."""
    constraint = param.constraint if is_kept_feasible(param) else None
    return param, param.dtype, param.lr_mult, param.wd_mult, has_sparse_gradient(param), constraint


def _form_groups(params: list[Parameter]) -> list[Group]:
    candidates: list[list[Parameter]] = []
    by_kind: dict[Any, list[list[Parameter]]] = {}
    for param in params:
        if not _can_stack(param):
            candidates.append([param])
            continue
        similar = by_kind.setdefault(_kind(param), [])
        stack = next((stack for stack in similar if _can_join(param, stack)), None)
        if stack is None:
            stack = []
            similar.append(stack)
            candidates.append(stack)
        stack.append(param)
    stacks = [stack for stack in candidates if len(stack) >= MIN_WEIGHTS_IN_STACK]
    singles = [[param] for stack in candidates if len(stack) < MIN_WEIGHTS_IN_STACK for param in stack]
    return [ConstrainedGroup(each) if is_kept_feasible(each[0]) else Group(each) for each in stacks + singles]


def _can_stack(param: Parameter) -> bool:
    if has_sparse_gradient(param) or not param.shape or math.prod(param.shape) > MAX_ENTRIES_TO_STACK:
        return False
    return not is_kept_feasible(param) or param.constraint.can_stack


def _kind(param: Parameter) -> Any:
    """What the members of a stack have in common, as far as that can be hashed."""
    manifold = (param.constraint.name, param.constraint.layout) if is_kept_feasible(param) else None
    return tuple(param.shape), param.dtype, param.lr_mult, param.wd_mult, manifold


def _can_join(param: Parameter, stack: list[Parameter]) -> bool:
    if (len(stack) + 1) * math.prod(param.shape) > MAX_ENTRIES_IN_STACK:
        return False
    return not is_kept_feasible(param) or param.constraint.matches(stack[0].constraint)
