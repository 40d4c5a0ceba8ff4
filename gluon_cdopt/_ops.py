"""Array modes, and the few primitives that the mathematics is written in.

Everything is computed with legacy operators, on `NDArray` and `Symbol` alike; `mx.np` values are
converted at the boundary. On a CPU, MXNet's reductions and broadcasts cost several times a matrix
product over the same data, so sums and scalings are written as products.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, Union

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol
from mxnet.symbol.numpy import _Symbol as NumpySymbol

from . import _checks
from ._checks import Shape

Tensor = Union[NDArray, Symbol]

HAS_AVX512 = importlib.import_module("numpy.core._multiarray_umath").__cpu_features__.get("AVX512F", False)
FLOATS_PER_PAGE = 1024
# Below this many entries, the overhead of extra operators costs more than a slow reduction.
SMALL_ARRAY = 8192
# From this many multiply-adds for each entry of a matrix, transposing it to reach MKLDNN pays.
MIN_USES_TO_TRANSPOSE = 64
# A Gram matrix by transposition holds two more copies of its factor, which a larger one cannot afford.
MAX_ENTRIES_TO_TRANSPOSE = 2**23


def operators(X: Tensor) -> ModuleType:
    """The operator namespace for `X`, so that one `C` or `A` serves eager and hybridized blocks.

    Parameters
    ----------
    X : NDArray or Symbol

    Returns
    -------
    module
        `mxnet.symbol` for a symbol, otherwise `mxnet.ndarray`.

    Examples
    --------
    >>> X = mx.nd.ones((3, 2))
    >>> operators(X).dot(X, X, transpose_a=True).shape
    (2, 2)
    """
    return mx.sym if isinstance(X, Symbol) else mx.nd


def is_numpy_kind(x: Any) -> bool:
    return isinstance(x, (mx.np.ndarray, NumpySymbol))


def as_kind(value: Any, numpy_kind: bool) -> Any:
    """View a tensor, or each one in a nested list, as `mx.np` or as legacy. None passes through."""
    if isinstance(value, (list, tuple)):
        return type(value)(as_kind(item, numpy_kind) for item in value)
    if value is None:
        return None
    return value.as_np_ndarray() if numpy_kind else value.as_nd_ndarray()


def legacy(value: Any) -> Any:
    return as_kind(value, False)


def in_current_mode(value: Any) -> Any:
    return as_kind(value, mx.npx.is_np_array())


def from_numpy(values: np.ndarray, dtype: Any = None, ctx: mx.Context | None = None) -> NDArray:
    return mx.nd.array(values, dtype=values.dtype if dtype is None else dtype, ctx=ctx)


def as_float_array(name: str, value: Any) -> NDArray:
    """A legacy float array from an MXNet array, a NumPy array or a list; integers become float32."""
    if not isinstance(value, NDArray):
        is_double = getattr(value, "dtype", None) == np.float64
        return from_numpy(_checks.real_array(name, value), "float64" if is_double else "float32")
    if not np.issubdtype(value.dtype, np.floating):
        return legacy(value).astype("float32")
    _checks.float_dtype(f"the dtype of {name}", value.dtype)
    return legacy(value)


def any_array(method: Callable[[Any, Tensor], Tensor], shape_attribute: str) -> Callable[[Any, Any], Any]:
    """Let a method on legacy tensors take any kind of array, check its shape, and answer in kind."""

    @functools.wraps(method)
    def wrapper(self: Any, X: Any) -> Any:
        if isinstance(X, Symbol):
            return as_kind(method(self, legacy(X)), is_numpy_kind(X))
        array = as_float_array(f"the argument of {method.__name__}", X)
        expected = getattr(self, shape_attribute)
        if array.shape != expected:
            raise ValueError(f"{method.__name__} of {self!r} needs shape {expected}, got {array.shape}")
        result = method(self, array)
        if isinstance(X, NDArray):
            return as_kind(result, is_numpy_kind(X))
        return result.asnumpy() if isinstance(X, np.ndarray) else in_current_mode(result)

    return wrapper


def needs_gradient(x: Tensor) -> bool:
    return isinstance(x, Symbol) or mx.autograd.is_recording()


def stop_gradient(x: Tensor) -> Tensor:
    return mx.sym.BlockGrad(x) if isinstance(x, Symbol) else x.detach()


def gradient_only(x: Tensor) -> Tensor:
    """Zeros, with the gradient of `x`."""
    return operators(x).elemwise_sub(x, stop_gradient(x))


def swap_last_axes(x: Tensor, ndim: int) -> Tensor:
    return x.transpose((*range(ndim - 2), ndim - 1, ndim - 2))


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """The matrix product over the last two axes."""
    return operators(a).linalg.gemm2(a, b, transpose_a=transpose_a, transpose_b=transpose_b)


def linear(x: Tensor, weight: Tensor, units: int, flatten: bool = False) -> Tensor:
    """``x @ weight.T`` for a `weight` with `units` rows: the one product that goes through MKLDNN."""
    return operators(x).FullyConnected(x, weight, no_bias=True, num_hidden=units, flatten=flatten)


def trained_linear(x: Tensor, weight: Tensor, shape: Shape, flatten: bool = False) -> Tensor:
    """`linear` for a `weight` of `shape`, by the library that is faster once the backward pass counts."""
    # Without AVX-512, MKLDNN's backward products do not repack their operands, and take twice
    # as long as OpenBLAS's when the rows lie whole pages apart.
    if needs_gradient(x) and not HAS_AVX512 and any(length % FLOATS_PER_PAGE == 0 for length in shape):
        return operators(x).dot(x.flatten() if flatten else x, weight, transpose_b=True)
    return linear(x, weight, shape[0], flatten)


def _transposing_pays(uses: int) -> bool:
    # With AVX-512, MKLDNN is twice as fast as MXNet's OpenBLAS, and five times on Xeons newer than it.
    return HAS_AVX512 and uses >= MIN_USES_TO_TRANSPOSE


def times(x: Tensor, matrix: Tensor, rows: int, columns: int) -> Tensor:
    """``x @ matrix`` for two matrices, whose product has about `rows` rows and exactly `columns` columns."""
    return linear(x, matrix.transpose((1, 0)), columns) if _transposing_pays(rows) else matmul(x, matrix)


def half_gram(x: Tensor, shape: Shape, of_rows: bool) -> Tensor:
    """The value of `gram`, with the gradient of its first factor alone."""
    can_transpose = len(shape) == 2 and math.prod(shape) <= MAX_ENTRIES_TO_TRANSPOSE
    if not of_rows and can_transpose and _transposing_pays(shape[1]):
        x, shape, of_rows = x.transpose((1, 0)), shape[::-1], True
    other = stop_gradient(x)
    if len(shape) > 2:
        return matmul(x, other, transpose_a=not of_rows, transpose_b=of_rows)
    # Unlike matmul, these two skip a gradient that nobody needs.
    return trained_linear(x, other, shape) if of_rows else operators(x).dot(x, other, transpose_a=True)


def gram(x: Tensor, shape: Shape, of_rows: bool) -> Tensor:
    """``x @ x.T`` or ``x.T @ x`` over the last two axes, with one backward product instead of two."""
    half = half_gram(x, shape, of_rows)
    return half + swap_last_axes(gradient_only(half), len(shape)) if needs_gradient(x) else half


def inner(a: Tensor, b: Tensor) -> Tensor:
    """The sum of ``a * b``, with shape ``(1, 1)``."""
    return operators(a).dot(a.reshape((-1,)), b.reshape((-1,))).reshape((1, 1))


def identity_like(square: Tensor, scale: float = 1.0) -> Tensor:
    """`scale` times the identity, with the shape, dtype and context of a batch of square matrices."""
    F = operators(square)
    return F.linalg.makediag(F.ones_like(F.linalg.extractdiag(stop_gradient(square))) * scale)


def first_slice(x: Tensor, axis: int) -> Tensor:
    """The first entry along `axis`, without a gradient: a cheap carrier of the rest of the shape."""
    return operators(x).slice_axis(stop_gradient(x), axis=axis, begin=0, end=1)


def _ones_across(matrix: Tensor, axis: int) -> Tensor:
    return operators(matrix).ones_like(first_slice(matrix, axis))


def squared_norms(x: Tensor, rows: int = 1) -> Tensor:
    """The squared norm of each of `rows` equal runs of `x`, with shape ``(rows, 1)``.

    In float32, rounding passes 1e-5 of the result once a run has millions of entries.
    """
    if rows > 1:
        matrix = x.reshape((rows, -1))
        return linear(_ones_across(matrix, 0), operators(x).square(matrix), rows).reshape((rows, 1))
    vector = x.reshape((-1,))
    half = operators(x).dot(vector, stop_gradient(vector)).reshape((1, 1))
    return half + gradient_only(half) if needs_gradient(x) else half


def scale_rows(x: Tensor, factors: Tensor, shape: Shape, rows: int) -> Tensor:
    """Multiply each of `rows` equal runs of `x`, whose shape is `shape`, by one of `factors` (rows, 1)."""
    matrix = x.reshape((rows, -1))
    if rows == 1:
        return matmul(factors, matrix).reshape(shape)
    ones = _ones_across(matrix, 0).reshape((-1, 1))
    return (matrix * linear(factors, ones, math.prod(shape) // rows)).reshape(shape)


def add_to_rows(matrix: Tensor, vector: Tensor, shape: Shape) -> Tensor:
    """Add `vector` to each row of `matrix`, whose shape is about `shape`."""
    F = operators(matrix)
    if math.prod(shape) <= SMALL_ARRAY or not needs_gradient(matrix):
        return F.broadcast_add(matrix, vector.reshape((1, -1)))
    return F.elemwise_add(matrix, linear(_ones_across(matrix, 1), vector.reshape((-1, 1)), shape[1]))


def norm(x: NDArray) -> float:
    """The Frobenius norm as a number, accumulated in float64. Waits for `x`."""
    return float(np.linalg.norm(x.asnumpy().astype(np.float64).ravel()))
