"""The one place where a proof reads a network's weights."""

from __future__ import annotations

from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter

from .. import _checks
from .._gluon import blocks, deconvolution
from .._gluon.parameter import is_plain
from ..network import effective_weight


class NoBound(ValueError):
    """Why a layer has no bound. The proof catches it, and adds the layer's name."""


def values_on_each_context(param: Parameter) -> np.ndarray:
    """The effective values of `param` in float64, with a first axis for its contexts."""
    deconvolution.wait_until_readable()
    contexts = param.list_ctx()
    copies = np.stack([_effective_values(param, ctx) for ctx in contexts])
    if not is_plain(param) and param.maps:
        second_reading = _effective_values(param, contexts[0])
        if not np.array_equal(copies[0], second_reading, equal_nan=True):
            raise NoBound(f"the map of {param.name} gives another weight each time, even in inference")
    if not np.isfinite(copies).all():
        raise NoBound(f"{param.name} holds NaN or infinity")
    return copies


def values_of(param: Parameter) -> np.ndarray:
    """The effective values of `param` in float64. Its copies on all contexts must be equal."""
    copies = values_on_each_context(param)
    if (copies != copies[0]).any():
        raise NoBound(f"the copies of {param.name} on {param.list_ctx()} differ")
    return copies[0]


def _effective_values(param: Parameter, ctx: mx.Context) -> np.ndarray:
    with mx.autograd.pause():
        return _checks.real_array(param.name, effective_weight(param, ctx))


class Placement(NamedTuple):
    """The dtype that a network computes in, and its contexts. None means the current context."""

    dtype: Any
    contexts: list[mx.Context | None]


def placement(net: Block, default: Placement) -> Placement:
    """That of the network's first parameter, or `default` if it has no parameters."""
    params = [param for _, param in blocks.named_parameters(net).values()]
    if not params:
        return default
    return Placement(params[0].dtype, params[0].list_ctx())
