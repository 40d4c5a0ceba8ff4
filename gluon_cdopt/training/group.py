"""Weights that step together."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from .._gluon.blocks import has_sparse_gradient
from .._gluon.parameter import is_restored, stored, stored_gradient
from .._gluon.updater import set_rows
from .._host import editing, on_host
from ..constraint import Constraint
from ..manifolds import Manifold

# Starting an operator for each small weight costs more than its arithmetic, so equal ones are stacked:
# if each has at most this many entries,
MAX_ENTRIES_TO_STACK = 2**14
# if there are enough to pay for joining and splitting them,
MIN_WEIGHTS_IN_STACK = 4
# and up to this many entries in all, which stay in the cache.
MAX_ENTRIES_IN_STACK = 2**18


def _kept_constraint(param: Parameter) -> Constraint | None:
    return param.constraint if is_restored(param) else None


def traits(param: Parameter) -> tuple[Any, ...]:
    """All that decides which group `param` is in, but for its shape. Its constraint comes last."""
    return param.dtype, param.lr_mult, param.wd_mult, has_sparse_gradient(param), _kept_constraint(param)


def grouped(params: list[Parameter]) -> list[Group]:
    groups: list[list[Parameter]] = []
    alike: dict[Any, list[list[Parameter]]] = {}
    for param in params:
        *plain, is_sparse, own = traits(param)
        size = math.prod(param.shape)
        if is_sparse or not param.shape or size > MAX_ENTRIES_TO_STACK or not (own is None or own.can_stack):
            groups.append([param])
            continue
        candidates = alike.setdefault((tuple(param.shape), *plain, own and (own.name, own.layout)), [])
        for group in candidates:
            has_room = (len(group) + 1) * size <= MAX_ENTRIES_IN_STACK
            if has_room and (own is None or own.matches(group[0].constraint)):
                group.append(param)
                break
        else:
            groups.append([param])
            candidates.append(groups[-1])
    stacks = [group for group in groups if len(group) >= MIN_WEIGHTS_IN_STACK]
    singles = [[param] for group in groups if len(group) < MIN_WEIGHTS_IN_STACK for param in group]
    return list(map(Group, stacks + singles))


class Group:
    """One parameter, or a stack of small equal ones along a new first axis.

    During a step it holds its first context's `weight` and `gradient`. If it is kept on a manifold, it also
    shows them as a list of NumPy *variables* of `manifold`, and `start` holds those that the step began at.
    Of a table with a sparse gradient, the variable is just the `rows` that the batch looked up.
    """

    weight: NDArray
    gradient: NDArray
    manifold: Manifold

    def __init__(self, params: list[Parameter]) -> None:
        self.params, self.constraint = params, _kept_constraint(params[0])
        self.rows: NDArray | None = None
        self.start: list[np.ndarray] = []
        if (constraint := self.constraint) is not None:
            is_batch = constraint.can_stack and len(params) * constraint.gates > 1
            self._whole = constraint.for_stack(len(params)) if is_batch else constraint.working_manifold

    def _joined(self, arrays: list[NDArray]) -> NDArray:
        return mx.nd.stack(*arrays) if len(arrays) > 1 else arrays[0]

    def load(self, context: int = 0) -> None:
        """Take up the arrays. What is written to a stack's `weight` counts only after `store`."""
        self.gradient = self._joined([stored_gradient(param, context) for param in self.params])
        self.weight = self._joined(list(map(stored, self.params)))

    def store(self) -> None:
        if len(self.params) > 1:
            weights = list(map(stored, self.params))
            mx.nd.split(self.weight, len(weights), axis=0, squeeze_axis=True, out=weights)

    def remember_start(self, moves_only_given_rows: bool) -> None:
        assert self.constraint is not None
        # `share` is the part of the tolerance that each member of a variable may use.
        self.rows, self.manifold, self.share = None, self._whole, self.constraint.gates**-0.5
        if has_sparse_gradient(self.params[0]):
            if moves_only_given_rows and self.constraint.is_row_wise and self.gradient.indices.size:
                self.rows = self.gradient.indices
                self.manifold, self.share = self.constraint.for_rows(len(self.rows)), len(self.weight) ** -0.5
            elif not moves_only_given_rows or self.gradient.indices.size:
                self.gradient = self.gradient.tostype("default")
        variables = self.variables(self.weight)
        if [X.shape for X in variables] != [X.shape for X in self.start]:
            self.start = list(map(np.empty_like, variables))  # Fresh memory costs more than the copy.
        for kept, X in zip(self.start, variables):
            kept[...] = X

    def _gathered(self, array: NDArray) -> list[NDArray]:
        assert self.constraint is not None
        if self.rows is not None:
            return [array.take(self.rows) if array.stype == "default" else array.data]
        array = array if array.stype == "default" else array.tostype("default")
        return [array] if self.constraint.is_reshape else self.constraint.variables(array.copy())

    def _as_variables(self, values: list[np.ndarray]) -> list[np.ndarray]:
        return [X for joined in values for X in joined.reshape(-1, *self.manifold.var_shape)]

    def variables(self, array: NDArray) -> list[np.ndarray]:
        """The read-only variables of an array that is laid out as `weight` is."""
        return self._as_variables(on_host(self._gathered(array)))

    @contextlib.contextmanager
    def editing(self, array: NDArray, is_shared: bool = True) -> Iterator[list[np.ndarray]]:
        """As `variables`, but what is written to them is in `array` afterwards."""
        assert self.constraint is not None
        gathered = self._gathered(array)
        with editing(gathered, is_shared) as values:
            yield self._as_variables(values)
        if self.rows is None:
            if gathered[0] is not array:
                self.constraint.weight(gathered).copyto(array)
        elif array.stype == "default":
            set_rows(array, self.rows, gathered[0])
        else:
            mx.nd.sparse.row_sparse_array((gathered[0], self.rows), array.shape, array.context).copyto(array)

    def pieces(self, old: np.ndarray, new: np.ndarray) -> Iterator[tuple[Parameter, Manifold, Any, Any]]:
        """Both ends of a variable's step, for each gate of each parameter in it, with their manifold."""
        assert self.constraint is not None
        single = self.constraint.working_manifold if self.rows is None else self.manifold
        for place, ends in enumerate(zip(*(X.reshape(-1, *single.var_shape) for X in (old, new)))):
            yield self.params[place // self.constraint.gates], single, *ends
