"""The optimizer's update and its states, for stacks as well as single parameters."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import optimizer as stock
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from .._arrays import from_numpy
from .._gluon.parameter import raw_array
from .group import Group, stacked

# These treat every entry by itself, and keep nothing between calls but their states and counts.
ENTRYWISE = (stock.SGD, stock.NAG, stock.Adam, stock.Adamax, stock.RMSProp, stock.AdaGrad, stock.AdaDelta)
# SGD has an operator for one weight, and one for several. From this size, the second takes up to twice as
# long. Below it, starting an operator costs more, so a call takes as many weights as MXNet allows.
MIN_ENTRIES_FOR_OWN_CALL = 2**16
MAX_WEIGHTS_IN_CALL = 60


class StackingUpdater(stock.Updater):
    """Gives Gluon's results, and saves Gluon's files: each parameter's state is a view of its stack's."""

    def __init__(self, optimizer: stock.Optimizer, states: dict[int, Any], params: list[Parameter]):
        super().__init__(optimizer)
        self.states = states
        self.states_synced = dict.fromkeys(states, False)
        self.params = dict(enumerate(params))
        self.indices = {param: index for index, param in enumerate(params)}
        self._stacked_states: dict[tuple[int, ...], Any] = {}

    @property
    def is_entrywise(self) -> bool:
        return type(self.optimizer) in ENTRYWISE

    def __call__(self, index: Any, grad: Any, weight: Any) -> None:
        """Only a user's own `_update` calls this. Gluon has an updater for each context, and we have one."""
        if len(self.params[0].list_ctx()) > 1:
            raise ValueError(
                "this trainer's _update calls self._updaters, which would update only the first of several "
                "contexts. Call super()._update, or train with the penalty, under restore=False"
            )
        super().__call__(index, grad, weight)

    def update(self, groups: list[Group], without_decay: list[Parameter]) -> None:
        """Update the weight of each group in place."""
        optimizer = self.optimizer
        decays = [param.wd_mult for param in without_decay]
        others_params = optimizer.param_dict  # Another trainer may share the optimizer.
        try:
            optimizer.param_dict = self.params
            for param in without_decay:
                param.wd_mult = 0
            optimizer._set_current_context(groups[0].weight.context.device_id)
            if getattr(optimizer, "_has_restarted_counts", False):
                # A schedule follows the largest count, which `forget` may have set back.
                optimizer.num_update += 1
            self._update(groups)
        finally:
            optimizer.param_dict = others_params
            for param, decay in zip(without_decay, decays):
                param.wd_mult = decay

    def _update(self, groups: list[Group]) -> None:
        last_stacked_states = self._stacked_states
        self._stacked_states = {}
        is_sgd = type(self.optimizer) is stock.SGD
        by_sgd = []
        one_by_one = []
        for group in groups:
            indices = tuple(map(self.indices.__getitem__, group.params))
            states = list(map(self.state_of, group.params))
            if len(indices) == 1 and is_sgd and not group.is_sparse and group.is_float32:
                by_sgd.append(group)
            elif len(indices) == 1:
                one_by_one.append((indices[0], group.gradient, group.weight))
            elif self._can_update_together(indices):
                if indices in last_stacked_states:
                    self._stacked_states[indices] = last_stacked_states[indices]
                else:
                    self._stacked_states[indices] = self._stack_states(indices, states)
                self._update_stack(group, indices)
            else:
                one_by_one += zip(indices, group.gradient, group.weight)
        self._update_by_sgd(by_sgd)
        if one_by_one:
            one_by_one.sort(key=operator.itemgetter(0))  # Nadam's result depends on the order.
            order, gradients, weights = map(list, zip(*one_by_one))
            self._guard_adamax([self.states[index] for index in order])
            super().__call__(order, gradients, weights)

    def _can_update_together(self, indices: tuple[int, ...]) -> bool:
        counts = {self.optimizer._index_update_count.get(index) for index in indices}
        return self.is_entrywise and len(counts) == 1

    def _stack_states(self, indices: tuple[int, ...], states: list[Any]) -> Any:
        state = _on_each_array(mx.nd.stack, *states)
        for place, index in enumerate(indices):
            self.states[index] = _on_each_array(lambda stack, place=place: stack[place], state)
        return state

    def _update_stack(self, group: Group, indices: tuple[int, ...]) -> None:
        state = self._stacked_states[indices]
        self._guard_adamax([state])
        self.optimizer.update_multi_precision(indices[0], group.weight, group.gradient, state)
        self.optimizer._update_count(indices[1:])

    def _update_by_sgd(self, groups: list[Group]) -> None:
        """What Gluon's SGD does to these single, dense weights, with the quickest operator for each."""
        small = []
        for group in groups:
            if group.entries >= MIN_ENTRIES_FOR_OWN_CALL:
                self._call_sgd([group])
            else:
                small.append(group)
        for start in range(0, len(small), MAX_WEIGHTS_IN_CALL):
            self._call_sgd(small[start : start + MAX_WEIGHTS_IN_CALL])

    def _call_sgd(self, groups: list[Group]) -> None:
        optimizer = self.optimizer
        indices = [self.indices[group.params[0]] for group in groups]
        optimizer._update_count(indices)
        rates = optimizer._get_lrs(indices)
        decays = optimizer._get_wds(indices)
        has_momentum = optimizer.momentum > 0
        arrays = []
        for index, group in zip(indices, groups):
            arrays += [group.weight, group.gradient]
            if has_momentum:
                arrays.append(self.states[index])
        options = {"rescale_grad": optimizer.rescale_grad, "out": [group.weight for group in groups]}
        if optimizer.clip_gradient:
            options["clip_gradient"] = optimizer.clip_gradient
        if has_momentum:
            options["momentum"] = optimizer.momentum
        if len(groups) == 1:
            update = mx.nd.sgd_mom_update if has_momentum else mx.nd.sgd_update
            update(*arrays, lr=rates[0], wd=decays[0], **options)
        else:
            update = mx.nd.multi_sgd_mom_update if has_momentum else mx.nd.multi_sgd_update
            update(*arrays, lrs=rates, wds=decays, num_weights=len(groups), **options)

    def _guard_adamax(self, states: list[Any]) -> None:
        """Adamax divides by the largest gradient so far, which gives NaN where there has been none."""
        if type(self.optimizer) is not stock.Adamax:
            return
        for state in states:
            *_, largest = arrays_in(state)
            floor = max(1e-30, float(np.finfo(largest.dtype).tiny))
            largest.clip(floor, 3e38, out=largest)

    def state_of(self, param: Parameter) -> Any:
        index = self.indices[param]
        if not self.states_synced.get(index):
            weight = raw_array(param)
            if index not in self.states:
                self.states[index] = self.optimizer.create_state_multi_precision(index, weight)
            state = self.sync_state_context(self.states[index], weight.context)
            if self.is_entrywise and weight.dtype == np.float64:  # Some make float32 states, and then fail.
                state = _on_each_array(lambda array: array.astype("float64", copy=False), state)
            self.states[index] = state
            self.states_synced[index] = True
        return self.states[index]

    def first_state(self, params: list[Parameter]) -> NDArray:
        """The first array of each parameter's state, stacked as their group's weights are."""
        return stacked([next(arrays_in(self.state_of(param))) for param in params])

    def forget(self, param: Parameter) -> None:
        index = self.indices[param]
        if index not in self.states:
            return
        del self.states[index]
        del self.states_synced[index]
        self._stacked_states = {}
        self.optimizer._index_update_count.pop(index, None)
        for counts in self.optimizer._all_index_update_counts.values():
            counts.pop(index, None)
        self.optimizer._has_restarted_counts = True  # On the optimizer, so that `save_states` keeps it.

    def forget_entries(self, param: Parameter, where: np.ndarray) -> None:
        index = self.indices[param]
        if index not in self.states:
            return
        arrays = list(arrays_in(self.state_of(param)))
        if any(array.shape != where.shape for array in arrays):
            raise ValueError(f"{type(self.optimizer).__name__} has no state for each entry; leave out where")
        initial_state = self.optimizer.create_state_multi_precision(index, raw_array(param))
        for array, initial in zip(arrays, arrays_in(initial_state)):
            values = np.where(where, initial.asnumpy(), array.asnumpy())
            from_numpy(values, array.dtype, array.context).tostype(array.stype).copyto(array)


def arrays_in(state: Any) -> Iterator[NDArray]:
    """An optimizer's state is an array, None, or a tuple of such states."""
    if isinstance(state, NDArray):
        yield state
    elif isinstance(state, (tuple, list)):
        for part in state:
            yield from arrays_in(part)


def _on_each_array(function: Callable[..., NDArray], *states: Any) -> Any:
    """A state that has, in each place, `function` of the arrays that `states` have there."""
    if isinstance(states[0], (tuple, list)):
        return tuple(_on_each_array(function, *parts) for parts in zip(*states))
    if states[0] is None:
        return None
    return function(*states)
