"""The limit on the size of an ONNX file."""

from __future__ import annotations

import math

import numpy as np
from mxnet.gluon import Block

# An ONNX file is one protobuf message, which can be no longer than this.
MAX_BYTES = 2**31 - 1


def parameter_bytes(net: Block) -> int:
    """The size of the parameters whose shapes are known. No value is read."""
    total = 0
    for param in net.collect_params().values():
        if param.shape and min(param.shape) > 0:
            total += math.prod(param.shape) * np.dtype(param.dtype).itemsize
    return total


def require_fits(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"this network takes {size / 2**30:.2f} GB, and an ONNX file holds at most 2 GB, which is "
            "protobuf's limit. Export the network in parts"
        )
