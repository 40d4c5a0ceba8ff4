"""Inputs with any number of leading axes, checked so that a wrong one is never silently reshaped."""

from __future__ import annotations

import math
from typing import Any

from mxnet.gluon import HybridBlock
from mxnet.ndarray import NDArray

from .._checks import Shape
from .._gluon.graphs import dtype_of, shape_of
from .._ops import Tensor, first_slice, legacy, operators

# What the cost models assume when a symbol's batch size cannot be inferred.
TYPICAL_ROWS = 128


class ChecksInputs(HybridBlock):
    """Explains a wrong input shape wherever the shape can be seen: on arrays, and while tracing.

    Later calls of a hybridized parent never reach Python, so each layer's graph must fail as well.
    """

    def _input_widths(self) -> dict[str, int]:
        raise NotImplementedError

    def _check_shapes(self, *shapes: Shape) -> None:
        if len({shape[:-1] for shape in shapes}) > 1:
            raise ValueError(f"the inputs of {self.name} need the same leading axes, got shapes {shapes}")

    def forward(self, *inputs: Any) -> Any:
        widths = self._input_widths()
        if len(inputs) != len(widths):
            raise TypeError(f"{self.name} takes {len(widths)} input(s), got {len(inputs)}")
        shapes = [shape_of(x) for x in inputs if hasattr(x, "as_nd_ndarray")]
        known = [shape for shape in shapes if shape is not None]
        if len(known) == len(widths):
            for (name, width), shape in zip(widths.items(), known):
                if shape[-1:] != (width,):
                    raise ValueError(f"{self.name} has {name}={width}, but its input has shape {shape}")
            self._check_shapes(*known)
        return super().forward(*inputs)


def floating(x: Tensor, dtype: Any) -> Tensor:
    """`x` as a legacy tensor, cast to `dtype` if it holds integers."""
    x = legacy(x)
    return x if dtype_of(x).startswith("float") else operators(x).cast(x, dtype=dtype)


def count_rows(x: Tensor, width: int) -> int:
    shape = shape_of(x)
    return TYPICAL_ROWS if shape is None else math.prod(shape) // width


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
