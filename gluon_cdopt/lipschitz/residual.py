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


def _scaled(x: Tensor, factor: Tensor, channels: int) -> Tensor:
    F = operators(x)
    if not channels:
        return F.broadcast_mul(x, factor)
    # This keeps MKLDNN's layout, and is many times as fast as a broadcast, above all backward.
    weight = F.tile(factor, (channels,)).reshape((channels, 1, 1, 1))
    return F.Convolution(x, weight, kernel=(1, 1), num_filter=channels, num_group=channels, no_bias=True)


class Residual(Layer):
    """``(1 - a) * x + a * body(x)``, with a learned `a` between 0 and 1, which starts at a half.

    Its bound is ``1 - a + a * (the body's)``, so around a body whose bound is one, it is one.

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
        self.gate = self.params.get(
            "gate", shape=(1,), dtype=_checks.float_dtype("dtype", dtype), init="zeros"
        )

    def hybrid_forward(self, F: ModuleType, x: Tensor, gate: Tensor) -> Tensor:
        return as_kind(self._mix(x, self.body(x), legacy(gate)), is_numpy_kind(x))

    @needs_shapes
    def _mix(self, x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
        F, dtype, shapes = (
            operators(x),
            self.gate.dtype,
            [check_input(self, z, self.gate.dtype) for z in (x, y)],
        )
        if None not in shapes and shapes[0] != shapes[1]:
            raise ValueError(
                f"the body of {self.name} must keep the shape {shapes[0]}, but gives {shapes[1]}"
            )
        channels = self._fixed_channels(x)
        # Unlike 1 - a, the sigmoid of -gate keeps its digits where it is small.
        skipped = _scaled(floating(x, dtype), F.sigmoid(-gate), channels)
        return F.elemwise_add(skipped, _scaled(floating(y, dtype), F.sigmoid(gate), channels))

    def _fixed_channels(self, x: Tensor) -> int:
        """The channels of float32 images in a graph, if a convolution fixes them for every batch; or 0."""
        shape, dtype = describe(x)
        if not isinstance(x, Symbol) or shape is None or len(shape) != 4 or dtype != np.float32:
            return 0
        inner = [block for _, block in blocks.walk(self.body)]
        convolutions = [block for block in inner if isinstance(block, (blocks.Convolution, OrthogonalConv))]
        return shape[1] if convolutions else 0
