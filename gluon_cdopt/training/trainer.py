"""The trainer that keeps constrained weights on their manifolds."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter

from .. import _checks
from .._gluon.parameter import ManifoldParameter, is_restored
from .._gluon.trainer import LocalUpdateTrainer
from .._gluon.upkeep import DEFAULT_TOLERANCE
from . import screening
from .group import Group, grouped, traits
from .step import take_step

DEFAULT_MAX_STEP = 0.05


class ManifoldTrainer(LocalUpdateTrainer):
    """What a `gluon.Trainer` becomes when it holds a constrained weight. Build it to set its two options.

    After the optimizer's update it caps each constrained weight's step, and moves the weight back
    toward its manifold if it has drifted. Other parameters update as under the stock trainer.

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

    _tolerance, _max_step = DEFAULT_TOLERANCE, DEFAULT_MAX_STEP
    _grouping: tuple[list[Any], list[Group]] = ([], [])

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        kvstore: Any = "device",
        compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
        *,
        tolerance: float = DEFAULT_TOLERANCE,
        max_step: float = DEFAULT_MAX_STEP,
    ) -> None:
        self._tolerance = _checks.number("tolerance", tolerance)
        self._max_step = _checks.number("max_step", max_step)
        super().__init__(params, optimizer, optimizer_params, kvstore, compression_params, update_on_kvstore)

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
        if where is not None:
            where = _checks.real_array("where", where)
            if not np.isin(where, (0, 1)).all():
                raise ValueError("where must be a boolean mask, not a list of indices")
            try:
                where = np.broadcast_to(where != 0, param.shape)
            except ValueError:
                message = f"where has shape {where.shape}, which does not broadcast to {param.shape}"
                raise ValueError(f"{message}, the shape of {param.name}") from None
        self.updater.forget(param, where)

    def _loaded_groups(self, params: list[Parameter], context: int = 0) -> list[Group]:
        if (basis := [(param, traits(param)) for param in params]) != self._grouping[0]:
            self._grouping = basis, grouped(params)
        for group in self._grouping[1]:
            group.load(context)
        return self._grouping[1]

    def _unusable(self, params: list[Parameter], context: int) -> list[Parameter]:
        return list(screening.unusable(self._loaded_groups(params, context), self.optimizer))

    def _step(self, params: list[Parameter]) -> None:
        kept = list(filter(is_restored, params))
        with mx.autograd.pause(), np.errstate(all="ignore"):
            for param in kept:
                param.upkeep.before_step(param)
            groups = self._loaded_groups(params)
            if unusable := screening.unusable(groups, self.optimizer):
                self._forget_batch()
                raise screening.refusal(*next(iter(unusable.items())), params)
            take_step(groups, self.updater, self._max_step, self._tolerance)
        for param in kept:
            param.upkeep.stepped()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_grouping": ([], [])}


ManifoldParameter.adapt_trainer = staticmethod(ManifoldTrainer.convert)
