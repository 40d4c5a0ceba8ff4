"""The one place where a bound reads a network's weights."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter

from .. import _checks
from .._gluon import blocks, deconvolution
from ..network import effective_weight


class NoBound(ValueError):
    """Why a layer cannot be vouched for."""


def on_each_context(param: Parameter) -> np.ndarray:
    """What a forward pass reads for `param`, in float64, with a first axis for the contexts."""
    deconvolution.wait_until_readable()
    with mx.autograd.pause():
        copies = [_checks.real_array(param.name, effective_weight(param, ctx)) for ctx in param.list_ctx()]
        is_random = getattr(param, "maps", ()) and not np.array_equal(
            copies[0], effective_weight(param, param.list_ctx()[0]).asnumpy(), equal_nan=True
        )
    if is_random:
        raise NoBound(f"the map of {param.name} gives another weight each time, even in inference")
    if not np.isfinite(copies).all():
        raise NoBound(f"{param.name} holds NaN or infinity")
    return np.stack(copies)


def served(param: Parameter) -> np.ndarray:
    """The same for a trained weight, on which all contexts must agree."""
    copies = on_each_context(param)
    if (copies != copies[0]).any():
        raise NoBound(f"the copies of {param.name} on {param.list_ctx()} differ")
    return copies[0]


def placement(net: Block) -> tuple[Any, list[mx.Context]] | None:
    """The dtype and the contexts of a network's first parameter, if it has any."""
    params = [param for _, param in blocks.named_parameters(net).values()]
    return (params[0].dtype, params[0].list_ctx()) if params else None
