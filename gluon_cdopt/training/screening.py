"""Gradients that must not reach the optimizer."""

from __future__ import annotations

import math

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter

from .._gluon.parameter import stored
from .group import Group
from .optimizers import squares_in_own_dtype

# A weight with an entry beyond this has diverged, and a later batch will not mend it.
DIVERGED = 1e9
# Even float16 holds the square of this.
HARMLESS = 255


def unusable(groups: list[Group], optimizer: mx.optimizer.Optimizer) -> dict[Parameter, str]:
    """What is wrong with each parameter's gradient that is not finite, or whose square is not."""
    not_finite, too_large = {}, {}
    for group in groups:
        if (length := math.sqrt(group.squared_gradient_norm()) * optimizer.rescale_grad) <= HARMLESS:
            continue
        # Optimizers square the gradient, and a state that has overflowed never recovers.
        dtype = np.result_type(group.params[0].dtype, "f2" if squares_in_own_dtype(optimizer) else "f4")
        if length <= (limit := math.sqrt(np.finfo(dtype).max)):
            continue
        gradient = group.gradient.data if group.is_sparse else group.gradient
        for param, values in zip(group.params, gradient.asnumpy().reshape(len(group.params), -1)):
            largest = float(np.abs(values).max())
            if not math.isfinite(largest):
                not_finite[param] = "holds NaN or infinity"
            elif min(largest * optimizer.rescale_grad, optimizer.clip_gradient or math.inf) > limit:
                too_large[param] = f"reaches {largest:.3g}, whose square overflows {dtype}"
    return {**not_finite, **too_large}


def refusal(param: Parameter, cause: str, trained: list[Parameter]) -> FloatingPointError:
    for other in trained:
        largest = float(np.abs(stored(other).asnumpy()).max())
        if not largest <= DIVERGED:
            state = f"has diverged, to {largest:.3g}" if math.isfinite(largest) else "is not finite"
            return FloatingPointError(
                f"the weight {other.name} {state}, and the gradient of {param.name} {cause}. "
                "Nothing was updated. Resume from a checkpoint, with a lower learning rate"
            )
    return FloatingPointError(
        f"the gradient of {param.name} {cause}. Nothing was updated, so you can skip "
        "this batch (after zero_grad(), if you accumulate gradients)"
    )
