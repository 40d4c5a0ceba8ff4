"""Constraining: changing a parameter's constraint, and telling the graphs and the trainer that hold it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import ClassVar

import mxnet as mx
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray

from ... import _checks
from ..._arrays import as_float_array
from ...constraint import Constraint
from ...errors import InfeasibleWeightError
from .. import graphs, tracing
from . import upkeep
from .base import fit, has_shape, raw_array
from .writing import Writing


class Constraining(Writing):
    # Makes a stock trainer a `ManifoldTrainer`. `training/` sets it, as we cannot import from there.
    convert_trainer: ClassVar[Callable[[Trainer], None]]

    # Whether a cached graph holds `penalty_param` as a number.
    _beta_is_traced = False
    # Whether a cached graph depends on `is_frozen`.
    _freezing_is_traced = False
    # When it was last constrained or mapped, on the clock of `graphs.invalidate`.
    _constrained_at = 0

    def impose(self, constraint: Constraint, projected: NDArray | None = None) -> None:
        """Set the constraint, with the values that `prepare` gave for it."""
        self._constraint = constraint
        self._warned = set()
        self.upkeep = upkeep.Upkeep()
        if projected is not None:
            self.set_projected(projected)
        graphs.invalidate(self)
        if self.is_constrained:
            self._constrained_at = self._changed_at

    def drop_maps(self) -> None:
        for weight_map in self.maps:
            weight_map.after_removal()
        self.maps = ()
        graphs.invalidate(self)

    def is_frozen(self) -> bool:
        """Whether `grad_req` is "null". A graph that asks is traced again when the answer changes."""
        if tracing.trace.get() is not None:
            self._freezing_is_traced = True
        return self.grad_req == "null"

    @property
    def grad_req(self) -> str:
        return self._grad_req

    @grad_req.setter
    def grad_req(self, value: str) -> None:
        was_frozen = self._grad_req == "null"
        Parameter.grad_req.fset(self, value)
        if self._freezing_is_traced and was_frozen != (self._grad_req == "null"):
            graphs.invalidate(self)

    @property
    def penalty_param(self) -> float:
        return self._constraint.beta

    @penalty_param.setter
    def penalty_param(self, value: float) -> None:
        value = _checks.number("penalty_param", value, allow_zero=True)
        if self._beta_is_traced and value != self._constraint.beta:
            graphs.invalidate(self)
        self._constraint.beta = value

    @property
    def restore(self) -> bool:
        return self._constraint.restore

    @restore.setter
    def restore(self, value: bool) -> None:
        value = _checks.flag("restore", value)
        if value == self.restore:
            return
        constraint = copy.copy(self._constraint)  # A trainer regroups when it sees another object.
        constraint.restore = value
        prepare_trainer(self, constraint)
        self._constraint = constraint
        if value and self.upkeep.refusal is not None:  # The penalty may have brought it near since.
            upkeep.judge_loaded(self)

    def _set_trainer(self, trainer: Trainer) -> None:
        super()._set_trainer(trainer)
        self.upkeep.checked_counts = None  # This trainer may have a tighter tolerance.
        if self.is_kept_feasible and trainer is not None:
            Constraining.convert_trainer(trainer)


def prepare(param: Parameter, constraint: Constraint) -> NDArray | None:
    """Do all that can fail in constraining `param`, and change nothing. Returns its projected values."""
    _checks.float_dtype(f"the dtype of {param.name}", param.dtype)
    if has_shape(param):
        fit(constraint, param)
    values = _held_or_waiting_values(param)
    if values is None or constraint.is_free:
        return None
    try:
        with mx.autograd.pause():
            return constraint.project(values)
    except InfeasibleWeightError as error:
        message = f"cannot constrain {param.name}: {error}{constraint.layout_note(param._shape)}"
        raise InfeasibleWeightError(message, error.violation) from None


def prepare_trainer(param: Parameter, constraint: Constraint) -> None:
    """Make the trainer that holds `param` ready to keep `constraint`, or raise if it cannot be."""
    if param._trainer is None or constraint.is_free or not constraint.restore:
        return
    try:
        Constraining.convert_trainer(param._trainer)
    except ValueError as error:
        raise ValueError(f"cannot keep {param.name} on its manifold: {error}") from None


def _held_or_waiting_values(param: Parameter) -> NDArray | None:
    """Its values, or those that `set_data` gave it while its initialization was deferred."""
    if not param._deferred_init:
        values = raw_array(param)
        if values is not None:
            upkeep.make_writable(values)  # A grouped kernel cannot be reshaped in that layout either.
        return values
    *_, assigned = param._deferred_init
    if assigned is None:
        return None
    return as_float_array(param.name, assigned).astype(param.dtype)
