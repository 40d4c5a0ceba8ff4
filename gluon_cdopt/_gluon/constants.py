"""A manifold's `Constant` in a graph. MXNet has no operator that holds data, so it is an input."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter, SymbolBlock
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .._arrays import Constant, in_current_mode, legacy
from . import patches, tracing

# Anyone's block may use a manifold with a constant, even in a program that constrains nothing.
Constant._install_patches = staticmethod(patches.install)


class _ConstantParameter(Parameter):
    """A graph input that Gluon feeds and exports like a parameter, but that no block owns."""

    def __init__(self, name: str, constant: Constant, dtype: str) -> None:
        super().__init__(name, grad_req="null", shape=constant.value.shape, dtype=dtype)
        self._constant = constant

    def data(self, ctx: mx.Context | None = None) -> NDArray:
        return in_current_mode(self._constant._array(self.dtype, ctx or mx.current_context()))

    def _reduce(self) -> NDArray:
        return self.data(mx.cpu())


def as_input(trace: tracing.Trace, constant: Constant, like: Symbol) -> Symbol:
    """The variable by which the graph that is being traced gets `constant`, in the dtype of `like`."""
    dtype = np.dtype(tracing.describe(like, now=True).dtype or "float32").name
    name = f"{constant.name}_{dtype}"
    if name not in trace.outside:
        tracing.depend_on([_ConstantParameter(name, constant, dtype)])
    return legacy(trace.outside[name].var())


def is_constant(input_name: str) -> bool:
    """Whether `as_input` gave this name."""
    name, _, _dtype = input_name.rpartition("_")
    return Constant._named(name) is not None


def supply(block: SymbolBlock) -> None:
    """Give values to the constants in a user's symbol, which Gluon took for trainable parameters."""
    params: list[Any] = list(block.params.values())
    initialized = [param for param in params if param._data is not None or param._deferred_init]
    for param in params:
        constant = Constant._named(param.name)
        if constant is None or param in initialized:
            continue
        param.grad_req = "null"
        param.shape = constant.value.shape
        param.init = mx.init.Constant(constant.value)
        if initialized:
            param.initialize(ctx=initialized[0].list_ctx())
