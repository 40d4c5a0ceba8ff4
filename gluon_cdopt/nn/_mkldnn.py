"""Keeping MKLDNN's memory formats away from the operators that cannot take them.

From 8 or 16 channels on, a float32 convolution on a CPU stores its output in blocks of channels, and
likewise the gradient of its input. Most operators convert such an array back to the plain format.
"""

from __future__ import annotations

import numpy as np
from mxnet.symbol import Symbol

from .._arrays import Tensor
from .._gluon.tracing import describe
from .._kernels import in_plain_format


def safe_to_reshape(x: Tensor) -> Tensor:
    """`x`, or a plain copy if it may be the output of a 3-D convolution. Call it under `needs_shapes`.

    A graph reshapes an array of five axes without converting it, and the next reshape then fails.
    """
    if not isinstance(x, Symbol):
        return x
    shape, dtype = describe(x)
    if shape is not None and len(shape) == 5 and dtype == np.float32:
        return in_plain_format(x)
    return x
