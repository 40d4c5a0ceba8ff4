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
from .._checks import Shape
from .._gluon.copying import Layer
from .._gluon.tracing import describe, needs_shapes
from .._kernels import CHANNELS_PER_BLOCK, MAX_CHANNELS_TO_CONVOLVE, MIN_ENTRIES_TO_CONVOLVE
from ..nn._inputs import check_input
from ..nn._mkldnn import safe_to_reshape


def in_runs(x: Tensor, axis: int, length: int) -> Tensor:
    """`x` with shape ``(*axes before, runs, length, entries after)``. `length` must divide the axis."""
    # In a reshape, 0 keeps the length at its place, and -1 takes the entries that remain.
    before = (0,) * axis
    return x.reshape((*before, 0, 1, -1)).reshape((*before, -1, length, 0))


def _sort_runs(x: Tensor, length: int, axis: int) -> Tensor:
    F, values = operators(x), x
    if axis < 0:
        # A symbol does not know how many axes it has. Merging those before `axis` makes it axis 1.
        kept = (0,) * -axis
        values = F.reshape(x, (-1, *kept), reverse=True)
        axis = 1
    runs = in_runs(values, axis, length)
    if length == 2:
        return F.reshape_like(_sort_pairs(runs, axis + 1), x)
    return F.reshape_like(F.sort(runs, axis=axis + 1), x)


def _sort_pairs(pairs: Tensor, axis: int) -> Tensor:
    F = operators(pairs)
    # It slices and stacks, since split exports to invalid ONNX, and the backward pass of concat fails on
    # MKLDNN's format.
    first = F.slice_axis(pairs, axis=axis, begin=0, end=1)
    second = F.slice_axis(pairs, axis=axis, begin=1, end=2)
    # At a tie, each operator passes its gradient to its first argument, so each entry still gets one.
    return F.stack(F.minimum(first, second), F.maximum(second, first), axis=axis)


def _convolving_pays(x: Tensor) -> bool:
    """Whether `x` is a large output of a convolution in a graph, which MKLDNN keeps in blocks of channels."""
    shape, dtype = describe(x)
    if not isinstance(x, Symbol) or shape is None or len(shape) != 4:
        return False
    channels = shape[1]
    # Only a convolution fixes the number of channels for every later call of the graph.
    is_convolved = x.attr("num_filter") == str(channels)
    runs_in_mkldnn = dtype == np.float32 and mx.current_context().device_type != "gpu"
    suits_the_blocks = channels % CHANNELS_PER_BLOCK == 0 and channels <= MAX_CHANNELS_TO_CONVOLVE
    is_large = math.prod(shape) >= MIN_ENTRIES_TO_CONVOLVE
    return is_convolved and runs_in_mkldnn and suits_the_blocks and is_large


def _sort_pairs_by_convolution(x: Symbol, channels: int) -> Symbol:
    """Sort pairs of channels by moving the excess, ``relu(first - second)``, from the first to the second.

    Every operator here keeps MKLDNN's format, which halves the passes over memory.
    """

    def times(y: Symbol, matrix: np.ndarray) -> Symbol:
        weight = Constant(matrix[:, :, None, None], "pairs").like(x)
        return mx.sym.Convolution(y, weight, kernel=(1, 1), num_filter=len(matrix), no_bias=True)

    first_minus_second = np.kron(np.eye(channels // 2), [1, -1])
    excess = mx.sym.Activation(times(x, first_minus_second), "relu")
    return x + times(excess, -first_minus_second.T)


class GroupSort(Layer):
    """Sorts each run of `group_size` channels, smallest first (Anil, Lucas and Grosse, 2019).

    The output has the input's shape. The Jacobian is a permutation, also at ties, so the layer keeps the
    norm of a gradient. In a hybridized network, a large output of a convolution is sorted by sums and
    differences, which is faster, but exact only to rounding.

    Parameters
    ----------
    group_size : int
        It must divide the length of `axis`. Pairs are much faster than longer runs.
    axis : int
        The axis of the channels.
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
        self._check_shape(check_input(self, x))
        inputs = legacy(x)
        if self._group_size == 2 and self._axis == 1 and _convolving_pays(inputs):
            y = _sort_pairs_by_convolution(inputs, channels=int(inputs.attr("num_filter")))
        else:
            y = _sort_runs(safe_to_reshape(inputs), self._group_size, self._axis)
        return as_kind(y, is_numpy_kind(x))

    def _check_shape(self, shape: Shape | None) -> None:
        if shape is None:
            return
        has_axis = -len(shape) <= self._axis < len(shape)
        if not has_axis or shape[self._axis] % self._group_size:
            raise ValueError(
                f"{self.name} needs an axis {self._axis} whose length is a multiple of "
                f"group_size={self._group_size}, but its input has shape {shape}"
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(group_size={self._group_size}, axis={self._axis})"
