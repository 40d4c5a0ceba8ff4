"""Writing: assigning, loading, casting and moving a weight. None of these projects it."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ... import _checks
from ..._arrays import as_float_array, in_current_mode, legacy
from ...errors import InfeasibleWeightError
from .. import scope
from . import upkeep
from .base import Base

# Gluon loads through `set_data`, which must not refuse a value then: half a network would be loaded.
_is_loading = ContextVar("is_loading", default=False)


class Writing(Base):
    # Where `initialize` and loading put the weight when they are given no context.
    default_ctx: mx.Context | None = None

    def set_data(self, data: Any) -> None:
        if _is_loading.get():
            self._store(data)
            return
        self._store(self._finite_array(data) if self.is_kept_feasible else data)
        for weight_map in self.maps:
            weight_map.after_write(self)

    def set_projected(self, values: NDArray) -> None:
        """Store values that are known to be on the manifold."""
        with mx.autograd.pause():
            self._store(in_current_mode(values))
        if self.has_data:
            upkeep.mark_checked(self)

    def _finite_array(self, data: Any) -> NDArray:
        with mx.autograd.pause():
            if isinstance(data, NDArray) and data.stype != "default":
                data = data.tostype("default")
            values = as_float_array(f"the values of {self.name}", data).astype(self.dtype, copy=False)
        if not np.isfinite(values.asnumpy()).all():
            raise InfeasibleWeightError(
                f"the new values of {self.name} hold NaN or infinity, so it was left as it was"
            )
        return in_current_mode(values)

    def _store(self, values: Any) -> None:
        for copy in legacy(self._data or []):
            upkeep.make_writable(copy)
        super().set_data(values)
        self.upkeep.refusal = None

    def _init_impl(self, data: NDArray, ctx_list: list[mx.Context]) -> None:
        """Gluon makes a parameter's arrays here."""
        if data.stype == "default":
            data = in_current_mode(data)
        self.upkeep = upkeep.Upkeep()
        super()._init_impl(data, ctx_list)

    def _load_init(self, data: NDArray, ctx: Any, *args: Any, **kwargs: Any) -> None:
        if ctx is None and not self.has_data and not self._deferred_init:
            ctx = self.default_ctx
        scope.within(_is_loading, True, super()._load_init, in_current_mode(data), ctx, *args, **kwargs)
        upkeep.judge_loaded(self)
        for weight_map in self.maps:
            weight_map.after_load(self)

    def reset_ctx(self, ctx: Any) -> None:
        if not self.has_data:
            super().reset_ctx(ctx)
            return
        # Gluon moves the values that it would save, and saving projects them or refuses them.
        ctx = mx.current_context() if ctx is None else ctx
        refusal = self.upkeep.refusal
        with mx.autograd.pause():
            self._init_impl(self._mean_of_copies(), [ctx] if isinstance(ctx, mx.Context) else ctx)
        self.upkeep.refusal = refusal

    def cast(self, dtype: Any) -> None:
        if not self.is_plain:
            _checks.float_dtype(f"the dtype of {self.name}", dtype)
        self._wait_until_unswapped()
        super().cast(dtype)
        self.upkeep.checked_counts = None  # The new arrays count their writes from the start.
        for weight_map in self.maps:
            weight_map.block.cast(dtype)
