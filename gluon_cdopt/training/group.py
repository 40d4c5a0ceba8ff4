"""Weights that step together."""

from __future__ import annotations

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
from .._host import View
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
    momentum: NDArray
    manifold: Manifold

    def __init__(self, params: list[Parameter]) -> None:
        self.params, self.constraint = params, _kept_constraint(params[0])
        self.rows: NDArray | None = None
        self.start: list[np.ndarray] = []
        self.is_sparse = has_sparse_gradient(params[0])
        self._views: dict[str, list[View]] = {}
        if (constraint := self.constraint) is not None:
            is_batch = constraint.can_stack and len(params) * constraint.gates > 1
            self._is_reshape = constraint.is_reshape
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
        if self.is_sparse:
            if moves_only_given_rows and self.constraint.is_row_wise and self.gradient.indices.size:
                self.rows = self.gradient.indices
                self.manifold, self.share = self.constraint.for_rows(len(self.rows)), len(self.weight) ** -0.5
            elif not moves_only_given_rows or self.gradient.indices.size:
                self.gradient = self.gradient.tostype("default")
        variables = self.variables("weight")
        if [X.shape for X in variables] != [X.shape for X in self.start]:
            self.start = list(map(np.empty_like, variables))  # Fresh memory costs more than the copy.
        for kept, X in zip(self.start, variables):
            kept[...] = X

    def _viewed(self, name: str, arrays: list[NDArray]) -> list[View]:
        views = self._views.get(name)
        if not views or views[0].array is not arrays[0]:
            views = self._views[name] = list(map(View, arrays))
        return views

    def squared_gradient_norm(self) -> float:
        values = self.gradient.data if self.is_sparse else self.gradient
        return (
            self._viewed("screened", [values])[0].sum_of_squares() if not self.is_sparse or values.size else 0
        )

    def variables(self, name: str, is_shared: bool = True) -> list[np.ndarray]:
        """Those of "weight", "gradient" or "momentum". What is written to them counts after `write_back`."""
        assert self.constraint is not None
        array = getattr(self, name)
        if self.rows is not None:
            arrays = [array.take(self.rows) if array.stype == "default" else array.data]
        else:
            array = array.tostype("default") if self.is_sparse and array.stype != "default" else array
            arrays = [array] if self._is_reshape else self.constraint.variables(array.copy())
        shape = (-1, *self.manifold.var_shape)
        return [X for view in self._viewed(name, arrays) for X in view.read(is_shared).reshape(shape)]

    def write_back(self, name: str) -> None:
        assert self.constraint is not None
        array, views = getattr(self, name), self._views[name]
        for view in views:
            view.write_back()
        if self.rows is None:
            if not self._is_reshape:
                self.constraint.weight([view.array for view in views]).copyto(array)
        elif array.stype == "default":
            set_rows(array, self.rows, views[0].array)
        else:
            mx.nd.sparse.row_sparse_array((views[0].array, self.rows), array.shape, array.context).copyto(
                array
            )

    def pieces(self, old: np.ndarray, new: np.ndarray) -> Iterator[tuple[Parameter, Manifold, Any, Any]]:
        """Both ends of a variable's step, for each gate of each parameter in it, with their manifold."""
        assert self.constraint is not None
        single = self.constraint.working_manifold if self.rows is None else self.manifold
        for place, (start, end) in enumerate(zip(*(X.reshape(-1, *single.var_shape) for X in (old, new)))):
            yield self.params[place // self.constraint.gates], single, start, end
