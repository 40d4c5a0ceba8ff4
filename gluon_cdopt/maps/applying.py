"""A weight's maps: the blocks that it passes through after `A`.

A map is no child of the weight's layer, which would then call it as one of its own layers or cells.
The layer only lists the map's parameters with its own.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter, ParameterDict, nn
from mxnet.gluon.parameter import DeferredInitializationError
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .._arrays import Tensor, in_current_mode, legacy
from .._checks import Shape
from .._gluon import attaching, blocks, copying, graphs, overrides, scope, tracing
from .._gluon.parameter import ManifoldParameter
from ..transfers import Transfer, build_layout, per_output, row_major
from . import paths
from .blocks import READY_MADE, LowRank, Rotation, Scale
from .following import Start, norms_in
from .statistics import Record


class WeightMap:
    """One weight's own copy of a map. The weight calls it, and tells it of its uses, writes and removal."""

    # Set inside an adapter's `disabled`.
    is_disabled = False
    # Set while the map holds a WeightNorm that started from the weight's values, and may have to start again.
    _start: Start | None = None

    def __init__(
        self, template: HybridBlock, layer: Block, weight: Parameter, prefix: str, record: Record
    ) -> None:
        self.block = copying.independent_copy(template)
        self.block.hybridize(False)  # It becomes part of whatever graph reads the weight.
        self.block.cast(weight.dtype)
        self.is_fitted = False
        self.record = record
        transfer = attaching.default_transfer(layer, weight)
        self.transfer: Transfer = per_output if transfer is row_major else transfer
        _rename_parameters(self.block, prefix)

    @property
    def parameters(self) -> dict[str, ManifoldParameter]:
        """By their dotted paths inside the map."""
        return {path: param for param, path in paths.first_paths(self.block).items()}

    def move_to(self, weight: Parameter) -> None:
        """Put the parameters on the contexts of `weight`, and initialize those that are not yet."""
        if not is_initialized(weight):
            return
        for param in self.parameters.values():
            if is_initialized(param):
                param.reset_ctx(weight.list_ctx())
            else:
                param.initialize(ctx=weight.list_ctx())

    def set_shapes(self, weight_shape: Shape) -> None:
        """Give a ready-made map's parameters their shapes, without running it."""
        self.block.set_shapes(*build_layout(self.transfer, weight_shape).var_shape)

    def fit(self, weight: ManifoldParameter) -> None:
        """Have the map find its shapes, and where to start, from the weight."""
        if type(self.block) in (LowRank, Rotation, Scale):  # They need no values, nor memory for copies.
            weight._finish_deferred_init()
            with self._naming_errors(weight):
                self.set_shapes(tuple(weight.shape))
                for param in self.parameters.values():
                    param._finish_deferred_init()
        else:
            self._run_outside_pass(weight)
            self.block.hybridize(False)  # This drops the graph that inferred its shapes.
            if norms_in(self.block):
                self._start = Start(weight, [each.block for each in (*self._earlier_maps(weight), self)])
        self.is_fitted = True

    def _run_outside_pass(self, weight: ManifoldParameter) -> None:
        # An empty context takes the run out of the forward pass, or the trace, that may be in progress.
        contextvars.Context().run(self._run_on_values, weight)

    def _earlier_maps(self, weight: ManifoldParameter) -> tuple[WeightMap, ...]:
        if self in weight.maps:
            return weight.maps[: weight.maps.index(self)]
        return weight.maps

    def _run_on_values(self, weight: ManifoldParameter) -> None:
        weight._finish_deferred_init()
        with mx.autograd.pause():
            values = weight.constraint.A(weight.guarded(weight.preview()))
            for earlier in self._earlier_maps(weight):  # Those that are disabled for now count too.
                earlier.prepare(weight)
                values = earlier._apply(weight, values)
            self._apply(weight, values).wait_to_read()

    def fit_if_ready(self, weight: ManifoldParameter) -> None:
        is_ready = weight.has_data and all(map(is_initialized, self.parameters.values()))
        if is_ready and not self.is_fitted:
            self.fit(weight)

    def prepare(self, weight: ManifoldParameter) -> None:
        """Do what must come before the map's parameters are read."""
        if not self.is_fitted:
            self.fit(weight)
        self.catch_up(weight)
        if tracing.trace.get() is not None:
            # A layer that only shares the weight does not list the map's parameters.
            tracing.depend_on(self.parameters.values())

    def __call__(self, weight: ManifoldParameter, values: Tensor) -> Tensor:
        if self.is_disabled:
            return values
        self.prepare(weight)
        if type(self.block) not in READY_MADE:
            # If W is a parameter that is frozen or accumulates, MXNet may give x a wrong gradient in `W + x`.
            values = values * 1
        return self._apply(weight, values)

    def _apply(self, weight: Parameter, values: Tensor) -> Tensor:
        layout = build_layout(self.transfer, tuple(weight.shape))
        with self._naming_errors(weight):
            result = self.block(in_current_mode(layout.weight_to_var(values)))
            if not isinstance(result, (Symbol, NDArray)):
                raise ValueError(f"a map must keep the shape, but it gives a {type(result).__name__}")
            if isinstance(result, NDArray) and result.shape != layout.var_shape:
                raise ValueError(f"a map must keep the shape, but it gives {result.shape}")
        return layout.var_to_weight(legacy(result))

    @contextlib.contextmanager
    def _naming_errors(self, weight: Parameter) -> Iterator[None]:
        try:
            yield
        except (ValueError, AssertionError, DeferredInitializationError, mx.MXNetError) as error:
            cause = error.__context__ if "Deferred initialization failed" in str(error) else error
            last_line = str(cause).strip().rpartition("\n")[2]
            shape = build_layout(self.transfer, tuple(weight.shape)).var_shape
            message = f"cannot map {weight.name}, a matrix of shape {shape}, by {self}: {last_line}"
            raise ValueError(message) from error

    # What the weight tells its maps.

    def before_use(self, weight: ManifoldParameter, call: scope.Call) -> None:
        self.catch_up(weight)
        if mx.autograd.is_training():
            self.record.note_training_in(call.network)

    def catch_up(self, weight: ManifoldParameter) -> None:
        """Start again if the weight has been written in place, which nothing could tell us of."""
        start = self._start
        if start is None or start.weight_may_have_trained() or not weight.has_data:
            return
        if start.may_be_stale(weight):
            self._start_again(weight)
        if mx.autograd.is_recording():
            start.note_recorded_pass(weight)

    def after_write(self, weight: ManifoldParameter) -> None:
        if self._start is not None and not self._start.weight_may_have_trained():
            self._start_again(weight)

    def after_load(self, weight: ManifoldParameter) -> None:
        self._start_again(weight)
        for param in self.parameters.values():
            if not is_initialized(param):  # The base's checkpoint has no values for it.
                # Fitting waits for the first pass, since the file may yet bring the map's own values.
                param.after_initialize = None
                param.initialize(ctx=weight.list_ctx())

    def after_removal(self) -> None:
        self.record.remove_map()

    def _start_again(self, weight: ManifoldParameter) -> None:
        """Unless the maps have been trained, have each WeightNorm take its lengths from the weight again."""
        if self._start is None or not weight.has_data:
            return
        if not self._start.maps_are_untrained():
            self._start = None
            return
        with contextlib.ExitStack() as hooks:
            for norm in norms_in(self.block):
                hook = norm.register_forward_pre_hook(lambda norm, inputs: norm.start_from(*inputs))
                hooks.callback(hook.detach)
            self._run_outside_pass(weight)
        self._start.note_values(weight)

    def __getstate__(self) -> dict[str, Any]:
        # A pickle outlives the context that disabled the map.
        return {**vars(self), "is_disabled": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "record" not in state:  # Release 0.3.0 pickled it.
            self.record = Record(map_count=1)

    def __deepcopy__(self, memo: dict[int, Any]) -> WeightMap:
        """A copy computes what the original does now, so that `freeze` leaves out a disabled map."""
        duplicate = memo[id(self)] = object.__new__(WeightMap)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    def __repr__(self) -> str:
        text = " ".join(repr(self.block).split()).replace("( )", "()")
        return f"{text} (disabled)" if self.is_disabled else text


def is_initialized(param: Parameter) -> bool:
    """Whether it has values, or will get them from the first batch."""
    return param._data is not None or bool(param._deferred_init)


def _rename_parameters(block: HybridBlock, prefix: str) -> None:
    """Name each parameter by `prefix` and its dotted path, since all copies of a map have the same names."""
    for param, path in paths.first_paths(block).items():
        ManifoldParameter.adopt(param).name = prefix + path
    for path, inner in blocks.walk(block):
        inner.params._prefix = prefix + path
        inner.params._params = {param.name: param for param in inner.params.values()}


def attach(layers: Sequence[Block], weight: ManifoldParameter, weight_map: WeightMap) -> None:
    """Put a map on a weight that `layers` hold."""
    weight.maps += (weight_map,)
    if not weight_map.is_fitted:
        for param in weight_map.parameters.values():
            param.after_initialize = functools.partial(weight_map.fit_if_ready, weight)
    attaching.use_dense_gradient(weight)
    graphs.invalidate(weight)
    weight._constrained_at = weight._changed_at
    for layer in layers:
        attaching.adopt_parameters(layer)
        overrides.add_to(layer)
        for method in collect_params, _collect_params_with_prefix:
            vars(layer)[method.__name__] = overrides.Override(method, layer)
        if isinstance(layer, nn.Embedding):
            blocks.operator_options(layer)["sparse_grad"] = False


def collect_params(layer: Block, select: str | None = None) -> ParameterDict:
    found = type(layer).collect_params(layer, select)
    if graphs.is_inferring.get():  # That graph leaves out the maps, and Gluon would miss their parameters.
        return found
    for param in layer.params.values():
        for weight_map in getattr(param, "maps", ()):
            # Gluon warns of parameters that a graph is given and does not use.
            is_left_out_of_graph = weight_map.is_disabled and scope.call.get() is not None
            if not is_left_out_of_graph:
                found.update(weight_map.block.collect_params(select))
    return found


def _collect_params_with_prefix(layer: Block, prefix: str = "") -> dict[str, Parameter]:
    found = type(layer)._collect_params_with_prefix(layer, prefix)
    for name, param in blocks.own_parameters(layer).items():
        for key, weight_map in blocks.named_maps(paths.join(prefix, name), param).items():
            found.update(weight_map.block._collect_params_with_prefix(key))
    return found
