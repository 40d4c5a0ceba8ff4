"""Convolutions that are orthogonal as operators."""

from __future__ import annotations

import dataclasses
import math
from numbers import Integral
from types import ModuleType
from typing import Any, ClassVar

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

from .. import _checks
from .._arrays import Tensor, in_current_mode, legacy, operators
from .._checks import Shape
from .._gluon.tracing import describe, needs_shapes
from ..constraint import ConstraintKeywords
from ..manifolds import Stiefel
from ..network import effective_weight
from ..nn._base import ConstrainedLayer
from ..nn._inputs import check_input, floating
from . import _layers
from ._factors import Factorization, PerGroup
from ._norms import Axis, convolution_norm
from ._weights import served
from .sorting import in_runs


def _per_axis(name: str, value: Any, axes: int, minimum: int = 1) -> Shape:
    sizes = (value,) * axes if np.ndim(value) == 0 else tuple(value)
    wanted = f"{name} must be an integer of {minimum} or more, or a tuple of {axes}; got {value!r}"
    if any(isinstance(size, bool) or not isinstance(size, Integral) for size in sizes):
        raise TypeError(wanted)
    if len(sizes) != axes or min(sizes) < minimum:
        raise ValueError(wanted)
    return tuple(map(int, sizes))


def _require_orthogonal(options: dict[str, Any], is_circular: bool) -> None:
    kernel, strides, padding, dilation = (options[key] for key in ("kernel", "stride", "pad", "dilate"))
    for size, stride, pad, step in zip(kernel, strides, padding, dilation):
        if size < stride:
            raise ValueError(
                f"kernel_size={kernel} is smaller than strides={strides}, so the layer would never read "
                "some pixels, and could not keep its input's norm. Use a kernel no smaller than the stride"
            )
        if math.gcd(stride, step) > 1:
            raise ValueError(
                f"strides={strides} and dilation={dilation} have a common factor, so the layer would never "
                "read some pixels, and could not keep its input's norm. Set one of them to 1"
            )
        if is_circular and 2 * pad > step * (size - 1):
            most = tuple(d * (k - 1) // 2 for d, k in zip(dilation, kernel))
            raise ValueError(
                f"circular padding={padding} would repeat outputs, which takes the norm above one. "
                f"With kernel_size={kernel}, use padding of at most {most}, or padding_mode='zeros'"
            )


def _wrapped(x: Tensor, axis: int, pad: int, stride: int) -> Tensor:
    F = operators(x)
    if stride > 1:  # A graph must refuse a length that the stride does not divide, as the layer does.
        x = F.reshape_like(in_runs(x, axis, stride), x)
    before, after = (
        F.slice_axis(x, axis=axis, begin=begin, end=end) for begin, end in [(-pad, None), (0, pad)]
    )
    return F.concat(before, x, after, dim=axis)


class OrthogonalConv(ConstrainedLayer):
    """What the orthogonal convolutions of one and two axes share."""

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
        kernel_size, strides = (
            _per_axis("kernel_size", kernel_size, axes),
            _per_axis("strides", strides, axes),
        )
        self._is_circular = padding_mode == "circular"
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
        as_image = ((1, *sizes)[-2:] for sizes in (kernel_size, strides))  # A signal is one row.
        self._declared = Factorization(in_channels // groups, channels // groups, groups, *as_image)
        with self.name_scope():
            for name, shape in self._declared.shapes.items():
                factor = self.params.get(name, shape=shape, init=weight_initializer, allow_deferred_init=True)
                setattr(self, name, factor)
            self.bias = (
                self.params.get("bias", shape=(channels,), init=bias_initializer) if use_bias else None
            )
            self.act = None if activation is None else nn.Activation(activation, prefix=f"{activation}_")
        self._constrain(ConstraintKeywords(Stiefel, penalty_param, PerGroup(groups), restore=restore))

    @property
    def _in_channels(self) -> int:
        """0 until it is known. Weights that were loaded or are shared know it before the first call."""
        return max(0, self._weights[0].shape[1]) * self._declared.groups

    @property
    def _factorization(self) -> Factorization:
        return dataclasses.replace(self._declared, inputs=self._in_channels // self._declared.groups)

    def forward(self, x: Tensor) -> Tensor:
        if not hasattr(x, "as_nd_ndarray"):
            raise TypeError(f"{self.name} takes an MXNet array, got {type(x).__name__}")
        if not self._in_channels:
            self._infer_channels(describe(x, now=True).shape)
        self._check_input(x)
        return super().forward(x)

    @needs_shapes
    def _check_input(self, x: Tensor) -> None:
        if (shape := check_input(self, x, self._weights[0].dtype)) is not None:
            self._check_shape(shape)

    def _infer_channels(self, shape: Shape | None) -> None:
        groups = self._declared.groups
        if shape is None or len(shape) != len(self._layout) or shape[1] % groups:
            raise ValueError(
                f"{self.name} cannot infer in_channels from an input of shape {shape}: it takes "
                f"the layout {self._layout}, where groups={groups} divides in_channels"
            )
        for name, known in dataclasses.replace(self._declared, inputs=shape[1] // groups).shapes.items():
            getattr(self, name).shape = known

    def _check_shape(self, shape: Shape) -> None:
        if len(shape) != len(self._layout) or shape[1] != self._in_channels:
            raise ValueError(
                f"{self.name} takes the layout {self._layout} with in_channels={self._in_channels}, "
                f"got shape {shape}"
            )
        for length, pad, stride in zip(shape[2:], self._wrapping, self._kwargs["stride"]):
            if pad and (length % stride or length < pad):
                raise ValueError(
                    f"{self.name} wraps its input around, which is orthogonal only if its sides are "
                    f"multiples of strides={self._kwargs['stride']} and at least padding={self._wrapping}; "
                    f"got shape {shape}. Resize the input, or use padding_mode='zeros'"
                )

    @property
    def _wrapping(self) -> Shape:
        """The circular padding along each axis."""
        return tuple(pad if self._is_circular else 0 for pad in self._kwargs["pad"])

    def _kernel(self, weight: Tensor = None, **factors: Tensor) -> Tensor:
        """The legacy kernel, from the effective weights by name."""
        if weight is not None:
            return legacy(weight)
        kernel = self._factorization.kernel(**{name: legacy(factor) for name, factor in factors.items()})
        return kernel.reshape((0, 0, -1)) if self._layout == "NCW" else kernel

    @needs_shapes
    def hybrid_forward(
        self, F: ModuleType, x: Tensor, bias: Tensor | None = None, **weights: Tensor
    ) -> Tensor:
        x = floating(x, self._weights[0].dtype)
        for axis, (pad, stride) in enumerate(zip(self._wrapping, self._kwargs["stride"]), start=2):
            x = _wrapped(x, axis, pad, stride) if pad else x
        options = {**self._kwargs, "pad": (0,) * len(self._wrapping)} if self._is_circular else self._kwargs
        y = in_current_mode(F.Convolution(x, self._kernel(**weights), legacy(bias), name="fwd", **options))
        return y if self.act is None else self.act(y)

    def on_freeze(self) -> None:
        """Hold the kernel in place of its factors. `freeze` calls this on its copy."""
        if not hasattr(self, "weight"):
            factors = {name: getattr(self, name) for name in self._declared.shapes}
            with mx.autograd.pause():
                kernel = self._kernel(**{n: effective_weight(p, p.list_ctx()[0]) for n, p in factors.items()})
                _layers.replace_parameters(self, factors, "weight", kernel.copy())

    def operator_norm(self, input_shape: Shape) -> float:
        """An upper bound on the norm of the convolution, without its activation, for `input_shape`."""
        if not hasattr(self, "weight"):
            factors = {name: served(getattr(self, name)) for name in self._declared.shapes}
            return self._declared.norm(**factors)
        settings = (self._kwargs[key] for key in ("kernel", "stride", "pad", "dilate"))
        axes = [
            Axis(length, (length + 2 * p - d * (k - 1) - 1) // s + 1, k, s, p, d, bool(wraps))
            for length, k, s, p, d, wraps in zip(input_shape[2:], *settings, self._wrapping)
        ]
        return convolution_norm(served(self.weight), self._declared.groups, axes)

    def _describe(self) -> str:
        options = self._kwargs
        optional = {
            f"padding={options['pad']}": any(options["pad"]),
            "padding_mode=circular": self._is_circular,
            f"dilation={options['dilate']}": max(options["dilate"]) > 1,
            f"groups={options['num_group']}": options["num_group"] > 1,
            "bias=False": self.bias is None,
            repr(self.act): self.act is not None,
        }
        sizes = f"{self._in_channels or None} -> {options['num_filter']}, kernel_size={options['kernel']}"
        shown = [sizes, f"stride={options['stride']}", *(text for text, is_set in optional.items() if is_set)]
        return f"{type(self).__name__}({', '.join(shown)})"


class OrthogonalConv1D(OrthogonalConv):
    """`OrthogonalConv2D` for signals: it maps ``(N, in_channels, W)`` to ``(N, channels, W')``.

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

    It maps ``(N, in_channels, H, W)`` to ``(N, channels, H', W')``, as `mxnet.gluon.nn.Conv2D` does. With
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
