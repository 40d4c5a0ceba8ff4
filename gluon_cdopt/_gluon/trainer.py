"""A Gluon trainer whose update happens once, in this process, where it can be refused or corrected."""

from __future__ import annotations

import copyreg
import functools
from collections import Counter
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray

from .._arrays import legacy
from . import blocks, state_files
from .parameter import ManifoldParameter
from .updater import StackingUpdater

STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var")


@functools.cache
def _blend(theirs: type, ours: type) -> type:
    """A class with the methods of a user's trainer, whose calls of `super` reach ours."""
    if theirs is Trainer:
        return ours

    def reduce(trainer: Any, protocol: int) -> Any:
        return _blank, (theirs, ours), trainer.__getstate__()

    return type(theirs.__name__, (theirs, ours), {"__module__": theirs.__module__, "__reduce_ex__": reduce})


def _blank(theirs: type, ours: type) -> Any:
    return copyreg.__newobj__(_blend(theirs, ours))  # type: ignore[attr-defined]


def _store_type(trainer: Trainer) -> str:
    kvstore = trainer._kvstore_params["kvstore"]
    return str(getattr(kvstore, "type", kvstore)).lower()


def _require_local_update(trainer: Trainer) -> None:
    lost = "updates the weights on the kvstore, where restoring them to their manifolds would be lost"
    sparse = [param.name for param in trainer._params if param._stype != "default"]
    if trainer._kvstore_params["update_on_kvstore"]:
        cause = f"update_on_kvstore=True {lost}. Leave it unset"
    elif "async" in _store_type(trainer):
        cause = f"kvstore={_store_type(trainer)!r} {lost}. Use 'dist_sync'"
    elif trainer._kvstore_params["kvstore"] is None and len(trainer._contexts or ()) > 1:
        cause = "kvstore=None would not sum the gradients of several contexts. Use 'device'"
    elif sparse:
        cause = f"the row-sparse parameter {sparse[0]} {lost}. Give it a trainer of its own"
    elif getattr(trainer, "_update_on_kvstore", None):
        cause = f"its trainer has already stepped, and {lost}. Build another trainer first"
    elif twice := [param.name for param, count in Counter(trainer._params).items() if count > 1]:
        raise ValueError(f"{twice[0]} is listed twice among the trainer's parameters. List it once")
    else:
        return
    raise ValueError(f"{cause}; or train with gluon.Trainer and the penalty, under restore=False")


class LocalUpdateTrainer(Trainer):
    """Sums gradients on the kvstore, updates the first context, and copies the result to the others.

    One update per step is what stock Gluon does by default, on the kvstore. Updating each context
    instead would let the copies drift under optimizers that draw noise or share a counter.
    """

    _has_ballot = False
    _optimizer: mx.optimizer.Optimizer
    _updaters: list[Any]

    @classmethod
    def convert(cls: Any, trainer: Trainer) -> None:
        """Make a stock trainer, or one of a user's class, an instance of this one too."""
        if isinstance(trainer, cls):
            return
        if is_built := hasattr(trainer, "_params_to_init"):
            _require_local_update(trainer)
        trainer.__class__ = _blend(trainer.__class__, cls)
        if is_built:
            trainer._take_over()

    def _reset_kvstore(self) -> None:
        """The last thing that Gluon's constructor does, whichever class it began in."""
        super()._reset_kvstore()
        if not hasattr(self, "_statistics"):
            try:
                _require_local_update(self)
            except ValueError:
                for param in self._params:
                    param._trainer = None
                raise
            self._take_over()

    def _take_over(self) -> None:
        self._kvstore_params["update_on_kvstore"] = False
        states = self._updaters[0].states
        self._updaters = [StackingUpdater(self._optimizer, states, self._params)]
        is_in_cluster = "dist" in _store_type(self)
        if is_in_cluster or self._compression_params:  # Neither can sum sparse gradients.
            for param in self._params:
                blocks.use_dense_gradient(param)
            self._contains_sparse_grad = False
        # A forward pass changes these before any trainer has seen its gradient.
        self._statistics: dict[Parameter, list[NDArray]] = {}
        for param in self._params:
            if param.name.endswith(STATISTICS) and type(param) in (Parameter, ManifoldParameter):
                self._keep_statistics([ManifoldParameter.adopt(param)])
        # Take the first worker's weights now, so that the first gradient is already computed at them.
        if is_in_cluster and not self._kv_initialized and all(p._data is not None for p in self._params):
            self._init_kvstore()
            self._init_params()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _is_unpickled=True)  # Its parameters may not be whole yet.

    def _reconnect(self) -> None:
        if self.__dict__.pop("_is_unpickled", False):
            self._optimizer.param_dict = dict(enumerate(self._params))
            for param in self._params:
                param._trainer = self
            self._take_over()

    @property
    def updater(self) -> StackingUpdater:
        self._reconnect()
        return self._updaters[0]

    @property
    def _trainable(self) -> list[Parameter]:
        return [param for param in self._params if param.grad_req != "null"]

    def _unusable(self, params: list[Parameter], context: int) -> list[Parameter]:
        """Those whose gradient must not be used, on the context with this index."""
        raise NotImplementedError

    def _step(self, params: list[Parameter]) -> None:
        """Change the first context's copy of each."""
        raise NotImplementedError

    # The cluster

    def _init_params(self) -> None:
        super()._init_params()
        if self._distributed:
            self._wait_for_workers()

    def _wait_for_workers(self) -> None:
        # Otherwise a fast worker's first gradient replaces a value that a slow one has yet to pull.
        mx.nd.waitall()
        self._kvstore._barrier()

    def _on_any_worker(self, flagged: list[Parameter]) -> list[Parameter]:
        """The parameters that this worker or another has flagged. Every worker must ask."""
        if not self._distributed:
            return flagged
        # Compression passes its threshold exactly.
        yes, chosen = float((self._compression_params or {}).get("threshold", 0.5)), set(flagged)
        ballot, key = mx.nd.array([yes * (param in chosen) for param in self._params]), len(self._params)
        if not self._has_ballot:
            self._kvstore.init(key, ballot)
            self._wait_for_workers()
            self._has_ballot = True
        self._kvstore.pushpull(key, ballot)
        return [param for param, votes in zip(self._params, ballot.asnumpy()) if votes]

    # A step

    def _check_and_rescale_grad(self, scale: float) -> None:
        super()._check_and_rescale_grad(scale)
        if (self._optimizer.clip_gradient or 0) < 0:  # It means no clipping, which not every optimizer knows.
            self._optimizer.clip_gradient = None

    def _allreduce_grads(self) -> None:
        self._reconnect()
        if not self._kvstore:
            return
        params = self._trainable
        for param in params:
            for data, gradient in zip(param._data or param.list_data(), param.list_grad()):
                if not data._fresh_grad:  # An idle context still holds the last sum.
                    mx.nd.zeros_like(legacy(gradient), out=legacy(gradient))
        if self._compression_params:
            # Compression would hide a bad gradient from the update, and keep it in its residual for ever.
            unusable = [p for context in range(len(self._contexts)) for p in self._unusable(params, context)]
            if unusable := self._on_any_worker(unusable):
                for param in unusable:
                    legacy(param.list_grad()[0])[:] = np.nan
                return
        super()._allreduce_grads()

    def _update(self, ignore_stale_grad: bool = False) -> None:
        self._reconnect()
        params = self._trainable
        fresh = [p for p in params if any(data._fresh_grad for data in p._data or p.list_data())]
        if ignore_stale_grad:
            params = self._on_any_worker(fresh)
        elif len(fresh) < len(params):
            stale = next(param for param in params if param not in fresh)
            raise UserWarning(
                f"Gradient of Parameter `{stale.name}` has not been updated by backward since the last "
                "`step`. If that is intended, call step with ignore_stale_grad=True"
            )
        for param in params:
            for data in param._data:
                data._fresh_grad = False
        scaler = getattr(self, "_amp_loss_scaler", None)
        if scaler is not None and scaler.has_overflow(self._params):
            return self._forget_batch()
        try:
            if params:
                self._step(params)
        finally:
            for first, *others in (param._data for param in params) if len(self._contexts) > 1 else ():
                for other in others:
                    first.copyto(other)
        self._keep_statistics(self._statistics)

    def _keep_statistics(self, params: Any) -> None:
        with mx.autograd.pause():
            for param in params:
                self._statistics[param] = [data.copy() for data in param._data or ()]

    def _forget_batch(self) -> None:
        for param, copies in self._statistics.items():
            for data, kept in zip(param._data or (), copies):
                kept.copyto(data)

    def save_states(self, fname: Any) -> None:
        """Write the optimizer and its states. If that fails, the file is left as it was."""
        state_files.save(self.updater, fname)

    def load_states(self, fname: Any) -> None:
        """Read what `save_states` wrote. Another network's file raises `ValueError`, and loads nothing."""
        self._updaters = [state_files.load(self.updater, fname, self._contexts[0].device_id)]
        self._optimizer = self.updater.optimizer

    def _follow(self, param: Parameter) -> None:
        """Statistics that are loaded or initialized are what a refused batch must go back to."""
        if param in getattr(self, "_statistics", ()):
            self._keep_statistics([param])
