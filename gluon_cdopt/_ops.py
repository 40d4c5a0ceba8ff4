"""Array modes, and the few primitives that the mathematics is written in.

Everything is computed with legacy operators, on `NDArray` and `Symbol` alike; `mx.np` values are
converted at the boundary. On a CPU, MXNet's reductions and broadcasts cost several times a matrix
product over the same data, so sums and scalings are written as products.
"""

from __future__ import annotations

import functools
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


def swap_last_axes(x: Tensor, ndim: int) -> Tensor:
    return x.transpose((*range(ndim - 2), ndim - 1, ndim - 2))


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """The matrix product over the last two axes."""
    return operators(a).linalg.gemm2(a, b, transpose_a=transpose_a, transpose_b=transpose_b)


def linear(x: Tensor, weight: Tensor, units: int) -> Tensor:
    """``x @ weight.T`` for a `weight` with `units` rows: the one product that goes through MKLDNN."""
    return operators(x).FullyConnected(x, weight, no_bias=True, num_hidden=units, flatten=False)


def gram(x: Tensor, shape: Shape, of_rows: bool) -> Tensor:
    """``x @ x.T`` or ``x.T @ x`` over the last two axes, with one backward product instead of two."""
    other = stop_gradient(x)
    if of_rows and len(shape) == 2:
        half = linear(x, other, shape[0])
    else:
        half = matmul(x, other, transpose_a=not of_rows, transpose_b=of_rows)
    if not needs_gradient(x):
        return half
    # The bracket is zero in value; its gradient is the half that `other` held back.
    return half + swap_last_axes(half - stop_gradient(half), len(shape))


def identity_like(square: Tensor, scale: float = 1.0) -> Tensor:
    """`scale` times the identity, with the shape, dtype and context of a batch of square matrices."""
    F = operators(square)
    return F.linalg.makediag(F.ones_like(F.linalg.extractdiag(stop_gradient(square))) * scale)


def _row_of_ones(matrix: Tensor) -> Tensor:
    F = operators(matrix)
    return F.ones_like(F.slice_axis(matrix, axis=0, begin=0, end=1))


def squared_norms(x: Tensor, rows: int = 1) -> Tensor:
    """The squared norm of each of `rows` equal runs of `x`, with shape ``(rows, 1)``."""
    matrix = x.reshape((rows, -1))
    if rows > 1:
        ones = _row_of_ones(stop_gradient(matrix))
        return linear(ones, operators(x).square(matrix), rows).reshape((rows, 1))
    return gram(matrix, (1, -1), of_rows=True)


def scale_rows(x: Tensor, factors: Tensor, shape: Shape, rows: int) -> Tensor:
    """Multiply each of `rows` equal runs of `x`, whose shape is `shape`, by one of `factors` (rows, 1)."""
    matrix = x.reshape((rows, -1))
    if rows == 1:
        return matmul(factors, matrix).reshape(shape)
    ones = _row_of_ones(stop_gradient(matrix)).reshape((-1, 1))
    return (matrix * linear(factors, ones, math.prod(shape) // rows)).reshape(shape)


def norm(x: NDArray) -> float:
    """The Frobenius norm as a number, accumulated in float64. Waits for `x`."""
    return float(np.linalg.norm(x.asnumpy().astype(np.float64).ravel()))
