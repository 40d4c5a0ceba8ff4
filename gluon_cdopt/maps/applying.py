"""A weight's maps: blocks that it passes through after `A`.

A map is no child of the weight's block, which would then call it as a cell or a layer. That block
only lists the map's parameters with its own.
"""

from __future__ import annotations

import contextvars
import functools
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter, ParameterDict, nn
from mxnet.gluon.parameter import DeferredInitializationError
from mxnet.symbol import Symbol

from .._arrays import Tensor, in_current_mode, legacy
from .._gluon import attaching, blocks, copying, graphs, overrides, tracing
from .._gluon.parameter import ManifoldParameter
from ..transfers import Transfer, build_layout, per_output, row_major
from . import statistics


class WeightMap:
    """One weight's own copy of a map, whose parameters are named from `prefix`."""

    def __init__(self, template: HybridBlock, owner: Block, param: Parameter, prefix: str) -> None:
        self.block, self.is_fitted = copying.independent_copy(template), False
        self.block.hybridize(False)  # It becomes part of whatever graph reads the weight.
        self.block.cast(param.dtype)
        transfer = attaching.default_transfer(owner, param)
        self.transfer: Transfer = per_output if transfer is row_major else transfer
        for key, (_, own) in blocks.named_parameters(self.block).items():
            ManifoldParameter.adopt(own).name = prefix + key
        for _, block in blocks.walk(self.block):
            block.params._params = {own.name: own for own in block.params.values()}
        for own in self.parameters.values() if param._data or param._deferred_init else ():
            is_placed = own.has_data or own._deferred_init
            own.reset_ctx(param.list_ctx()) if is_placed else own.initialize(ctx=param.list_ctx())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        statistics.watch()

    @property
    def parameters(self) -> dict[str, ManifoldParameter]:
        return {key: param for key, (_, param) in blocks.named_parameters(self.block).items()}

    def fit(self, param: ManifoldParameter) -> None:
        """Run once on the weight's values, from which the map finds its shapes and where to start."""

        def run() -> None:
            param._finish_deferred_init()
            with mx.autograd.pause():
                weight = param.constraint.A(param.preview())
                for earlier in param.maps[: param.maps.index(self)] if self in param.maps else param.maps:
                    weight = earlier(param, weight)
                self._apply(param, weight).wait_to_read()

        contextvars.Context().run(run)  # Outside the forward pass, or trace, that may be in progress.
        self.block.hybridize(False)  # Which drops the graph that inferred its shapes.
        self.is_fitted = True

    def before_use(self, param: ManifoldParameter, call: Any) -> None:
        """Called when a forward pass reads the weight."""

    def after_write(self, param: ManifoldParameter) -> None:
        """Called when the weight has been assigned or initialized."""

    def after_load(self, param: ManifoldParameter) -> None:
        """Called when the weight has been loaded."""

    def after_removal(self) -> None:
        """Called when the map is taken off the weight."""

    def fit_if_ready(self, param: ManifoldParameter) -> None:
        is_ready = param.has_data and all(
            own.has_data or own._deferred_init for own in self.parameters.values()
        )
        if is_ready and not self.is_fitted:
            self.fit(param)

    def __call__(self, param: ManifoldParameter, weight: Tensor) -> Tensor:
        if not self.is_fitted:
            self.fit(param)
        if isinstance(weight, Symbol):  # A tied block's graph does not hold them.
            tracing.depend_on(self.parameters.values())
        return self._apply(param, weight)

    def _apply(self, param: Parameter, weight: Tensor) -> Tensor:
        layout = build_layout(self.transfer, tuple(param.shape))
        subject = f"cannot map {param.name}, a matrix of shape {layout.var_shape}, by {self}"
        try:
            result = self.block(in_current_mode(layout.weight_to_var(weight)))
        except (ValueError, AssertionError, DeferredInitializationError, mx.MXNetError) as error:
            cause = error.__context__ if "Deferred initialization failed" in str(error) else error
            raise ValueError(f"{subject}: {str(cause).strip().splitlines()[-1]}") from error
        if not isinstance(result, Symbol) and getattr(result, "shape", None) != layout.var_shape:
            given = getattr(result, "shape", type(result).__name__)
            raise ValueError(f"{subject}: a map must keep the shape, but it gives {given}")
        return layout.var_to_weight(legacy(result))

    def __repr__(self) -> str:
        return " ".join(repr(self.block).split()).replace("( )", "()")


def attach(owners: list[Block], param: Parameter, weight_map: WeightMap) -> None:
    mapped = ManifoldParameter.adopt(param)
    mapped.maps += (weight_map,)
    for own in () if weight_map.is_fitted else weight_map.parameters.values():
        own.after_initialize = functools.partial(weight_map.fit_if_ready, mapped)
    attaching.use_dense_gradient(param)
    graphs.invalidate(param)
    mapped._constrained_at = mapped._changed_at
    for owner in owners:
        attaching.adopt_parameters(owner)
        overrides.add_to(owner)
        for method in collect_params, _collect_params_with_prefix:
            vars(owner)[method.__name__] = overrides.Override(method, owner)
        if isinstance(owner, nn.Embedding):
            owner._kwargs["sparse_grad"] = False


def collect_params(block: Block, select: str | None = None) -> ParameterDict:
    found = type(block).collect_params(block, select)
    for param in () if graphs.is_inferring.get() else block.params.values():
        for weight_map in getattr(param, "maps", ()):
            found.update(weight_map.block.collect_params(select))
    return found


def _collect_params_with_prefix(block: Block, prefix: str = "") -> dict[str, Parameter]:
    found = type(block)._collect_params_with_prefix(block, prefix)
    for name, param in blocks.own_parameters(block).items():
        for key, weight_map in blocks.named_maps(f"{prefix}.{name}" if prefix else name, param).items():
            found.update(weight_map.block._collect_params_with_prefix(key))
    return found


class Adapter(ParameterDict):
    """Parameters that are saved under their dotted paths, which another process will give them too."""

    def __init__(self, named: dict[str, Parameter]) -> None:
        super().__init__()
        self._paths = {param.name: path for path, param in named.items()}
        self.update({param.name: param for param in named.values()})

    def _by_path(self) -> dict[str, Parameter]:
        return {self._paths.get(name, name): param for name, param in self.items()}

    def save(self, filename: Any) -> None:
        """Write these parameters, and no others."""
        mx.nd.save(str(filename), {path: legacy(param._reduce()) for path, param in self._by_path().items()})

    def load(self, filename: Any, ctx: Any = None) -> None:
        """Read what `save` wrote. A file that does not fit raises `ValueError`, and changes nothing."""
        named, saved = self._by_path(), dict(mx.nd.load(str(filename)) or {})
        for path in sorted({*named, *saved}):
            if path not in saved or path not in named:
                where = "this adapter" if path in named else "the file"
                raise ValueError(f"{filename} does not fit: only {where} has {path}")
            shape, wanted = saved[path].shape, named[path].shape or saved[path].shape
            if len(shape) != len(wanted) or any(0 < size != given for size, given in zip(wanted, shape)):
                raise ValueError(f"{filename} does not fit: its {path} has shape {shape}, and not {wanted}")
        for path, param in named.items():
            param._load_init(saved[path], ctx, cast_dtype=True)
