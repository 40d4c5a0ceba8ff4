"""A skip connection that cannot stretch distances more than its body does."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np
from mxnet.gluon import HybridBlock
from mxnet.symbol import Symbol

from .. import _checks
from .._arrays import Tensor, as_kind, is_numpy_kind, legacy, operators
from .._gluon import blocks
from .._gluon.copying import Layer
from .._gluon.tracing import describe, needs_shapes
from ..nn._inputs import check_input, floating
from .conv import OrthogonalConv


def _scaled(x: Tensor, factor: Tensor, channels: int | None) -> Tensor:
    """`x` times the one number in `factor`. Give `channels` only if `x` is a batch of images."""
    F = operators(x)
    if channels is None:
        return F.broadcast_mul(x, factor)
    # A depthwise convolution keeps MKLDNN's format. It is many times as fast as a broadcast, above all in
    # the backward pass.
    weight = F.tile(factor, (channels,)).reshape((channels, 1, 1, 1))
    return F.Convolution(x, weight, kernel=(1, 1), num_filter=channels, num_group=channels, no_bias=True)


class Residual(Layer):
    """``(1 - a) * x + a * body(x)``, with a learned `a` between 0 and 1, which starts at a half.

    If the body's Lipschitz bound is `L`, this block's is ``1 - a + a * L``. So it keeps a bound of one.

    Parameters
    ----------
    body : HybridBlock
        It must keep the shape of its input.
    dtype : str or type
        float32 or float64.
    **kwargs
        Those of `mxnet.gluon.HybridBlock`.

    Attributes
    ----------
    gate : Parameter, shape (1,)
        `a` is its sigmoid.

    Examples
    --------
    >>> block = Residual(mx.gluon.nn.Activation("relu"))
    >>> block.initialize()
    >>> block(mx.nd.array([[-4, 2]])).asnumpy()
    array([[-2.,  2.]], dtype=float32)
    """

    def __init__(self, body: HybridBlock, *, dtype: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(body, HybridBlock):
            raise TypeError(f"body must be a HybridBlock, such as a HybridSequential; got {body!r}")
        self.body = body
        dtype = _checks.float_dtype("dtype", dtype)
        self.gate = self.params.get("gate", shape=(1,), dtype=dtype, init="zeros")

    def hybrid_forward(self, F: ModuleType, x: Tensor, gate: Tensor) -> Tensor:
        y = self._mix(x, self.body(x), legacy(gate))
        return as_kind(y, is_numpy_kind(x))

    @needs_shapes
    def _mix(self, x: Tensor, body_output: Tensor, gate: Tensor) -> Tensor:
        F, dtype = operators(x), self.gate.dtype
        shape = check_input(self, x, dtype)
        body_shape = check_input(self, body_output, dtype)
        if shape is not None and body_shape is not None and shape != body_shape:
            raise ValueError(f"the body of {self.name} must keep the shape {shape}, but gives {body_shape}")

        channels = self._fixed_channels(x)
        # The sigmoid of -gate is 1 - a, and unlike that difference it keeps its digits where it is small.
        skip_part = _scaled(floating(x, dtype), F.sigmoid(-gate), channels)
        body_part = _scaled(floating(body_output, dtype), F.sigmoid(gate), channels)
        return F.elemwise_add(skip_part, body_part)

    def _fixed_channels(self, x: Tensor) -> int | None:
        """The channels of float32 images in a graph, if a convolution in the body keeps them fixed."""
        shape, dtype = describe(x)
        if not isinstance(x, Symbol) or shape is None or len(shape) != 4 or dtype != np.float32:
            return None
        for _, block in blocks.walk(self.body):
            if isinstance(block, (blocks.Convolution, OrthogonalConv)):
                return shape[1]
        return None
