"""Inputs with any number of leading axes, checked so that a wrong one is never silently reshaped."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np
from mxnet.gluon import Block
from mxnet.ndarray import NDArray

from .._arrays import Tensor, legacy, operators
from .._checks import Shape
from .._gluon.blocks import casts_automatically
from .._gluon.copying import Layer
from .._gluon.tracing import describe, needs_shapes
from .._kernels import TYPICAL_ROWS, first_slice


def check_input(layer: Block, x: Tensor, dtype: Any = None) -> Shape | None:
    """Refuse an empty input, or floats of another type than `dtype`, with an error that names `layer`.

    MXNet meets both too late: it may kill the process, or leave an error for the next call.

    Returns
    -------
    tuple of int or None
        The shape of `x`, if `describe` knows it.

    Examples
    --------
    >>> check_input(mx.gluon.nn.Dense(2, prefix="head_"), mx.nd.ones((4, 3), dtype="float64"), "float32")
    Traceback (most recent call last):
    ValueError: head computes in float32, but its input is float64. Pass x.astype('float32')
    """
    shape, given = describe(x)
    if shape is not None and 0 in shape:
        raise ValueError(f"{layer.name} cannot take an empty input, of shape {shape}")
    is_other_float = dtype is not None and given is not None and given.kind == "f" and given != dtype
    if is_other_float and not casts_automatically():
        wanted = np.dtype(dtype).name
        raise ValueError(
            f"{layer.name} computes in {wanted}, but its input is {given}. Pass x.astype('{wanted}')"
        )
    return shape


@needs_shapes
def require_input(layer: Block, x: Tensor, dtype: Any) -> None:
    """`check_input` for a layer that has no other use for shapes."""
    check_input(layer, x, dtype)


class ChecksInputs(Layer):
    """Infers input widths of 0, and explains a wrong shape where it can be seen: on arrays, and in a trace.

    Later calls of a hybridized parent may never reach Python, so each layer's graph must fail as well.
    """

    # For each input, the attribute that holds its width, and the weight's axis of that length.
    _input_widths: ClassVar[dict[str, int]]

    def _parameter_shapes(self) -> dict[str, Shape]:
        """By attribute name, for the widths as they are now."""
        return {}

    def _check_shapes(self, *shapes: Shape) -> None:
        if len({shape[:-1] for shape in shapes}) > 1:
            raise ValueError(f"the inputs of {self.name} need the same leading axes, got shapes {shapes}")

    def forward(self, *inputs: Any) -> Any:
        if len(inputs) != len(self._input_widths) or not all(hasattr(x, "as_nd_ndarray") for x in inputs):
            kinds = ", ".join(type(x).__name__ for x in inputs)
            raise TypeError(f"{self.name} takes {len(self._input_widths)} MXNet array(s), got ({kinds})")
        self._check_inputs(*inputs)
        if not all(getattr(self, name) for name in self._input_widths):
            self._infer_widths(inputs)
        return super().forward(*inputs)

    @needs_shapes
    def _check_inputs(self, *inputs: Tensor) -> None:
        dtype = self.weight.dtype if hasattr(self, "weight") else None
        described = [check_input(self, x, dtype) for x in inputs]
        shapes = [shape for shape in described if shape is not None]
        if len(shapes) < len(inputs):
            return
        self._check_shapes(*shapes)
        for (name, axis), shape in zip(self._input_widths.items(), shapes):
            width = getattr(self, name) or self._known_width(axis)
            if width and shape[-1:] != (width,):
                raise ValueError(f"{self.name} has {name}={width}, but its input has shape {shape}")

    def _known_width(self, axis: int) -> int:
        """A weight that was loaded or is shared knows it before the first call."""
        return max(self.weight.shape[axis], 0) if hasattr(self, "weight") else 0

    def _infer_widths(self, inputs: tuple[Tensor, ...]) -> None:
        widths = {}
        for (name, axis), x in zip(self._input_widths.items(), inputs):
            known = self._known_width(axis)
            shape = (known,) if known else describe(x, now=True).shape
            if not shape or 0 in shape:
                raise ValueError(
                    f"{self.name} cannot infer {name} from an input of shape {shape}: give {name}"
                )
            widths[name] = shape[-1]
        for name, width in widths.items():
            setattr(self, name, width)
        for name, shape in self._parameter_shapes().items():
            getattr(self, name).shape = shape


def floating(x: Tensor, dtype: Any) -> Tensor:
    """`x` as a legacy tensor, cast to `dtype` unless it is known to hold floats.

    Examples
    --------
    >>> floating(mx.nd.ones(2, dtype="int32"), "float32").dtype
    <class 'numpy.float32'>
    """
    x = legacy(x)
    given = describe(x).dtype
    if given is not None and given.kind == "f":
        return x
    return operators(x).cast(x, dtype=dtype)


def count_rows(x: Tensor, width: int) -> int:
    shape = describe(x).shape
    return TYPICAL_ROWS if shape is None else max(1, math.prod(shape) // width)


def restore_leading_axes(rows: Tensor, *inputs: Tensor) -> Tensor:
    """Give `rows`, with shape ``(n, ...)``, the leading axes of `inputs`, which may be none.

    This is also the graph's own check: it fails unless the inputs agree in their leading axes and
    those hold exactly `n` rows.
    """
    if isinstance(rows, NDArray):
        return rows.reshape(inputs[0].shape[:-1] + rows.shape[1:])
    F = operators(rows)
    template, *others = (first_slice(x, -1) for x in inputs)
    for other in others:
        template = F.elemwise_add(template, other, name="leading_axes_must_match")
    template = F.expand_dims(template, 0)
    axes = {"lhs_begin": 0, "lhs_end": 1, "rhs_begin": 0, "rhs_end": -1}
    return F.squeeze(F.reshape_like(rows, template, name="input_width_must_match", **axes), axis=0)
