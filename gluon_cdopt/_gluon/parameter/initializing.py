"""Initializing: whatever an initializer draws, the weight starts on its manifold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..._arrays import in_current_mode, legacy
from ...errors import InfeasibleWeightError
from .. import graphs, scope
from . import upkeep
from .writing import Writing


class Initializing(Writing):
    # A map's parameter sets this, to find its shape from the weight as soon as both are initialized.
    after_initialize: Callable[[], None] | None = None

    def initialize(self, init: Any = None, ctx: Any = None, *args: Any, **kwargs: Any) -> None:
        if ctx is None:
            ctx = self.default_ctx
        before = self._data, self._grad, self._deferred_init
        try:
            super().initialize(init, ctx, *args, **kwargs)
        except InfeasibleWeightError:
            self._data, self._grad, self._deferred_init = before
            raise
        if self.after_initialize is not None:
            self.after_initialize()
        for weight_map in self.maps:
            weight_map.after_write(self)

    def _finish_deferred_init(self) -> None:
        # Gluon calls this in a forward pass. An initializer or a hook that reads `data()` is no part of that.
        if self._deferred_init:
            with mx.autograd.pause():
                scope.within(scope.call, None, self._make_first_values)

    def _make_first_values(self) -> None:
        init, contexts, default_init, assigned = self._deferred_init
        if assigned is not None:
            self._deferred_init = ()
            self._init_impl(assigned, contexts)
            return
        with upkeep.naming_errors(self):
            try:
                values, redrawn = self._draw(init, default_init)
            except InfeasibleWeightError:
                # About one large square draw in a hundred is singular by chance.
                values, redrawn = self._draw(init, default_init)
        self._deferred_init = ()
        self._init_impl(values, contexts)
        # We have written each new array once. A hook on `_init_impl`, as Horovod's, may have written again.
        self.upkeep.checked_counts = [1] * len(contexts)
        if redrawn:
            places = "; ".join(dict.fromkeys(redrawn))
            self.warn(
                "zeros",
                f"starts at random in {places}: its initial values there are zero, "
                f"which has no projection onto {self.constraint!r}",
            )

    def _draw(self, init: Any, default_init: Any) -> tuple[NDArray, list[str]]:
        """Projected values from the initializer, and the names of the parts where it gave only zeros."""
        shape = self.shape
        if len(shape) == 1 and self.init is None:  # Xavier refuses a vector, and accepts a row.
            shape = (1, *shape)
        # The samplers of mx.np cannot fill float64.
        with mx.util.np_array(mx.npx.is_np_array() and np.dtype(self.dtype) != np.float64):
            values = in_current_mode(mx.nd.zeros(shape, mx.cpu(), self.dtype))
            mx.init.create(default_init)(mx.init.InitDesc(self.name, {"__init__": init}), values)
        values = legacy(values).reshape(self.shape)
        if self.is_constrained:
            return self.constraint.start_from(values)
        return values, []

    def _init_grad(self) -> None:
        if self.is_constrained and self.grad_req == "add" and self._grad_stype != "default":
            self._grad_stype = "default"  # A lookup cannot add to a sparse gradient.
            graphs.invalidate(self)
        super()._init_grad()
