"""Convolutions that are orthogonal as operators."""

from __future__ import annotations

import dataclasses
import math
from numbers import Integral
from types import ModuleType
from typing import Any, ClassVar

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter, nn
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .. import _checks
from .._arrays import Tensor, in_current_mode, legacy, operators
from .._checks import Shape
from .._gluon import blocks
from .._gluon.tracing import describe, needs_shapes
from ..constraint import ConstraintKeywords
from ..manifolds import Stiefel
from ..network import effective_weight
from ..nn._base import ConstrainedLayer
from ..nn._inputs import check_input, floating
from . import _layers
from ._factors import FACTOR_NAMES, Factorization, PerGroup
from ._norms import Axis, convolution_norm
from ._weights import values_of
from .sorting import in_runs


def _per_axis(name: str, value: Any, axes: int, minimum: int = 1) -> Shape:
    """The argument `name` as one integer for each spatial axis."""
    sizes = (value,) * axes if np.ndim(value) == 0 else tuple(value)
    message = f"{name} must be an integer of {minimum} or more, or a tuple of {axes}; got {value!r}"
    if any(isinstance(size, bool) or not isinstance(size, Integral) for size in sizes):
        raise TypeError(message)
    if len(sizes) != axes or min(sizes) < minimum:
        raise ValueError(message)
    return tuple(map(int, sizes))


def _require_orthogonal(options: dict[str, Any], is_circular: bool) -> None:
    """Raise if no convolution with these operator options is orthogonal."""
    kernel, strides, padding, dilation = (options[key] for key in ("kernel", "stride", "pad", "dilate"))
    if any(size < stride for size, stride in zip(kernel, strides)):
        raise ValueError(
            f"kernel_size={kernel} is smaller than strides={strides}, so the layer would never read "
            "some pixels, and could not keep its input's norm. Use a kernel no smaller than the stride"
        )
    if any(math.gcd(stride, step) > 1 for stride, step in zip(strides, dilation)):
        raise ValueError(
            f"strides={strides} and dilation={dilation} have a common factor, so the layer would never "
            "read some pixels, and could not keep its input's norm. Set one of them to 1"
        )
    max_padding = tuple(step * (size - 1) // 2 for step, size in zip(dilation, kernel))
    if is_circular and any(pad > most for pad, most in zip(padding, max_padding)):
        raise ValueError(
            f"circular padding={padding} would repeat outputs, which takes the norm above one. "
            f"With kernel_size={kernel}, use padding of at most {max_padding}, or padding_mode='zeros'"
        )


def _as_pair(sizes: Shape) -> Shape:
    """A signal counts as an image with a height of one."""
    return (1, *sizes) if len(sizes) == 1 else sizes


def _pad_circularly(x: Tensor, axis: int, padding: int, stride: int) -> Tensor:
    F = operators(x)
    if stride > 1:
        # This changes nothing, but makes a cached graph fail on a length that the stride does not divide.
        x = F.reshape_like(in_runs(x, axis, stride), x)
    last = F.slice_axis(x, axis=axis, begin=-padding, end=None)
    first = F.slice_axis(x, axis=axis, begin=0, end=padding)
    return F.concat(last, x, first, dim=axis)


class OrthogonalConv(ConstrainedLayer):
    """The base of `OrthogonalConv1D` and `OrthogonalConv2D`.

    Its parameters are the factors that `_factors.py` describes, until `freeze` replaces them by `weight`.
    """

    _layout: ClassVar[str]

    def __init__(
        self,
        channels: int,
        kernel_size: Any,
        strides: Any = 1,
        padding: Any = 0,
        *,
        padding_mode: str = "zeros",
        use_bias: bool = True,
        in_channels: int = 0,
        dilation: Any = 1,
        groups: int = 1,
        layout: str | None = None,
        activation: str | None = None,
        weight_initializer: Any = None,
        bias_initializer: Any = "zeros",
        penalty_param: float = 0,
        restore: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if padding_mode not in ("zeros", "circular"):
            raise ValueError(f"padding_mode must be 'zeros' or 'circular', got {padding_mode!r}")
        if layout not in (None, self._layout):
            raise ValueError(f"layout must be {self._layout!r}, got {layout!r}")
        if not (activation is None or isinstance(activation, str)):
            raise TypeError(
                f"activation must be a name, or None and then a layer of its own; got {activation!r}"
            )
        channels, groups = _checks.size("channels", channels), _checks.size("groups", groups)
        in_channels = _checks.size("in_channels", in_channels, minimum=0)
        if channels % groups or in_channels % groups:
            raise ValueError(f"groups={groups} must divide channels={channels} and in_channels={in_channels}")
        axes = len(self._layout) - 2
        kernel_size = _per_axis("kernel_size", kernel_size, axes)
        strides = _per_axis("strides", strides, axes)
        self._is_circular = padding_mode == "circular"
        # The options of the Convolution operator, under the name that Gluon's convolutions give them.
        self._kwargs: dict[str, Any] = {
            "kernel": kernel_size,
            "stride": strides,
            "pad": _per_axis("padding", padding, axes, minimum=0),
            "dilate": _per_axis("dilation", dilation, axes),
            "num_filter": channels,
            "num_group": groups,
            "no_bias": not use_bias,
            "layout": self._layout,
        }
        _require_orthogonal(self._kwargs, self._is_circular)

        # As the arguments give it, so perhaps without its inputs. `_factorization` fills those in.
        self._declared = Factorization(
            in_channels // groups, channels // groups, groups, _as_pair(kernel_size), _as_pair(strides)
        )
        with self.name_scope():
            for name, shape in self._declared.shapes.items():
                factor = self.params.get(name, shape=shape, init=weight_initializer, allow_deferred_init=True)
                setattr(self, name, factor)
            self.bias = None
            if use_bias:
                self.bias = self.params.get("bias", shape=(channels,), init=bias_initializer)
            self.act = None
            if activation is not None:
                self.act = nn.Activation(activation, prefix=f"{activation}_")
        self._constrain(ConstraintKeywords(Stiefel, penalty_param, PerGroup(groups), restore=restore))

    @property
    def _in_channels(self) -> int:
        """0 until it is known. Weights that were loaded or are shared know it before the first call."""
        return max(0, self._weights[0].shape[1]) * self._declared.groups

    @property
    def _factorization(self) -> Factorization:
        return dataclasses.replace(self._declared, inputs=self._in_channels // self._declared.groups)

    @property
    def _factors(self) -> dict[str, Parameter]:
        """The factors by name. A frozen layer has none."""
        return {name: param for name, param in blocks.own_parameters(self).items() if name in FACTOR_NAMES}

    @property
    def _circular_padding(self) -> Shape:
        """Along each axis; zeros if the layer pads with zeros."""
        padding = self._kwargs["pad"]
        return padding if self._is_circular else (0,) * len(padding)

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, (NDArray, Symbol)):
            raise TypeError(f"{self.name} takes an MXNet array, got {type(x).__name__}")
        if not self._in_channels:
            self._infer_channels(describe(x, now=True).shape)
        self._check_input(x)
        return super().forward(x)

    def _infer_channels(self, shape: Shape | None) -> None:
        groups = self._declared.groups
        if shape is None or len(shape) != len(self._layout) or shape[1] % groups:
            raise ValueError(
                f"{self.name} cannot infer in_channels from an input of shape {shape}: it takes "
                f"the layout {self._layout}, where groups={groups} divides in_channels"
            )
        factorization = dataclasses.replace(self._declared, inputs=shape[1] // groups)
        for name, factor in self._factors.items():
            factor.shape = factorization.shapes[name]

    @needs_shapes
    def _check_input(self, x: Tensor) -> None:
        shape = check_input(self, x, self._weights[0].dtype)
        if shape is None:
            return
        if len(shape) != len(self._layout) or shape[1] != self._in_channels:
            raise ValueError(
                f"{self.name} takes the layout {self._layout} with in_channels={self._in_channels}, "
                f"got shape {shape}"
            )
        padding, strides = self._circular_padding, self._kwargs["stride"]
        for length, pad, stride in zip(shape[2:], padding, strides):
            if pad and (length % stride or length < pad):
                raise ValueError(
                    f"{self.name} wraps its input around, which is orthogonal only if its sides are "
                    f"multiples of strides={strides} and at least padding={padding}; "
                    f"got shape {shape}. Resize the input, or use padding_mode='zeros'"
                )

    @needs_shapes
    def hybrid_forward(
        self, F: ModuleType, x: Tensor, bias: Tensor | None = None, weight: Tensor = None, **factors: Tensor
    ) -> Tensor:
        x = floating(x, self._weights[0].dtype)
        options = dict(self._kwargs)
        if self._is_circular:
            for axis, (pad, stride) in enumerate(zip(options["pad"], options["stride"]), start=2):
                if pad:
                    x = _pad_circularly(x, axis, pad, stride)
            options["pad"] = (0,) * len(options["pad"])
        kernel = self._kernel(factors) if weight is None else legacy(weight)
        y = in_current_mode(F.Convolution(x, kernel, legacy(bias), name="fwd", **options))
        return y if self.act is None else self.act(y)

    def _kernel(self, factors: dict[str, Tensor]) -> Tensor:
        """The product of the factors' effective weights, as a legacy tensor."""
        kernel = self._factorization.kernel(**{name: legacy(factor) for name, factor in factors.items()})
        if self._layout == "NCW":
            return kernel.reshape((0, 0, -1))  # Without its height of one.
        return kernel

    def on_freeze(self) -> None:
        """Replace the factors by their product, the parameter `weight`. `freeze` calls this on its copy."""
        factors = self._factors
        if not factors:
            return
        with mx.autograd.pause():
            values = {name: effective_weight(param, param.list_ctx()[0]) for name, param in factors.items()}
            _layers.replace_parameters(self, factors, "weight", self._kernel(values).copy())

    def operator_norm(self, input_shape: Shape) -> float:
        """An upper bound on the norm of the convolution, without its activation, for `input_shape`."""
        if self._factors:
            return self._declared.norm(**{name: values_of(param) for name, param in self._factors.items()})
        axes = []
        windows = [self._kwargs[key] for key in ("kernel", "stride", "pad", "dilate")]
        for length, size, stride, padding, dilation in zip(input_shape[2:], *windows):
            outputs = (length + 2 * padding - dilation * (size - 1) - 1) // stride + 1
            is_circular = self._is_circular and padding > 0
            axes.append(Axis(length, outputs, size, stride, padding, dilation, is_circular))
        return convolution_norm(values_of(self.weight), self._declared.groups, axes)

    def _describe(self) -> str:
        options = self._kwargs
        parts = [
            f"{self._in_channels or None} -> {options['num_filter']}",
            f"kernel_size={options['kernel']}",
            f"stride={options['stride']}",
        ]
        if any(options["pad"]):
            parts.append(f"padding={options['pad']}")
        if self._is_circular:
            parts.append("padding_mode=circular")
        if max(options["dilate"]) > 1:
            parts.append(f"dilation={options['dilate']}")
        if options["num_group"] > 1:
            parts.append(f"groups={options['num_group']}")
        if self.bias is None:
            parts.append("bias=False")
        if self.act is not None:
            parts.append(repr(self.act))
        return f"{type(self).__name__}({', '.join(parts)})"


class OrthogonalConv1D(OrthogonalConv):
    """`OrthogonalConv2D` for signals, from ``(N, in_channels, W)`` to ``(N, channels, W')``.

    It takes the same arguments, with one size in place of each pair, and the layout "NCW". `freeze`
    leaves the `weight` of a `mxnet.gluon.nn.Conv1D`.

    Examples
    --------
    >>> layer = OrthogonalConv1D(8, 4, strides=2, padding=1, padding_mode="circular")
    >>> layer.initialize()
    >>> x = mx.nd.random.normal(shape=(1, 3, 10))
    >>> layer(x).shape, round(float((layer(x).norm() / x.norm()).asscalar()), 4)
    ((1, 8, 5), 1.0)
    """

    _layout = "NCW"


class OrthogonalConv2D(OrthogonalConv):
    """A 2-D convolution whose operator has norm at most one.

    It takes ``(N, in_channels, H, W)`` to ``(N, channels, H', W')``, as `mxnet.gluon.nn.Conv2D` does. With
    circular padding that gives ``H' = H / stride`` and ``W' = W / stride``, every singular value is one.
    Zero padding loses some of the norm at the borders.

    Its kernel is a product of up to three weights on `Stiefel`. `freeze` replaces them by one
    `weight` of shape ``(channels, in_channels / groups, *kernel_size)``.

    Parameters
    ----------
    channels : int
    kernel_size, strides, padding : int or pair of int
        The kernel must be at least as large as the stride.
    padding_mode : "zeros" or "circular"
        Circular padding may not enlarge the image, whose sides must be multiples of the stride.
    use_bias : bool
    in_channels : int
        With 0, it is inferred at the first call.
    dilation : int or pair of int
        It may have no factor in common with the stride.
    groups, layout, activation, weight_initializer, bias_initializer, **kwargs
        Those of `mxnet.gluon.nn.Conv2D`. The layout must be "NCHW".
    penalty_param, restore
        As in `constrain`.

    Examples
    --------
    >>> layer = OrthogonalConv2D(8, 3, padding=1, padding_mode="circular")
    >>> layer.initialize()
    >>> x = mx.nd.random.normal(shape=(1, 3, 6, 6))
    >>> layer(x).shape, round(float((layer(x).norm() / x.norm()).asscalar()), 4)
    ((1, 8, 6, 6), 1.0)
    """

    _layout = "NCHW"
