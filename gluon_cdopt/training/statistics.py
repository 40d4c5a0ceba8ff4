"""Putting back the running statistics that a refused batch has changed.

`BatchNorm` updates them before any trainer sees the gradient, and they need not be among the trainer's
parameters. So a training pass keeps a copy of each one as it reads it.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, Trainer
from mxnet.ndarray import NDArray

from .._arrays import legacy
from .._gluon import scope
from .._gluon.patches import Method, replaces

SUFFIXES = ("running_mean", "running_var", "moving_mean", "moving_var")


@dataclasses.dataclass
class _Backup:
    """One context's array of a statistic, and its values before the passes since step number `step`."""

    array: NDArray
    network: weakref.ref[Block]
    step: int
    before_first_pass: NDArray
    before_last_pass: NDArray


# All trainers number their steps together.
_step = 0
# The number of each trainer's last step. While there is no trainer, no copy is kept.
_last_steps: weakref.WeakKeyDictionary[Trainer, int] = weakref.WeakKeyDictionary()
_backups: weakref.WeakKeyDictionary[Parameter, dict[mx.Context, _Backup]] = weakref.WeakKeyDictionary()


def start_batch(trainer: Trainer) -> None:
    """The passes from now on belong to the next step of `trainer`."""
    global _step
    _step += 1
    _last_steps[trainer] = _step


@replaces(Parameter, "data")
def _data(stock: Method, param: Parameter, ctx: mx.Context | None = None) -> NDArray:
    array = stock(param, ctx)
    if param._grad is None and param.name.endswith(SUFFIXES) and _last_steps and mx.autograd.is_training():
        call = scope.call.get()
        if call is not None:
            _back_up(param, array, call.network)
    return array


def _back_up(param: Parameter, array: NDArray, network: Block) -> None:
    backups = _backups.setdefault(param, {})
    backup = backups.get(array.context)
    with mx.autograd.pause():
        values = legacy(array).copy()
        if backup is None or backup.step != _step or backup.array is not array:
            backups[array.context] = _Backup(array, weakref.ref(network), _step, values, values)
        else:
            is_finite = values - values == 0
            backup.before_last_pass = mx.nd.where(is_finite, values, backup.before_last_pass)


def put_back(trainer: Any) -> None:
    """Undo what the passes since the last step of `trainer` did to the statistics."""
    trained = set(trainer._params)
    accumulates = any(param.grad_req == "add" for param in trained)
    since_last_step = [
        backup
        for backups in list(_backups.values())
        for backup in backups.values()
        if backup.step >= _last_steps[trainer]
    ]
    networks = {backup.network() for backup in since_last_step} - {None}
    trained_networks = {net for net in networks if trained.intersection(net.collect_params().values())}  # type: ignore[union-attr]
    with mx.autograd.pause():
        for backup in since_last_step:
            array = legacy(backup.array)
            if backup.network() in trained_networks:
                values = backup.before_first_pass if accumulates else backup.before_last_pass
                values.copyto(array)
            elif not np.isfinite(array.asnumpy()).all():  # Such as a frozen backbone that is called apart.
                backup.before_last_pass.copyto(array)
