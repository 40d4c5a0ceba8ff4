"""Gradients that must not reach the optimizer. It squares them, and a state that overflows never recovers."""

from __future__ import annotations

import math

import numpy as np
from mxnet import optimizer as stock
from mxnet.gluon import Parameter

from .._gluon.parameter import raw_array
from .group import Group

# A weight with an entry beyond this has diverged, and a later batch will not mend it.
DIVERGED = 1e9
# Even float16 holds the square of this.
HARMLESS = 255


def unusable(groups: list[Group], optimizer: stock.Optimizer) -> dict[Parameter, str]:
    """What is wrong with each parameter's gradient that is not finite, or whose square is not."""
    not_finite, too_large = {}, {}
    for group in groups:
        norm = math.sqrt(group.squared_gradient_norm()) * optimizer.rescale_grad
        if norm <= HARMLESS:
            continue
        dtype = _dtype_of_squares(group.params[0], optimizer)
        limit = math.sqrt(np.finfo(dtype).max)
        if norm <= limit:
            continue
        gradient = group.gradient.data if group.is_sparse else group.gradient
        for param, values in zip(group.params, gradient.asnumpy().reshape(len(group.params), -1)):
            largest = float(np.abs(values).max())
            if not math.isfinite(largest):
                not_finite[param] = "holds NaN or infinity"
            elif min(largest * optimizer.rescale_grad, optimizer.clip_gradient or math.inf) > limit:
                too_large[param] = f"reaches {largest:.3g}, whose square overflows {dtype}"
    return {**not_finite, **too_large}


def _dtype_of_squares(param: Parameter, optimizer: stock.Optimizer) -> np.dtype:
    has_no_squares = isinstance(optimizer, (stock.SGD, stock.NAG, stock.Signum))
    if optimizer.multi_precision or has_no_squares:
        return np.result_type(param.dtype, np.float32)
    return np.dtype(param.dtype)


def refusal(causes: dict[Parameter, str], groups: list[Group]) -> FloatingPointError:
    """The error for what `unusable` found. It blames the batch only if no weight has diverged."""
    param, cause = next(iter(causes.items()))
    for weight in (weight for group in groups for weight in group.params):
        largest = float(np.abs(raw_array(weight).asnumpy()).max())
        if not largest <= DIVERGED:
            state = f"has diverged, to {largest:.3g}" if math.isfinite(largest) else "is not finite"
            return FloatingPointError(
                f"the weight {weight.name} {state}, and the gradient of {param.name} {cause}. "
                "Nothing was updated. Resume from a checkpoint, with a lower learning rate"
            )
    return FloatingPointError(
        f"the gradient of {param.name} {cause}. Nothing was updated, so you can skip "
        "this batch (after zero_grad(), if you accumulate gradients)"
    )
