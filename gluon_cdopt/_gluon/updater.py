"""The optimizer's update and its states, for stacks as well as single parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import optimizer as optimizers
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from .._arrays import from_numpy
from .parameter import stored

# These treat every entry by itself, and keep nothing between calls but their states and counts.
ENTRYWISE = (
    optimizers.SGD,
    optimizers.NAG,
    optimizers.Adam,
    optimizers.Adamax,
    optimizers.RMSProp,
    optimizers.AdaGrad,
    optimizers.AdaDelta,
)
Step = tuple[list[Parameter], NDArray, NDArray]


def set_rows(table: NDArray, indices: NDArray, rows: NDArray) -> None:
    """``table[indices] = rows``, which in that spelling builds an index for every entry."""
    places = indices.reshape((1, -1))
    mx.nd._internal._scatter_set_nd(lhs=table, rhs=rows, indices=places, shape=table.shape, out=table)


def _map_states(function: Callable[..., NDArray], *states: Any) -> Any:
    """`function` of the arrays in the same place of each state, which is an array, None or a tuple."""
    if isinstance(states[0], (tuple, list)):
        return tuple(_map_states(function, *parts) for parts in zip(*states))
    return None if states[0] is None else function(*states)


def arrays_in(state: Any) -> Iterator[NDArray]:
    if isinstance(state, NDArray):
        yield state
    for part in state if isinstance(state, (tuple, list)) else ():
        yield from arrays_in(part)


class StackingUpdater(optimizers.Updater):
    """Gives Gluon's results, and saves Gluon's files: each parameter's state is a view of its stack's."""

    def __init__(self, optimizer: optimizers.Optimizer, states: dict[int, Any], params: list[Parameter]):
        super().__init__(optimizer)
        self.states, self.states_synced = states, dict.fromkeys(states, False)
        self.params, self.indices = dict(enumerate(params)), {p: index for index, p in enumerate(params)}
        self._stacked_states: dict[tuple[int, ...], Any] = {}

    @property
    def is_entrywise(self) -> bool:
        return type(self.optimizer) in ENTRYWISE

    def update(self, steps: list[Step], without_decay: list[Parameter]) -> None:
        """Update in place each weight, which comes after its parameters and its gradient."""
        optimizer, decays = self.optimizer, [param.wd_mult for param in without_decay]
        shared, optimizer.param_dict = optimizer.param_dict, self.params  # Another trainer may use it too.
        try:
            for param in without_decay:
                param.wd_mult = 0
            optimizer._set_current_context(steps[0][2].context.device_id)
            optimizer.num_update += hasattr(optimizer, "_has_restarted_counts")  # It follows the largest.
            self._update(steps)
        finally:
            optimizer.param_dict = shared
            for param, decay in zip(without_decay, decays):
                param.wd_mult = decay

    def _update(self, steps: list[Step]) -> None:
        optimizer, earlier, self._stacked_states = self.optimizer, self._stacked_states, {}
        one_by_one = []
        for params, gradient, weight in steps:
            indices = tuple(map(self.indices.__getitem__, params))
            states = list(map(self.state_of, params))
            if len(indices) == 1:
                one_by_one.append((indices[0], gradient, weight))
            elif self.is_entrywise and len(set(map(optimizer._index_update_count.get, indices))) == 1:
                state = earlier[indices] if indices in earlier else self._stack_states(indices, states)
                self._stacked_states[indices], states = state, [state]
            else:
                one_by_one += zip(indices, gradient, weight)
            if type(optimizer) is optimizers.Adamax:  # It divides 0 by 0 where there has been no gradient.
                for *_, largest in (list(arrays_in(state)) for state in states):
                    largest.clip(max(1e-30, float(np.finfo(largest.dtype).tiny)), 3e38, out=largest)
            if indices in self._stacked_states:
                optimizer.update_multi_precision(indices[0], weight, gradient, state)
                optimizer._update_count(indices[1:])
        if one_by_one:
            self(*map(list, zip(*sorted(one_by_one, key=lambda step: step[0]))))

    def state_of(self, param: Parameter) -> Any:
        index = self.indices[param]
        if not self.states_synced.get(index):
            weight = stored(param)
            if index not in self.states:
                self.states[index] = self.optimizer.create_state_multi_precision(index, weight)
            state = self.sync_state_context(self.states[index], weight.context)
            if self.is_entrywise and weight.dtype == np.float64:  # Some make float32 states, and then fail.
                state = _map_states(lambda array: array.astype("float64", copy=False), state)
            self.states[index], self.states_synced[index] = state, True
        return self.states[index]

    def _stack_states(self, members: tuple[int, ...], states: list[Any]) -> Any:
        state = _map_states(mx.nd.stack, *states)
        for place, index in enumerate(members):
            self.states[index] = _map_states(lambda stack, place=place: stack[place], state)
        return state

    def forget(self, param: Parameter, where: np.ndarray | None) -> None:
        if (index := self.indices[param]) not in self.states:
            return
        if where is None:
            del self.states[index], self.states_synced[index]
            self._stacked_states, self.optimizer._has_restarted_counts = {}, True
            for counts in (
                self.optimizer._index_update_count,
                *self.optimizer._all_index_update_counts.values(),
            ):
                counts.pop(index, None)
            return
        arrays = list(arrays_in(self.state_of(param)))
        if any(array.shape != where.shape for array in arrays):
            raise ValueError(f"{type(self.optimizer).__name__} has no state for each entry; leave out where")
        fresh = self.optimizer.create_state_multi_precision(index, stored(param))
        for array, start in zip(arrays, arrays_in(fresh)):
            values = np.where(where, start.asnumpy(), array.asnumpy())
            from_numpy(values, array.dtype, array.context).tostype(array.stype).copyto(array)
