"""Reading a weight in a form that the user names, and its penalty, inside a forward pass or outside one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .._arrays import Tensor, in_current_mode, legacy
from . import scope, tracing, turns
from .parameter import ManifoldParameter, is_plain, require_data, upkeep


def raw(param: Parameter, ctx: mx.Context | None) -> Tensor:
    """`W` as the forward pass in progress can use it: a variable, or the array on `ctx`."""
    _require_parameter(param)
    if scope.is_symbolic():
        return _variable(param)
    require_data(param)
    if is_plain(param):
        return in_current_mode(param.data(ctx))
    if _is_only_looking():
        return in_current_mode(Parameter.data(param, ctx))
    with _using(param, ctx) as weight:
        return in_current_mode(weight)


def effective(param: Parameter, ctx: mx.Context | None) -> Tensor:
    _require_parameter(param)
    if is_plain(param):
        return raw(param, ctx)
    if scope.is_symbolic():
        return in_current_mode(param.effective(_variable(param)))
    with _using(param, ctx) as weight:
        result = param.effective(weight)
        if result.handle.value == weight.handle.value:  # A write to the result must not reach the parameter.
            result = result * 1
    return in_current_mode(result)


def penalty(terms: dict[ManifoldParameter, float], ctx: mx.Context | None, like: Parameter | None) -> Tensor:
    """The sum of each factor times its parameter's ``||C(W)||_F^2``, as a scalar of the current mode.

    With nothing to sum it is a zero, with the dtype and the context of `like`.
    """
    is_symbolic = scope.is_symbolic()
    parts = []
    for param, factor in terms.items():
        if is_symbolic:
            param._beta_is_traced = True
        if factor and is_symbolic:
            parts.append(factor * _traced_squared_violation(param))
        elif factor:
            parts.append(factor * _squared_violation(param, ctx))
    total = sum(parts[1:], parts[0]) if parts else _zero(like, ctx)
    if mx.npx.is_np_array():
        return total.as_np_ndarray().reshape(())
    return total


def _squared_violation(param: ManifoldParameter, ctx: mx.Context | None) -> NDArray:
    require_data(param)
    if ctx is None and mx.autograd.is_recording() and len(param.list_ctx()) > 1:
        raise ValueError(
            f"{param.name} is on several contexts, {param.list_ctx()}: "
            "pass the context of the loss that the penalty is added to, as ctx"
        )
    ctx = ctx or param.list_ctx()[0]
    if _is_only_looking():
        with turns.holding(param):
            weight = upkeep.preview(param, legacy(Parameter.data(param, ctx)))
            return param.constraint.squared_violation(param.guarded(weight))
    with _using(param, ctx) as weight:
        return param.constraint.squared_violation(param.guarded(weight))


def _traced_squared_violation(param: ManifoldParameter) -> Symbol:
    def squared_violation(weight: Symbol) -> Symbol:
        return param.constraint.squared_violation(param.guarded(weight))

    def one_number(weight: Symbol) -> Symbol:
        return weight.sum().reshape((1,))

    return param.traced(squared_violation, legacy(_variable(param)), sketch=one_number)


def _zero(like: Parameter | None, ctx: mx.Context | None) -> Tensor:
    dtype = "float32" if like is None else like.dtype
    if scope.is_symbolic():
        return mx.sym.zeros((1,), dtype)
    if ctx is None and like is not None:
        ctx = like.list_ctx()[0]
    return mx.nd.zeros(1, ctx, dtype)


@contextlib.contextmanager
def _using(param: ManifoldParameter, ctx: mx.Context | None) -> Iterator[NDArray]:
    """The raw weight on `ctx` as a legacy array, once it has been projected if it needed that."""
    require_data(param)
    weight = legacy(Parameter.data(param, ctx))
    call = scope.call.get()
    if call is not None:
        param.use_in_pass(call)
        yield weight
        return
    with turns.holding(param):
        upkeep.use(param)
        yield weight


def _is_only_looking() -> bool:
    return scope.call.get() is None and not mx.autograd.is_recording()


def _variable(param: Parameter) -> Symbol:
    tracing.depend_on([param])
    return param.raw_var() if isinstance(param, ManifoldParameter) else param.var()


def _require_parameter(param: Parameter) -> None:
    if not isinstance(param, Parameter):
        raise TypeError(f"param must be a Gluon Parameter, such as layer.weight; got {type(param).__name__}")
