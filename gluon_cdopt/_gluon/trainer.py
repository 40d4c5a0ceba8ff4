"""A Gluon trainer whose update happens once, in this process, where it can be checked and corrected."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter, Trainer


class LocalUpdateTrainer(Trainer):
    """Sums gradients on the kvstore, updates the first context, and copies the result to the others.

    One update per step is what stock Gluon does by default, on the kvstore. Updating each context
    instead would let the copies drift under optimizers that draw noise or share a counter.
    """

    def __init__(
        self, params: Any, optimizer: Any, optimizer_params: Any, kvstore: Any, compression: Any
    ) -> None:
        super().__init__(params, optimizer, optimizer_params, kvstore, compression, update_on_kvstore=False)
        del self._updaters[1:]
        if kvstore is None and len(self._contexts) > 1:
            raise ValueError("kvstore=None would not sum the gradients of several contexts; use 'device'")

    @property
    def _trainable(self) -> list[Parameter]:
        return [param for param in self._params if param.grad_req != "null"]

    def _join_cluster(self) -> None:
        """Take the first worker's weights now, so that the first gradient is already computed at them."""
        if all(param._data is not None for param in self._params):
            self._init_kvstore()
            self._init_params()

    def _init_params(self) -> None:
        super()._init_params()
        if self._distributed:
            # Otherwise a fast worker's first gradient replaces a weight that a slow one has yet to pull.
            mx.nd.waitall()
            self._kvstore._barrier()

    def _update(self, ignore_stale_grad: bool = False) -> None:
        params = self._trainable
        if ignore_stale_grad:
            params = [param for param in params if any(data._fresh_grad for data in param.list_data())]
            for param in params:
                param.list_data()[0]._fresh_grad = True
        stock_update = super()._update
        try:
            self._guard(params, lambda: stock_update(ignore_stale_grad))
        finally:
            for param in params if len(self._contexts) > 1 else ():
                first, *others = param.list_data()
                for other in others:
                    first.copyto(other)
                    other._fresh_grad = other._fresh_grad and first._fresh_grad

    def _guard(self, params: list[Parameter], update: Callable[[], None]) -> None:
        """Run `update`, which changes the first copy of each of `params`."""
        raise NotImplementedError
