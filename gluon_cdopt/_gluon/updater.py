"""The optimizer's update, of stacks as well as single parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet import optimizer as optimizers
from mxnet.ndarray import NDArray

from .._arrays import in_current_mode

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


def set_rows(table: NDArray, indices: NDArray, rows: NDArray) -> None:
    """``table[indices] = rows``, which in that spelling builds an index for every entry."""
    places = indices.reshape((1, -1))
    mx.nd._internal._scatter_set_nd(lhs=table, rhs=rows, indices=places, shape=table.shape, out=table)


def _map_states(function: Callable[..., NDArray], *states: Any) -> Any:
    """`function` of the arrays in the same place of each state, which is an array, None or a tuple."""
    if isinstance(states[0], (tuple, list)):
        return tuple(_map_states(function, *parts) for parts in zip(*states))
    return None if states[0] is None else function(*states)


class StackingUpdater(optimizers.Updater):
    """Gives Gluon's results, and saves Gluon's files: each parameter's state is a view of its stack's."""

    def __init__(self, optimizer: optimizers.Optimizer) -> None:
        super().__init__(optimizer)
        self._stacked_states: dict[tuple[int, ...], Any] = {}

    def set_states(self, states: bytes) -> None:
        super().set_states(states)
        self._stacked_states = {}

    def update(self, steps: list[tuple[tuple[int, ...], NDArray, NDArray]]) -> None:
        """Update in place each bundle's weight, which comes after its parameters' indices and gradient."""
        optimizer, earlier, self._stacked_states = self.optimizer, self._stacked_states, {}
        optimizer._set_current_context(steps[0][2].context.device_id)
        one_by_one = []
        for indices, gradient, weight in steps:
            if len(indices) == 1:
                one_by_one.append((indices[0], gradient, weight))
            elif self._treats_alike(indices):
                state = earlier[indices] if indices in earlier else self._stack_states(indices)
                self._stacked_states[indices] = state
                optimizer.update_multi_precision(indices[0], weight, gradient, state)
                optimizer._update_count(indices[1:])
            else:
                one_by_one += zip(indices, gradient, weight)
        if one_by_one:
            order, *arrays = map(list, zip(*sorted(one_by_one, key=lambda step: step[0])))
            self(order, *([in_current_mode(x) if x.stype == "default" else x for x in xs] for xs in arrays))

    def _treats_alike(self, indices: tuple[int, ...]) -> bool:
        """Whether one call can serve these. Gluon's own makes their states, at the first step."""
        optimizer = self.optimizer
        if type(optimizer) not in ENTRYWISE or not all(map(self.states_synced.get, indices)):
            return False
        params, counts = optimizer.param_dict, optimizer._index_update_count
        return len({(params[i].lr_mult, params[i].wd_mult, counts.get(i)) for i in indices}) == 1

    def _stack_states(self, members: tuple[int, ...]) -> Any:
        state = _map_states(mx.nd.stack, *(self.states[index] for index in members))
        for place, index in enumerate(members):
            self.states[index] = _map_states(lambda stack, place=place: stack[place], state)
        return state
