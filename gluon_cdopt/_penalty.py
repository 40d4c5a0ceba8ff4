"""The quadratic penalty of some constrained parameters."""

from __future__ import annotations

import mxnet as mx
from mxnet.ndarray import NDArray

from ._gluon.parameter import ManifoldParameter


def as_scalar(value: NDArray) -> NDArray:
    """A one-entry legacy array as the current mode's scalar: shape ``(1,)``, or ``()`` for `mx.np`."""
    return value.as_np_ndarray().reshape(()) if mx.npx.is_np_array() else value


def weighted_penalty(terms: list[tuple[float, ManifoldParameter]], ctx: mx.Context | None) -> NDArray:
    total = None
    for factor, param in terms:
        weight = param.raw(ctx)
        if ctx is None and len(param.list_ctx()) > 1 and mx.autograd.is_recording():
            raise ValueError(
                f"{param.name} is on several contexts, {param.list_ctx()}: "
                "pass the context of the loss that the penalty is added to, as ctx"
            )
        term = factor * param.constraint.squared_violation(weight)
        total = term if total is None else total + term
    return as_scalar(total)
