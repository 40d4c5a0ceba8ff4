"""A Gluon trainer whose update happens once, in this process, where it can be refused or corrected."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray

from .._arrays import legacy
from . import blocks
from .parameter import ManifoldParameter, is_constrained
from .stacks import Bundle, stackable
from .updater import StackingUpdater

STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var")


class LocalUpdateTrainer(Trainer):
    """Sums gradients on the kvstore, updates the first context, and copies the result to the others.

    One update per step is what stock Gluon does by default, on the kvstore. Updating each context
    instead would let the copies drift under optimizers that draw noise or share a counter.
    """

    def __init__(
        self, params: Any, optimizer: Any, optimizer_params: Any, kvstore: Any, compression: Any
    ) -> None:
        super().__init__(params, optimizer, optimizer_params, kvstore, compression, update_on_kvstore=False)
        self._updaters = [StackingUpdater(self._optimizer)]
        self._indices = {param: index for index, param in enumerate(self._params)}
        self._bundling: tuple[list[Any], list[Bundle]] = ([], [])
        if kvstore is None and len(self._contexts) > 1:
            raise ValueError("kvstore=None would not sum the gradients of several contexts; use 'device'")
        self._is_in_cluster = "dist" in str(getattr(kvstore, "type", kvstore)).lower()
        if self._is_in_cluster or compression:  # Neither can sum sparse gradients.
            for param in filter(is_constrained, self._params):
                blocks.use_dense_gradient(param)
            self._contains_sparse_grad = any(map(blocks.has_sparse_gradient, self._params))
        self._has_ballot = False
        # A forward pass changes these before any trainer has seen its gradient.
        self._statistics: dict[Parameter, list[NDArray]] = {
            param: []
            for param in self._params
            if param.grad_req == "null" and param.name.endswith(STATISTICS)
        }
        self._keep_statistics(map(ManifoldParameter.adopt, self._statistics))

    @property
    def _trainable(self) -> list[Parameter]:
        return [param for param in self._params if param.grad_req != "null"]

    def _unusable(self, bundles: list[Bundle], gradients: list[NDArray]) -> dict[Parameter, str]:
        """Why a parameter's gradient must not be used, for each where it must not."""
        raise NotImplementedError

    def _refuse(self, unusable: dict[Parameter, str]) -> None:
        raise NotImplementedError

    def _step(self, bundles: list[Bundle], gradients: list[NDArray]) -> None:
        """Change the first context's copy of each bundle, by way of `_optimize`."""
        raise NotImplementedError

    def _bundled(self, params: list[Parameter]) -> list[Bundle]:
        basis = [(p, p._dtype, p._grad_stype, getattr(p, "_constraint", None)) for p in params]
        if basis != self._bundling[0]:
            self._bundling = basis, list(map(Bundle, stackable(params)))
        return self._bundling[1]

    def _optimize(self, bundles: list[Bundle], gradients: list[NDArray], weights: list[NDArray]) -> None:
        indices = (tuple(map(self._indices.__getitem__, bundle.params)) for bundle in bundles)
        self._updaters[0].update(list(zip(indices, gradients, weights)))

    # The cluster

    def _join_cluster(self) -> None:
        """Take the first worker's weights now, so that the first gradient is already computed at them."""
        if self._is_in_cluster and all(param._data is not None for param in self._params):
            self._init_kvstore()
            self._init_params()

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

    def _allreduce_grads(self) -> None:
        if not self._kvstore:
            return
        params = self._trainable
        for param in params:
            for data, gradient in zip(param.list_data(), param.list_grad()):
                if not data._fresh_grad:  # It still holds the last sum.
                    mx.nd.zeros_like(legacy(gradient), out=legacy(gradient))
        if self._compression_params:
            # Compression would hide a bad gradient from the update, and keep it in its residual for ever.
            bundles = self._bundled(params)
            unusable: list[Parameter] = []
            for copy in range(len(self._contexts)):
                unusable += self._unusable(bundles, [bundle.gradient(copy) for bundle in bundles])
            if unusable := self._on_any_worker(unusable):
                for param in unusable:
                    legacy(param.list_grad()[0])[:] = np.nan
                return
        super()._allreduce_grads()

    def _update(self, ignore_stale_grad: bool = False) -> None:
        params = self._trainable
        fresh = [[data._fresh_grad for data in param._data or param.list_data()] for param in params]
        if ignore_stale_grad:
            params = self._on_any_worker([param for param, flags in zip(params, fresh) if any(flags)])
        elif not all(map(all, fresh)):
            stale = params[[all(flags) for flags in fresh].index(False)]
            raise UserWarning(
                f"Gradient of Parameter `{stale.name}` has not been updated by backward on every context "
                "since the last `step`. If that is intended, call step with ignore_stale_grad=True"
            )
        scaler = getattr(self, "_amp_loss_scaler", None)
        overflowed = scaler is not None and scaler.has_overflow(self._params)
        bundles = self._bundled(params)
        gradients = [bundle.gradient() for bundle in bundles]
        unusable = {} if overflowed else self._unusable(bundles, gradients)
        for param in params:
            for data in param._data:
                data._fresh_grad = False
        if overflowed or unusable:
            self._forget_batch()
            return self._refuse(unusable) if unusable else None
        try:
            if bundles:
                self._step(bundles, gradients)
        finally:
            for param in params if len(self._contexts) > 1 else ():
                first, *others = param.list_data()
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

    def load_states(self, fname: Any) -> None:
        super().load_states(fname)
        # The optimizer counts its updates, for schedules and bias corrections, by the device that made them.
        counts = self._optimizer._all_index_update_counts
        counts[self._contexts[0].device_id] = dict(self._optimizer._index_update_count)

    def _follow(self, param: Parameter) -> None:
        """Statistics that are loaded or initialized are what a refused batch must go back to."""
        if param in getattr(self, "_statistics", ()):
            self._keep_statistics([param])
