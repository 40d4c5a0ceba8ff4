"""Saving: what a checkpoint, a copy and a pickle get of a parameter."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from ..._arrays import from_numpy, in_current_mode
from ...constraint import Constraint
from ...errors import InfeasibleWeightError
from .. import patches, turns
from . import upkeep
from .base import raw_array
from .writing import Writing

_LEFT_BEHIND = ("upkeep", "_gradient_aliases", "_var_signature", "_warned", "_constrained_at")
# Pickles of earlier releases have these too.
_OBSOLETE = ("revision", "_is_loading")


class Saving(Writing):
    def _reduce(self) -> NDArray:
        """The array that Gluon saves. It asks for all of them before it opens the file."""
        Parameter.list_data(self)  # This raises Gluon's own error if there are no values yet.
        with turns.holding(self):
            upkeep.use(self)
            values = self._mean_of_copies()
        if self.is_kept_feasible and len(self._data) > 1:
            values = upkeep.project_if_needed(self, values)
        # A plain parameter may hold infinity on purpose, as a mask does.
        _require_numbers(self, values, allow_infinity=self.is_plain)
        for weight_map in self.maps:
            weight_map.catch_up(self)
            for param in weight_map.parameters.values():
                if param.has_data:
                    _require_numbers(param, raw_array(param), allow_infinity=False)
        return in_current_mode(values)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _LEFT_BEHIND}
        state.update(_grad=None, _trainer=None, _var=None, _changed_at=0)
        if self.has_data:
            with turns.holding(self):
                try:
                    upkeep.use(self)
                except InfeasibleWeightError:  # An unusable weight is copied as it lies.
                    state["is_unfinished"] = self.upkeep.refusal is None
                state["_data"] = self._mean_of_copies().asnumpy()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        patches.install()
        state = _in_current_format(state)
        # The user wrote values with no projection. Unlike a far checkpoint, they can be mended in place.
        is_unfinished = state.pop("is_unfinished", False)
        self.__dict__.update(state)
        self._start_caches()
        if self.has_data:
            self._init_impl(from_numpy(state["_data"], ctx=mx.cpu()), self._ctx_list)
            if not is_unfinished:
                upkeep.judge_loaded(self)


def _require_numbers(param: Parameter, values: NDArray, allow_infinity: bool) -> None:
    entries = values.asnumpy()
    if entries.dtype.kind != "f":
        return
    is_bad = np.isnan(entries) if allow_infinity else ~np.isfinite(entries)
    if is_bad.any():
        raise InfeasibleWeightError(
            f"{param.name} holds NaN or infinity, so nothing was saved. Go back to the last checkpoint"
        )


def _in_current_format(state: dict[str, Any]) -> dict[str, Any]:
    state = {name: value for name, value in state.items() if name not in _OBSOLETE}
    is_from_0_1 = "_changed_at" not in state
    if is_from_0_1:  # That release kept the constraint's keywords in a "recipe".
        keywords = vars(state.pop("recipe")) if "recipe" in state else {}
        state["_constraint"] = Constraint(beta=state.pop("penalty_param", 0), **keywords)
    return state
