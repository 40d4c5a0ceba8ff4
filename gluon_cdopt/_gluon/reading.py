"""Reading weights by name of their form, and the penalty, inside a forward pass or outside one."""

from __future__ import annotations

import mxnet as mx
from mxnet.gluon import Parameter

from .._arrays import Tensor, in_current_mode, legacy
from . import scope, tracing
from .parameter import ManifoldParameter, is_plain, require_data


def _variable(param: Parameter) -> Tensor:
    tracing.depend_on([param])
    return param.raw_var() if isinstance(param, ManifoldParameter) else param.var()


def _require_parameter(param: Parameter) -> None:
    if not isinstance(param, Parameter):
        raise TypeError(f"param must be a Gluon Parameter, such as layer.weight; got {type(param).__name__}")


def raw(param: Parameter, ctx: mx.Context | None) -> Tensor:
    """`W` as the forward pass in progress can use it: a variable, or the array on `ctx`."""
    _require_parameter(param)
    if scope.is_symbolic():
        return _variable(param)
    require_data(param)
    return in_current_mode(param.data(ctx) if is_plain(param) else param.raw_for_user(ctx))


def effective(param: Parameter, ctx: mx.Context | None) -> Tensor:
    _require_parameter(param)
    if is_plain(param):
        return raw(param, ctx)
    if scope.is_symbolic():
        return in_current_mode(param.effective(_variable(param)))
    require_data(param)
    weight = param.current(Parameter.data(param, ctx).context)
    result = param.effective(weight)
    return in_current_mode(result * 1 if result.handle.value == weight.handle.value else result)


def penalty(terms: dict[ManifoldParameter, float], ctx: mx.Context | None, like: Parameter | None) -> Tensor:
    """The sum of each factor times ``||C(W)||_F^2``, as the current mode's scalar; zero is `like`'s kind."""
    is_symbolic, parts = scope.is_symbolic(), []
    for param, factor in terms.items():
        param._beta_is_traced |= is_symbolic
        if not factor:
            continue
        if is_symbolic:
            forms = (lambda constraint, weight: constraint.squared_violation(weight)), _one_number
            parts.append(factor * param.traced(*forms, legacy(_variable(param))))
            continue
        if ctx is None and mx.autograd.is_recording() and len(param.list_ctx()) > 1:
            raise ValueError(
                f"{param.name} is on several contexts, {param.list_ctx()}: "
                "pass the context of the loss that the penalty is added to, as ctx"
            )
        weight = param.current(ctx)
        parts.append(factor * param.constraint.squared_violation(weight))
    dtype = "float32" if like is None else like.dtype
    if parts:
        total = sum(parts[1:], parts[0])
    elif is_symbolic:
        total = mx.sym.zeros((1,), dtype)
    else:
        total = mx.nd.zeros(1, ctx or (like and like.list_ctx()[0]), dtype)
    return total.as_np_ndarray().reshape(()) if mx.npx.is_np_array() else total


def _one_number(weight: Tensor) -> Tensor:
    return weight.sum().reshape((1,))
