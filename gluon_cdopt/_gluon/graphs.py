"""Cached graphs: what is known while one is traced, and keeping them from going stale."""

from __future__ import annotations

import gc
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import HybridBlock, Parameter
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .._checks import Shape
from .._constant import Constant
from .._ops import Tensor, in_current_mode, legacy
from . import calls


def _infer(x: Symbol, method: str, attribute: str) -> Any:
    """What `x` will be for the arrays that the current trace was started with."""
    trace, known = calls.innermost(calls.TRACING), {}
    if trace is not None:
        arrays = [array for array in trace.local("flatten_args") if array is not None]
        used = set(x.list_arguments())
        for symbol, array in zip(trace.local("symbol_inputs"), arrays):
            if symbol.name in used and isinstance(array, NDArray):
                known[symbol.name] = getattr(array, attribute)
    try:
        outputs = getattr(x, method)(**known)[1]
    except mx.MXNetError:
        return None  # A mismatch further up, which running the graph reports.
    return outputs[0] if outputs else None


def shape_of(x: Tensor) -> Shape | None:
    """The shape of an array, or of a symbol on the first batch; None if that cannot be inferred."""
    if isinstance(x, NDArray):
        return x.shape
    shape = _infer(x, "infer_shape_partial", "shape")
    return shape if shape and min(shape) > 0 else None


def dtype_of(x: Tensor) -> str:
    dtype = x.dtype if isinstance(x, NDArray) else _infer(x, "infer_type_partial", "dtype")
    return np.dtype(dtype or "float32").name


class _GraphConstant(Parameter):
    """A graph input that Gluon feeds and exports like a parameter, but that no block owns."""

    def __init__(self, name: str, constant: Constant, dtype: str) -> None:
        super().__init__(name, grad_req="null", shape=constant.value.shape, dtype=dtype)
        self._constant = constant

    def data(self, ctx: mx.Context | None = None) -> NDArray:
        return in_current_mode(self._constant._array(self.dtype, ctx or mx.current_context()))

    def _reduce(self) -> NDArray:
        return self.data(mx.cpu())


def _graph_input(constant: Constant, like: Symbol) -> Symbol:
    dtype, trace = dtype_of(like), calls.innermost(calls.TRACING)
    if trace is None:
        return mx.sym.var(constant.name, shape=constant.value.shape)
    name, root = f"{constant.name}_{dtype}", trace.block
    if name not in trace.memo:
        trace.memo[name] = _GraphConstant(name, constant, dtype)
        # When this list is not empty, Gluon binds the graph's inputs from it, not from collect_params.
        inputs = root._cached_op_args or [(False, param) for param in root.collect_params().values()]
        root._cached_op_args = [*inputs, (False, trace.memo[name])]
    return legacy(trace.memo[name].var())


Constant._graph_input = _graph_input


def retrace(root: HybridBlock, args: tuple[Any, ...]) -> None:
    """Replace the graph that `root` traced without `A`, only to infer shapes, by the real one."""
    building = calls.innermost(calls.BUILDING)
    root._clear_cached_op()
    if building is None or building.block is not root:
        return
    # Gluon is about to compile the graph that it holds in its locals, so change that very object.
    stale = building.local("out")
    inputs, fresh = root._get_graph(*args)
    stale.handle, fresh.handle = fresh.handle, stale.handle
    root._cached_graph = (inputs, stale)
    building.local("params").update({param.name: param for _, param in root._cached_op_args})


def drop_graphs_using(param: Parameter) -> None:
    """Make every block whose cached graph reads `param` trace again, wherever that block is held."""
    if param._var is None:
        return  # Never traced.
    # Blocks do not know their parents; the garbage collector does.
    traced = [
        b for b in gc.get_objects() if issubclass(type(b), HybridBlock) and vars(b).get("_cached_graph")
    ]
    for block in traced:
        if block.collect_params()._params.get(param.name) is param:
            block._clear_cached_op()
