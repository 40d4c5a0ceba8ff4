"""Batch normalization without the division, which would stretch distances."""

from __future__ import annotations

from numbers import Integral
from types import ModuleType
from typing import Any

from mxnet.gluon import nn

from .. import _checks
from .._arrays import Tensor, as_kind, is_numpy_kind, legacy, needs_gradient
from .._checks import Shape
from .._gluon.copying import Layer
from .._gluon.tracing import needs_shapes
from .._kernels import in_plain_format
from ..nn._inputs import check_input, floating

# The layer runs MXNet's BatchNorm, the only operator that can keep a running mean inside a graph. That
# multiplies by gamma / sqrt(variance + epsilon). With SCALE as gamma and its square as epsilon, the variance
# is lost in rounding, and the factor is one.
SCALE = 2.0**40


def _suits_batch_norm(shape: Shape | None, axis: int) -> bool:
    """Whether MXNet's BatchNorm can take an input of `shape` as it is: rows, or images with channels first.

    It reshapes any other input, and its backward pass then fails if a convolution has left the input, or
    the output's gradient, in MKLDNN's format.
    """
    return shape is not None and (len(shape) == 2 or (len(shape) == 4 and axis == 1))


class BatchCentering(Layer, nn.BatchNorm):
    """Subtracts each channel's mean: the batch's in training, and the running mean in inference.

    The output has the input's shape, and in inference the layer keeps all distances. As in
    `mxnet.gluon.nn.BatchNorm`, the running mean moves in each backward pass. The layer has the parameters
    of `BatchNorm`, but only `running_mean` has an effect.

    Parameters
    ----------
    axis : int
        The axis of the channels. The mean is taken over all the other axes.
    momentum : float
        From 0 to 1. Each batch sets the running mean to ``momentum * old + (1 - momentum) * batch's``.
    in_channels : int
        With 0, it is inferred at the first call.
    **kwargs
        Those of `mxnet.gluon.HybridBlock`.

    Examples
    --------
    >>> layer = BatchCentering()
    >>> layer.initialize()
    >>> with mx.autograd.record():
    ...     y = layer(mx.nd.array([[1], [5]]))
    >>> y.backward()
    >>> y.asnumpy().tolist(), layer.running_mean.data().asnumpy().round(3)
    ([[-2.0], [2.0]], array([0.3], dtype=float32))
    """

    def __init__(self, axis: int = 1, momentum: float = 0.9, *, in_channels: int = 0, **kwargs: Any) -> None:
        if isinstance(axis, bool) or not isinstance(axis, Integral):
            raise TypeError(f"axis must be an integer, got {axis!r}")
        if _checks.number("momentum", momentum, allow_zero=True) > 1:
            raise ValueError(f"momentum must be from 0 to 1, got {momentum!r}")
        super().__init__(
            axis=int(axis),
            momentum=float(momentum),
            epsilon=SCALE**2,
            center=True,
            scale=False,
            in_channels=_checks.size("in_channels", in_channels, minimum=0),
            **kwargs,
        )
        # With scale=False, gamma does not train, but the operator would also take it for one.
        self._kwargs["fix_gamma"] = False

    @needs_shapes
    def hybrid_forward(
        self, F: ModuleType, x: Tensor, gamma: Tensor, beta: Tensor, running_mean: Tensor, running_var: Tensor
    ) -> Tensor:
        shape = check_input(self, x, self.beta.dtype)
        inputs, axis = floating(x, self.beta.dtype), self._kwargs["axis"]
        if shape is not None and not -len(shape) <= axis < len(shape):
            raise ValueError(f"{self.name} has its channels on axis {axis}, but its input has shape {shape}")

        # The running mean moves in the backward pass, which a first layer has only if one of its inputs
        # wants a gradient. So beta is trainable, and takes part with no effect.
        scale, shift = legacy(gamma) * SCALE, legacy(beta) * 0
        parameters = [scale, shift, legacy(running_mean), legacy(running_var)]
        if _suits_batch_norm(shape, axis) or not needs_gradient(inputs):
            y = F.BatchNorm(inputs, *parameters, name="fwd", **self._kwargs)
        else:
            y = F.BatchNorm(in_plain_format(inputs), *parameters, name="fwd", **self._kwargs)
            y = in_plain_format(y)
        return as_kind(y, is_numpy_kind(x))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(axis={self._kwargs['axis']}, momentum={self._kwargs['momentum']:g})"
