"""Reading: which form of the weight `data` and `var` give, and computing the effective one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from ..._arrays import Tensor, in_current_mode, legacy
from ..._write_count import write_count
from .. import folding, overrides, scope, tracing, turns
from ..read_only import read_only
from ..scope import Call, Reader
from . import upkeep
from .base import Base, forget_variable, raw_array, require_data


class Reading(Base):
    """In a forward pass, or under ``record()``, it reads as its effective weight; elsewhere as raw."""

    def data(self, ctx: mx.Context | None = None) -> NDArray:
        raw = super().data(ctx)
        call = scope.call.get()
        if call is not None:
            return self._read_in_pass(raw, call)
        if self._is_recorded_use():
            with turns.holding(self):
                upkeep.use(self)
                return read_only(self.effective(self._with_gradient(raw)))
        self._wait_until_unswapped()
        return raw

    def list_data(self) -> list[NDArray]:
        copies = super().list_data()
        if not self.is_plain and mx.autograd.is_recording():
            return [self.data(ctx) for ctx in self._ctx_list]
        self._wait_until_unswapped()
        return copies

    def var(self) -> Symbol:
        call = scope.call.get()
        if self.is_plain or call is None or call.reader is Reader.GRAPH:
            return self.raw_var()
        return self._for_block(self.raw_var(), call)

    def _is_recorded_use(self) -> bool:
        """Whether a read outside a forward pass is a use, and so gives the effective weight.

        It is under ``record()``, except for a weight with ``restore=False`` and no map, as in CDOpt.
        """
        return (self.is_kept_feasible or bool(self.maps)) and mx.autograd.is_recording()

    def _read_in_pass(self, raw: NDArray, call: Call) -> Any:
        if self.is_plain:
            return raw if call.reader is Reader.FORWARD else self._with_gradient(raw)
        self.use_in_pass(call)
        for weight_map in self.maps:
            weight_map.before_use(self, call)
        raw = self._with_gradient(raw)
        if call.reader is Reader.GRAPH:
            return raw
        return self._for_block(raw, call)

    def use_in_pass(self, call: Call) -> None:
        """Project the weight if it needs that, and keep other threads' steps off it until the pass ends."""
        if self.is_kept_feasible:
            call.hold.add(self)
            upkeep.use(self)

    def _for_block(self, raw: Tensor, call: Call) -> Any:
        """The effective weight; or for a layer that can fold, a `LazyWeight`."""
        if call.reader is Reader.HYBRID_FORWARD:
            overrides.add_to(call.block)  # A block that only shares this weight has none yet.
            if folding.takes_lazy_weight(call.block, self):
                return folding.LazyWeight(self, legacy(raw))
        effective = self.effective(raw)
        if isinstance(effective, Symbol):
            return in_current_mode(effective)
        return read_only(effective)

    def _with_gradient(self, raw: NDArray) -> NDArray:
        """`raw`; or if it is frozen and its bias is not, an alias of it that takes a gradient.

        MKLDNN gives a bias a gradient only if the weight of its product takes one too.
        """
        bias_trains_alone = self._grad is None and any(bias._grad is not None for bias in self.biases)
        if not (bias_trains_alone and mx.autograd.is_recording()):
            return raw
        original, alias = self._gradient_aliases.get(raw.context, (None, None))
        if original is not raw:
            alias = raw.detach()
            alias.attach_grad()
            self._gradient_aliases[raw.context] = raw, alias
        return alias

    def preview(self) -> NDArray:
        """The raw weight that a use would get, or an unusable one as it lies. Nothing is stored."""
        require_data(self)
        with turns.holding(self), mx.autograd.pause():
            return upkeep.preview(self, raw_array(self)) * 1  # Not a view, which a step changes.

    def raw_var(self) -> Symbol:
        """The raw weight's variable, with the shape and dtype that the parameter has now."""
        trace = tracing.trace.get()
        if trace is not None:
            trace.is_ours = True
        signature = (self.shape, np.dtype(self.dtype))
        if signature != self._var_signature:  # Gluon would keep the variable of the first trace for ever.
            is_in_this_graph = trace is not None and self in trace.unshaped
            if self._var is not None and is_in_this_graph:
                self._var._set_attr(__shape__=str(tuple(self.shape)))
            else:
                forget_variable(self)
            self._var_signature = signature
        return in_current_mode(super().var())

    def effective(self, raw: Tensor) -> Tensor:
        """``A(raw)`` through the maps: a legacy tensor, computed once for a traced graph or a sequence."""
        raw = legacy(raw)
        if isinstance(raw, Symbol):
            return self._effective_symbol(raw)
        computed = scope.sequence.get()
        if computed is None:
            return self._apply_a_and_maps(raw)
        key = (self, raw.context, write_count(raw), mx.autograd.is_recording())
        if key not in computed:
            computed[key] = self._apply_a_and_maps(raw)
        return computed[key]

    def _effective_symbol(self, raw: Symbol) -> Symbol:
        trace = tracing.trace.get()
        if trace is None:
            return self._trace_a_and_maps(raw)
        if not self.has_shape:
            trace.unshaped[self] = raw
        if trace.is_sketching:
            return raw
        key = (self, tracing.subgraph_name())
        if key not in trace.effective:
            trace.effective[key] = self.traced(self._trace_a_and_maps, raw, sketch=lambda weight: weight)
        return trace.effective[key]

    def _trace_a_and_maps(self, raw: Symbol) -> Symbol:
        constraint = self.constraint
        try:
            with mx.name.Prefix(f"{self.name}_{tracing.subgraph_name()}"):
                return self._apply_a_and_maps(raw)
        except (TypeError, AttributeError, AssertionError, NotImplementedError) as error:
            culprit = "its map and A(X)" if self.maps else "A(X)"
            raise TypeError(
                f"cannot hybridize {self.name} on {constraint!r}: {error}. Write {culprit} with "
                "operators that take symbols (see gluon_cdopt.manifolds.operators), or do not hybridize"
            ) from error

    def _apply_a_and_maps(self, raw: Tensor) -> Tensor:
        weight = self.guarded(raw)
        if self.is_constrained:
            weight = self.constraint.A(weight)
        for weight_map in self.maps:
            weight = weight_map(self, weight)
        return weight

    def guarded(self, raw: Tensor) -> Tensor:
        """A copy of a grouped kernel, and any other weight as it is.

        Inference can leave a grouped kernel in a memory format of MKLDNN's, on which `reshape` fails.
        """
        return raw * 1 if self.is_grouped_kernel else raw

    def traced(self, function: Callable[[Symbol], Symbol], raw: Symbol, sketch: Callable[..., Any]) -> Symbol:
        """``function(raw)``. Until the weight has a shape, `sketch` gives a result of the same shape."""
        trace = tracing.trace.get()

        def function_or_sketch(raw: Symbol) -> Symbol:
            if trace is None or (self.has_shape and not trace.is_sketching):
                return function(raw)
            if not self.has_shape:  # Shape inference cannot pass backward through A.
                trace.unshaped[self] = raw
            if not trace.is_sketching:
                trace.is_provisional = True
            return sketch(raw)

        if self.has_shape:
            return function_or_sketch(raw)
        return tracing.needs_shapes(function_or_sketch)(raw)
