"""The trainer that keeps constrained weights on their manifolds. `_update` is a step from top to bottom."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter, Trainer

from .. import _checks
from .._arrays import legacy
from .._gluon import turns
from .._gluon.attaching import use_dense_gradient
from .._gluon.parameter import is_kept_feasible, upkeep
from .._gluon.parameter.constraining import Constraining
from . import converting, gradients, screening, state_files, statistics
from .group import Group, Grouping
from .step import take_step
from .updater import StackingUpdater

DEFAULT_MAX_STEP = 0.05


class ManifoldTrainer(Trainer):
    """What a `gluon.Trainer` becomes when it holds a constrained weight. Build it to set its two options.

    After the optimizer's update it caps each constrained weight's step, and moves the weight back
    toward its manifold if it has drifted. Other parameters update as under the stock trainer.

    On several contexts it sums the gradients, updates the first context, and copies the result to the
    others. Updating each context would let them drift apart under optimizers that draw noise.

    Parameters
    ----------
    params, optimizer, optimizer_params, kvstore, compression_params, update_on_kvstore
        As in `mxnet.gluon.Trainer`. Updating on the kvstore, and ``dist_async``, are refused.
    tolerance : float
        After each step, each constrained weight has ``||C(A(W))||_F <= tolerance`` and
        ``||W - A(W)|| <= tolerance ||W||``.
    max_step : float
        The longest step, as a fraction of the norm of the matrix (or row) that it moves, times the
        parameter's `lr_mult`. Linear subspaces, such as `Symmetric`, have no cap.

    Raises
    ------
    FloatingPointError
        From `step` or `update`, if a gradient or its square is not finite. No weight, optimizer state or
        running statistic has then changed. Also if a weight is not finite, or the step would make it so.

    Warns
    -----
    ManifoldWarning
        If a weight is stuck, because no part of its step can be kept feasible.

    Examples
    --------
    >>> from gluon_cdopt import ManifoldDense, feasibility_report
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldDense(4, in_units=8, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> trainer = ManifoldTrainer(layer.collect_params(), "sgd", {"learning_rate": 100}, tolerance=1e-5)
    >>> with mx.autograd.record():
    ...     loss = layer(mx.nd.ones((2, 8)))
    >>> loss.backward()
    >>> trainer.step(2)
    >>> feasibility_report(layer)["weight"].effective <= 1e-5
    True
    """

    # A converted trainer never runs our constructor, so these have defaults here.
    _tolerance = upkeep.DEFAULT_TOLERANCE
    _max_step = DEFAULT_MAX_STEP
    _is_set_up = False
    _has_voting_key = False

    _optimizer: mx.optimizer.Optimizer
    _updaters: list[Any]

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        kvstore: Any = "device",
        compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
        *,
        tolerance: float = upkeep.DEFAULT_TOLERANCE,
        max_step: float = DEFAULT_MAX_STEP,
    ) -> None:
        self._tolerance = _checks.number("tolerance", tolerance)
        self._max_step = _checks.number("max_step", max_step)
        super().__init__(params, optimizer, optimizer_params, kvstore, compression_params, update_on_kvstore)

    # A step. Gluon's `step` calls these three in turn.

    def _check_and_rescale_grad(self, scale: float) -> None:
        super()._check_and_rescale_grad(scale)
        # A negative threshold means no clipping, which not every optimizer knows.
        if (self._optimizer.clip_gradient or 0) < 0:
            self._optimizer.clip_gradient = None

    def _allreduce_grads(self) -> None:
        self._ensure_set_up()
        if not self._kvstore:
            return
        params = self._trainable()
        for param in params:
            self._leftovers.clear(param)
        # Compression would hide a bad gradient from `_update`, and keep it in its residual for ever.
        unusable = self._unusable_anywhere(params) if self._compression_params else []
        for param in unusable:
            legacy(param.list_grad()[0])[:] = np.nan
        if not unusable:
            super()._allreduce_grads()

    def _update(self, ignore_stale_grad: bool = False) -> None:
        self._ensure_set_up()
        params = self._with_new_gradients(ignore_stale_grad)
        restored = [param for param in params if is_kept_feasible(param)]
        for param in restored:
            upkeep.use(param)
        try:
            with mx.autograd.pause(), np.errstate(all="ignore"):
                groups = self._grouping.load(params)
                if not self._accepts_batch(groups):
                    return
                with turns.stepping(restored):
                    self._step_every_context(groups)
                    for param in restored:
                        upkeep.mark_checked(param)
        finally:
            self._end_batch(params)

    def _with_new_gradients(self, ignore_stale_grad: bool) -> list[Parameter]:
        params = []
        for param in self._trainable():
            if gradients.had_backward_pass(param):
                params.append(param)
            elif not ignore_stale_grad:
                raise UserWarning(
                    f"Gradient of Parameter `{param.name}` has not been updated by backward since the last "
                    "`step`. If that is intended, call step with ignore_stale_grad=True"
                )
            elif self._kvstore and self._leftovers.was_written_by_hand(param):
                params.append(param)  # Gluon steps on such a gradient only where it uses a kvstore.
        return self._on_any_worker(params) if ignore_stale_grad else params

    def _accepts_batch(self, groups: list[Group]) -> bool:
        """Raise if a gradient would overflow. Under a loss scaler that is routine, so only say no."""
        scaler = getattr(self, "_amp_loss_scaler", None)
        if scaler is not None and scaler.has_overflow(self._params):
            statistics.put_back(self)
            return False
        unusable = screening.unusable(groups, self._optimizer)
        if unusable:
            statistics.put_back(self)
            raise screening.refusal(unusable, groups)
        return True

    def _step_every_context(self, groups: list[Group]) -> None:
        try:
            take_step(groups, self.updater, self._max_step, self._tolerance)
        finally:
            if len(self._contexts) > 1:
                for group in groups:
                    group.copy_to_other_contexts()

    def _end_batch(self, params: list[Parameter]) -> None:
        for param in params:
            gradients.mark_stale(param)
            if self._kvstore:
                self._leftovers.note(param)
        statistics.start_batch(self)

    def _trainable(self) -> list[Parameter]:
        return [param for param in self._params if param.grad_req != "null"]

    # Several workers

    def _unusable_anywhere(self, params: list[Parameter]) -> list[Parameter]:
        unusable: list[Parameter] = []
        for context in range(len(self._contexts)):
            unusable += screening.unusable(self._grouping.load(params, context), self._optimizer)
        return self._on_any_worker(unusable)

    def _on_any_worker(self, chosen: list[Parameter]) -> list[Parameter]:
        """The parameters that this worker or another has chosen. Every worker must ask."""
        if not self._distributed:
            return chosen
        # Compression passes a value through unchanged only if it equals the threshold.
        yes = float((self._compression_params or {}).get("threshold", 0.5))
        is_chosen = set(chosen)
        votes = mx.nd.array([yes if param in is_chosen else 0 for param in self._params])
        key = len(self._params)
        if not self._has_voting_key:
            self._kvstore.init(key, votes)
            self._wait_for_workers()
            self._has_voting_key = True
        self._kvstore.pushpull(key, votes)
        return [param for param, total in zip(self._params, votes.asnumpy()) if total]

    def _init_params(self) -> None:
        super()._init_params()
        if self._distributed:
            self._wait_for_workers()

    def _wait_for_workers(self) -> None:
        # Otherwise a fast worker's first gradient replaces a value that a slow one has yet to pull.
        mx.nd.waitall()
        self._kvstore._barrier()

    # The optimizer's states

    @property
    def updater(self) -> StackingUpdater:
        self._ensure_set_up()
        return self._updaters[0]

    def save_states(self, fname: Any) -> None:
        """Write the optimizer and its states. If that fails, the file is left as it was."""
        with turns.holding(*self._params):
            state_files.save(self.updater, fname)

    def load_states(self, fname: Any) -> None:
        """Read what `save_states` wrote. Another network's file raises `ValueError`, and loads nothing."""
        self._updaters = [state_files.load(self.updater, fname, self._contexts[0].device_id)]
        self._optimizer = self.updater.optimizer

    def reset_state(self, param: Parameter, where: Any = None) -> None:
        """Forget the optimizer's state for `param`, as after giving it, or some of its rows, new values.

        Parameters
        ----------
        param : Parameter
        where : boolean array that broadcasts to ``param.shape``, optional
            The entries to forget. The count of steps, by which Adam corrects its averages, is then kept.

        Examples
        --------
        >>> layer = mx.gluon.nn.Dense(2, in_units=3)
        >>> layer.initialize()
        >>> trainer = ManifoldTrainer(layer.collect_params(), "adam")
        >>> trainer.reset_state(layer.weight, where=[[True], [False]])
        """
        if not isinstance(param, Parameter) or param not in self.updater.indices:
            raise ValueError(f"param must be one of this trainer's parameters, got {param!r}")
        if where is None:
            self.updater.forget(param)
        else:
            self.updater.forget_entries(param, _mask_for(param, where))

    # Setting up

    @staticmethod
    def _convert(trainer: Trainer) -> None:
        """Make a stock trainer, or one of a user's class, an instance of this class too."""
        if isinstance(trainer, ManifoldTrainer):
            return
        is_built = not converting.is_under_construction(trainer)
        if is_built:
            converting.require_supported(trainer)
        trainer.__class__ = converting.combined_class(trainer.__class__, ManifoldTrainer)
        if is_built:
            trainer._ensure_set_up()

    def _reset_kvstore(self) -> None:
        """Gluon's constructor ends with this, whichever class it began in."""
        super()._reset_kvstore()
        if self._is_set_up:
            return
        try:
            converting.require_supported(self)
        except ValueError:
            for param in self._params:
                param._trainer = None
            raise
        self._ensure_set_up()

    def _ensure_set_up(self) -> None:
        if self._is_set_up:
            return
        self._is_set_up = True
        self._kvstore_params["update_on_kvstore"] = False
        self._updaters = [StackingUpdater(self._optimizer, self._updaters[0].states, self._params)]
        self._grouping = Grouping()
        self._leftovers = gradients.Leftovers()
        statistics.start_batch(self)
        # A pickle drops the links from the optimizer to the parameters, and from those to the trainer.
        self._optimizer.param_dict = dict(enumerate(self._params))
        for param in self._params:
            if param._trainer is None:
                param._trainer = self
        is_in_cluster = "dist" in converting.kvstore_type(self)
        if is_in_cluster or self._compression_params:  # Neither can sum sparse gradients.
            for param in self._params:
                use_dense_gradient(param)
            self._contains_sparse_grad = False
        has_values = all(param._data is not None for param in self._params)
        if is_in_cluster and has_values and not self._kv_initialized:
            # Take the first worker's weights now, so that the first gradient is already computed at them.
            self._init_kvstore()
            self._init_params()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_grouping", "_leftovers")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Its parameters may not be unpickled yet, so the set-up waits for its first use.
        self.__dict__.update(state, _is_set_up=False)
        statistics.start_batch(self)


def _mask_for(param: Parameter, where: Any) -> np.ndarray:
    mask = _checks.real_array("where", where)
    if not np.isin(mask, (0, 1)).all():
        raise ValueError("where must be a boolean mask, not a list of indices")
    try:
        return np.broadcast_to(mask != 0, param.shape)
    except ValueError:
        raise ValueError(
            f"where has shape {mask.shape}, which does not broadcast to {param.shape}, "
            f"the shape of {param.name}"
        ) from None


Constraining.convert_trainer = staticmethod(ManifoldTrainer._convert)
