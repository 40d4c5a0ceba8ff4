"""Fast products and norms, with every threshold that depends on the processor.

On a CPU, MXNet's reductions and broadcasts cost several times a matrix product over the same data,
so sums and scalings are written as products. The operators that get an accumulated gradient wrong
are called from this file alone, behind `_guarded`.

`linear` and `trained_linear` are for a layer's own product, whose precision AMP or a GPU may lower.
Every other function keeps the precision of its arguments, as a constraint's arithmetic must.
"""

from __future__ import annotations

import importlib
import itertools
import math
from collections.abc import Mapping

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ._arrays import Tensor, gradient_only, needs_gradient, operators, stop_gradient
from ._checks import Shape

HAS_AVX512 = importlib.import_module("numpy.core._multiarray_umath").__cpu_features__.get("AVX512F", False)
# On a GPU, FullyConnected, gemm, gemm2 and the gradient of syrk round to TF32, and a graph may move to one.
HAS_CUDA = mx.runtime.Features().is_enabled("CUDA")
FLOATS_PER_PAGE = 1024
# In multiply-adds inside a matrix product: an elementwise pass over one entry, and starting an operator.
ELEMENTWISE_COST = 40
OPERATOR_COST = 250_000
# Up to this many weights and outputs, a dense layer's operator beats any choice of library.
MAX_ENTRIES_FOR_STOCK_DENSE = 2**14
# Up to this many entries, two more passes over a matrix cost less than the five operators of an identity.
MAX_ENTRIES_WITHOUT_IDENTITY = 2**14
# Beyond this many entries of its factor, it pays to use that a Gram matrix is symmetric.
MAX_ENTRIES_WITHOUT_SYMMETRY = 2**14
# Beyond this many entries, spreading a vector by a product beats a broadcast, whose gradient is slow.
MAX_ENTRIES_TO_BROADCAST = 2**13
# Up to this many entries of a product, MKLDNN takes longer to start than it saves.
MAX_ENTRIES_WITHOUT_MKLDNN = 2**14
# From this many multiply-adds for each entry of a matrix, transposing it to reach MKLDNN pays.
MIN_USES_TO_TRANSPOSE = 64
# A Gram matrix by transposition holds two more copies of its factor, which a larger one cannot afford.
MAX_ENTRIES_TO_TRANSPOSE = 2**23
# Up to these lengths, a float32 product gives a squared norm to 1e-5 on every BLAS kernel tried.
LONGEST_ACCURATE_VECTOR = 2**20
LONGEST_ACCURATE_ROW = 2**18
# Probing a weight's drift takes four thin products; up to here its Gram matrix costs no more.
MAX_COLUMNS_WITHOUT_PROBES = 256
# Entries of a bilinear form's intermediate that one input row may hold; wider layers work in pieces.
MAX_INTERMEDIATE_PER_ROW = 8192
# Sorting by convolutions pays for whole blocks of MKLDNN's layout, until their arithmetic outweighs it.
CHANNELS_PER_BLOCK, MAX_CHANNELS_TO_CONVOLVE, MIN_ENTRIES_TO_CONVOLVE = 16, 128, 2**18
# What the cost models assume when a symbol's batch size cannot be inferred.
TYPICAL_ROWS = 128
_guards = itertools.count()


def cheapest(costs: Mapping[str, float]) -> str:
    """The name of the cheapest of several forms that give the same result."""
    return min(costs, key=costs.__getitem__)


def _transposing_pays(uses: int) -> bool:
    # With AVX-512, MKLDNN is twice as fast as MXNet's OpenBLAS, and five times on Xeons newer than it.
    return HAS_AVX512 and not HAS_CUDA and uses >= MIN_USES_TO_TRANSPOSE


def _guarded(x: Tensor) -> Tensor:
    """`x` as a node with one reader, whose gradient is therefore written and never added to."""
    if not needs_gradient(x):
        return x
    if isinstance(x, NDArray):
        return x.reshape(x.shape)
    # Without an attribute of its own, a cached graph would merge it with its equals.
    return mx.sym.identity(x, attr={"__guard__": str(next(_guards))})


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """The matrix product over the last two axes."""
    F, options = operators(a), {"transpose_a": transpose_a, "transpose_b": transpose_b}
    if isinstance(a, NDArray):
        return (F.dot if a.ndim == 2 else F.batch_dot)(a, b, **options)
    return F.squeeze(F.batch_dot(F.expand_dims(a, 0), F.expand_dims(b, 0), **options), axis=0)


def split_rows(x: Tensor, starts: range) -> Tensor:
    """The pieces of `x` between `starts`, along its first axis."""
    return operators(x).split_v2(_guarded(x), tuple(starts), axis=0)


def mirrored(x: Tensor, axis: int) -> Tensor:
    return operators(x).reverse(_guarded(x), axis=axis)


def swap_last_axes(x: Tensor, ndim: int) -> Tensor:
    return x.transpose((*range(ndim - 2), ndim - 1, ndim - 2))


def linear(x: Tensor, weight: Tensor, units: int, flatten: bool = False) -> Tensor:
    """``x @ weight.T`` for a `weight` with `units` rows: the one product that goes through MKLDNN."""
    return operators(x).FullyConnected(x, weight, no_bias=True, num_hidden=units, flatten=flatten)


def trains_slowly_in_mkldnn(x: Tensor, shape: Shape) -> bool:
    # Without AVX-512, MKLDNN's backward products do not repack their operands, and take up to twice
    # as long as OpenBLAS's when the rows of a matrix of `shape` lie whole pages apart.
    is_paged = any(length % FLOATS_PER_PAGE == 0 for length in shape)
    return is_paged and needs_gradient(x) and not (HAS_AVX512 or HAS_CUDA)


def trained_linear(x: Tensor, weight: Tensor, shape: Shape, flatten: bool = False) -> Tensor:
    """`linear` for a `weight` of `shape`, by the library that is faster once the backward pass counts."""
    if trains_slowly_in_mkldnn(x, shape):
        return operators(x).dot(x.flatten() if flatten else x, weight, transpose_b=True)
    return linear(x, weight, shape[0], flatten)


def _times_transpose(x: Tensor, matrix: Tensor, shape: Shape) -> Tensor:
    F = operators(x)
    if HAS_CUDA or trains_slowly_in_mkldnn(x, shape):
        return F.dot(x, matrix, transpose_b=True)
    # Under this second name, AMP does not lower the operator's precision.
    return F.sparse.FullyConnected(x, matrix, no_bias=True, num_hidden=shape[0])


def times(x: Tensor, matrix: Tensor, shape: Shape, transposed: bool = False, inner: int = 1) -> Tensor:
    """``x @ matrix``, or ``x @ matrix.T``, over the last two axes.

    The result has `shape`, of which only the last length must be exact. `inner` is the length that is
    summed over, if that is known.
    """
    F = operators(x)
    if len(shape) > 2:
        return F.batch_dot(x, matrix, transpose_b=transposed)
    if max(shape[0], inner) * shape[1] > MAX_ENTRIES_WITHOUT_MKLDNN:
        if transposed:
            return _times_transpose(x, matrix, (shape[1], inner))
        if _transposing_pays(shape[0]):
            return _times_transpose(x, matrix.transpose((1, 0)), (shape[1], inner))
    return F.dot(x, matrix, transpose_b=transposed)


def half_gram(x: Tensor, shape: Shape, of_rows: bool) -> Tensor:
    """The value of `gram`, with the gradient of its first factor alone."""
    can_transpose = len(shape) == 2 and math.prod(shape) <= MAX_ENTRIES_TO_TRANSPOSE
    if not of_rows and can_transpose and _transposing_pays(shape[1]):
        x, shape, of_rows = x.transpose((1, 0)), shape[::-1], True
    F, other = operators(x), stop_gradient(x)
    if len(shape) > 2:
        return F.batch_dot(x, other, transpose_a=not of_rows, transpose_b=of_rows)
    return _times_transpose(x, other, shape) if of_rows else F.dot(x, other, transpose_a=True)


def gram(x: Tensor, shape: Shape, of_rows: bool, scale: float = 1.0) -> Tensor:
    """`scale` times ``x @ x.T`` or ``x.T @ x``, over the last two axes."""
    F = operators(x)
    if math.prod(shape[-2:]) <= MAX_ENTRIES_WITHOUT_SYMMETRY:
        whole = (F.batch_dot if len(shape) > 2 else F.dot)(x, x, transpose_a=not of_rows, transpose_b=of_rows)
        return whole if scale == 1 else whole * scale
    if not (needs_gradient(x) or _transposing_pays(min(shape[-2:]))):
        return F.linalg.syrk(x, transpose=not of_rows, alpha=scale)  # Half the arithmetic of a product.
    half = half_gram(x, shape, of_rows)
    half = half if scale == 1 else half * scale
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
    return stop_gradient(operators(x).slice_axis(x, axis=axis, begin=0, end=1))


def _ones_across(matrix: Tensor, axis: int) -> Tensor:
    return operators(matrix).ones_like(first_slice(matrix, axis))


def squared_norm(x: Tensor, length: int = 0) -> Tensor:
    """The sum of ``x * x``, with shape ``(1, 1)``. Given the `length` of `x`, it is accurate at any size."""
    F, vector, step = operators(x), x.reshape((-1,)), LONGEST_ACCURATE_VECTOR
    fixed = stop_gradient(vector)
    if length <= step:
        half = inner(vector, fixed)
        return half + gradient_only(half) if needs_gradient(x) else half
    pieces = (fixed.slice_axis(axis=0, begin=i, end=min(i + step, length)) for i in range(0, length, step))
    value = F.add_n(*(inner(piece, piece) for piece in pieces))
    # Each piece's own gradient would be as large as x.
    return value + 2 * gradient_only(inner(vector, fixed)) if needs_gradient(x) else value


def squared_norms(x: Tensor, length: int) -> Tensor:
    """The squared norm of each run of `length` entries of `x`, with shape ``(runs, 1)``."""
    if isinstance(x, NDArray) and x.size == length:
        return squared_norm(x, length)
    squares = x.square().reshape((-1, length))
    if length > LONGEST_ACCURATE_ROW:
        return squares.sum(axis=1, keepdims=True)  # Slow, but compensated.
    return operators(x).dot(squares, _ones_across(squares, 0), transpose_b=True)


def scale_rows(x: Tensor, factors: Tensor, length: int) -> Tensor:
    """Multiply each run of `length` entries of `x` by one of `factors` ``(runs, 1)``, giving a matrix."""
    F, matrix = operators(x), x.reshape((-1, length))
    if not needs_gradient(x):
        return F.broadcast_mul(matrix, factors)
    return matrix * F.dot(factors, _ones_across(matrix, 0))


def _can_broadcast(matrix: Tensor, shape: Shape) -> bool:
    return math.prod(shape) <= MAX_ENTRIES_TO_BROADCAST or not needs_gradient(matrix)


def scale_columns(matrix: Tensor, factors: Tensor, shape: Shape) -> Tensor:
    """Multiply `matrix`, whose shape is about `shape`, by `factors` ``(1, columns)`` or ``(1, 1)``."""
    F = operators(matrix)
    if _can_broadcast(matrix, shape):
        return F.broadcast_mul(matrix, factors)
    row = F.broadcast_mul(_ones_across(matrix, 0), factors)
    return F.elemwise_mul(matrix, F.dot(_ones_across(matrix, 1), row))


def add_to_rows(matrix: Tensor, vector: Tensor, shape: Shape) -> Tensor:
    """Add `vector` to each row of `matrix`, whose shape is about `shape`."""
    F = operators(matrix)
    if _can_broadcast(matrix, shape):
        return F.broadcast_add(matrix, vector.reshape((1, -1)))
    return F.elemwise_add(matrix, linear(_ones_across(matrix, 1), vector.reshape((-1, 1)), shape[1]))


def norm(x: NDArray) -> float:
    """The Frobenius norm as a number, accumulated in float64. Waits for `x`."""
    return float(np.linalg.norm(x.asnumpy().astype(np.float64).ravel()))
