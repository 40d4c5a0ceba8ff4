"""An activation that permutes its input, and so loses none of a gradient's norm."""

from __future__ import annotations

import math
from numbers import Integral
from types import ModuleType
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.symbol import Symbol

from .. import _checks
from .._arrays import Constant, Tensor, as_kind, is_numpy_kind, legacy, operators
from .._gluon.copying import Layer
from .._gluon.tracing import describe, needs_shapes
from .._kernels import CHANNELS_PER_BLOCK, MAX_CHANNELS_TO_CONVOLVE, MIN_ENTRIES_TO_CONVOLVE
from ..nn._inputs import check_input
from ..nn._mkldnn import safe_to_reshape


def in_runs(x: Tensor, axis: int, length: int) -> Tensor:
    """`x` with shape ``(*leading, runs, length, rest)``. It fails unless `length` divides the axis."""
    leading = (0,) * axis
    return x.reshape((*leading, 0, 1, -1)).reshape((*leading, -1, length, 0))


def _sorted(x: Tensor, size: int, axis: int) -> Tensor:
    F, values = operators(x), x
    if axis < 0:  # A symbol does not know how many axes it has.
        values, axis = F.reshape(x, (-1, *(0,) * -axis), reverse=True), 1
    runs = in_runs(values, axis, size)
    if size != 2:
        return F.reshape_like(F.sort(runs, axis=axis + 1), x)
    # Not split, which exports to invalid ONNX; nor concat, whose backward pass fails on MKLDNN's layout.
    first, second = (F.slice_axis(runs, axis=axis + 1, begin=i, end=i + 1) for i in (0, 1))
    # At a tie, each operator hands its gradient to its first argument.
    return F.reshape_like(F.stack(F.minimum(first, second), F.maximum(second, first), axis=axis + 1), x)


def _channels_in_mkldnn(x: Tensor) -> int:
    """If `x` is a large output of a convolution in a graph, its channels, which that graph fixes; or 0."""
    shape, dtype = describe(x)
    if not isinstance(x, Symbol) or shape is None or len(shape) != 4 or x.attr("num_filter") != str(shape[1]):
        return 0
    is_mkldnn = dtype == np.float32 and mx.current_context().device_type != "gpu"
    fits_layout = shape[1] % CHANNELS_PER_BLOCK == 0 and shape[1] <= MAX_CHANNELS_TO_CONVOLVE
    return shape[1] if is_mkldnn and fits_layout and math.prod(shape) >= MIN_ENTRIES_TO_CONVOLVE else 0


def _pairs_by_convolution(x: Symbol, channels: int) -> Symbol:
    """Move each pair's excess, ``relu(first - second)``, from the first to the second.

    Every operator here keeps MKLDNN's layout, which halves the passes over memory.
    """

    def convolved(y: Symbol, matrix: np.ndarray) -> Symbol:
        weight = Constant(matrix[:, :, None, None], "pairs").like(x)
        return mx.sym.Convolution(y, weight, kernel=(1, 1), num_filter=len(matrix), no_bias=True)

    differences = np.kron(np.eye(channels // 2), [1, -1])
    return x + convolved(mx.sym.Activation(convolved(x, differences), "relu"), -differences.T)


class GroupSort(Layer):
    """Sorts each run of `group_size` channels, smallest first (Anil, Lucas and Grosse, 2019).

    It maps any shape to itself. Its Jacobian is a permutation, at ties too. In a hybridized network, a
    large output of a convolution is sorted by arithmetic, which is faster, and exact only to rounding.

    Parameters
    ----------
    group_size : int
        It must divide the length of `axis`. Pairs are much the fastest, and export to ONNX.
    axis : int
    **kwargs
        Those of `mxnet.gluon.HybridBlock`.

    Examples
    --------
    >>> GroupSort()(mx.nd.array([[3, 1, -2, 5]])).asnumpy()
    array([[ 1.,  3., -2.,  5.]], dtype=float32)
    """

    def __init__(self, group_size: int = 2, axis: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(axis, bool) or not isinstance(axis, Integral):
            raise TypeError(f"axis must be an integer, got {axis!r}")
        self._group_size: int = _checks.size("group_size", group_size)
        self._axis: int = int(axis)

    @needs_shapes
    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        shape, size, axis = check_input(self, x), self._group_size, self._axis
        if shape is not None and (not -len(shape) <= axis < len(shape) or shape[axis] % size):
            raise ValueError(
                f"{self.name} needs an axis {axis} whose length is a multiple of group_size={size}, "
                f"but its input has shape {shape}"
            )
        inputs = legacy(x)
        if (size, axis) == (2, 1) and (channels := _channels_in_mkldnn(inputs)):
            return as_kind(_pairs_by_convolution(inputs, channels), is_numpy_kind(x))
        return as_kind(_sorted(safe_to_reshape(inputs), size, axis), is_numpy_kind(x))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(group_size={self._group_size}, axis={self._axis})"
