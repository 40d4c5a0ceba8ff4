"""Fast products and norms, and every threshold that depends on the processor.

On a CPU, MXNet has two matrix libraries. `FullyConnected`, which computes ``x @ matrix.T``, runs in MKLDNN;
`dot` and `batch_dot` run in OpenBLAS. The functions here choose between them. MXNet's reductions and
broadcasts cost several times a matrix product over the same data, so sums and scalings are written as
products too. A symbol does not know its shape, so many of the functions take one as an argument.

Some operators compute a wrong gradient when they must add it to an earlier one. The package calls those
from this file alone, on an input that has passed through `_with_one_reader`.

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

# The machine

_CPU_FEATURES = importlib.import_module("numpy.core._multiarray_umath").__cpu_features__
HAS_AVX512 = _CPU_FEATURES.get("AVX512F", False)
# On a GPU, FullyConnected, gemm, gemm2 and the gradient of syrk round to TF32. A graph can move to a GPU
# after it is traced, so a CUDA build of MXNet avoids them on every context.
HAS_CUDA = mx.runtime.Features().is_enabled("CUDA")
FLOATS_PER_PAGE = 1024
# MKLDNN stores the output of a convolution in blocks of this many channels.
CHANNELS_PER_BLOCK = 16

# The cost models, whose unit is one multiply-add inside a matrix product

# An elementwise pass over one entry.
ELEMENTWISE_COST = 40
# Starting one operator.
OPERATOR_COST = 250_000
# The batch size that they assume when a symbol's cannot be inferred.
TYPICAL_ROWS = 128

# Where one way to compute a result overtakes another

# Up to this many weights and outputs, a stock dense layer's one operator beats any choice of library.
MAX_ENTRIES_FOR_STOCK_DENSE = 2**14
# Up to this many entries, two more passes over a matrix cost less than the operators of `identity_like`.
MAX_ENTRIES_WITHOUT_IDENTITY = 2**14
# Once a matrix has more entries than this, it pays to use the symmetry of its Gram matrix.
MAX_ENTRIES_WITHOUT_SYMMETRY = 2**14
# Beyond this many entries, repeating a vector by a product beats a broadcast, whose gradient is slow.
MAX_ENTRIES_TO_BROADCAST = 2**13
# Up to this many entries of a product, MKLDNN takes longer to start than it saves.
MAX_ENTRIES_WITHOUT_MKLDNN = 2**14
# Transposing a matrix, so that MKLDNN can multiply by it, pays if each entry is then used this many times.
MIN_USES_TO_TRANSPOSE = 64
# Estimating how far a weight is from orthonormal takes four products with a few probe vectors. Up to this
# many columns, its exact Gram matrix costs no more.
MAX_COLUMNS_WITHOUT_PROBES = 256
# `GroupSort` sorts by convolutions if an array is this large, and has no more channels than this. With more,
# the arithmetic of the convolutions outweighs the passes over memory that they save.
MIN_ENTRIES_TO_CONVOLVE = 2**18
MAX_CHANNELS_TO_CONVOLVE = 128

# Limits of memory and of accuracy

# A Gram matrix by transposition holds two more copies of the matrix, which is too much beyond this size.
MAX_ENTRIES_TO_TRANSPOSE = 2**23
# The entries that a bilinear form's intermediate result may hold for one input row. A wider layer works
# in pieces.
MAX_INTERMEDIATE_PER_ROW = 8192
# Up to these lengths, a float32 product gave a squared norm to 1e-5 with every BLAS kernel that was tried:
# for one vector, and for each row of a matrix.
LONGEST_ACCURATE_VECTOR = 2**20
LONGEST_ACCURATE_ROW = 2**18

_guard_numbers = itertools.count()


def cheapest(costs: Mapping[str, float]) -> str:
    """The name of the cheapest of several ways to compute the same result."""
    return min(costs, key=costs.__getitem__)


# Operators whose accumulated gradient is wrong


def _with_one_reader(x: Tensor) -> Tensor:
    """`x` as a new node for one operator to read. Its gradient is therefore written, and never added to."""
    if not needs_gradient(x):
        return x
    if isinstance(x, NDArray):
        return x.reshape(x.shape)
    # A cached graph merges equal nodes, so each gets an attribute of its own.
    return mx.sym.identity(x, attr={"__guard__": str(next(_guard_numbers))})


def split_rows(x: Tensor, starts: range) -> Tensor:
    """`x`, cut along its first axis at each of `starts`."""
    return operators(x).split_v2(_with_one_reader(x), tuple(starts), axis=0)


def mirrored(x: Tensor, axis: int) -> Tensor:
    """`x` in reverse order along `axis`."""
    return operators(x).reverse(_with_one_reader(x), axis=axis)


# Matrix products


def swap_last_axes(x: Tensor, ndim: int) -> Tensor:
    """The transpose of each matrix in `x`, which has `ndim` axes."""
    return x.transpose((*range(ndim - 2), ndim - 1, ndim - 2))


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """The matrix product over the last two axes, for any number of axes."""
    F = operators(a)
    options = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    if isinstance(a, NDArray):
        product = F.dot if a.ndim == 2 else F.batch_dot
        return product(a, b, **options)
    # A symbol may have only two axes, and batch_dot needs three or more.
    batched = F.batch_dot(F.expand_dims(a, 0), F.expand_dims(b, 0), **options)
    return F.squeeze(batched, axis=0)


def linear(x: Tensor, weight: Tensor, units: int, flatten: bool = False) -> Tensor:
    """``x @ weight.T`` in MKLDNN, for a `weight` with `units` rows."""
    return operators(x).FullyConnected(x, weight, no_bias=True, num_hidden=units, flatten=flatten)


def trains_slowly_in_mkldnn(x: Tensor, shape: Shape) -> bool:
    """Whether OpenBLAS is faster for the product of `x` with a matrix of `shape`, with its backward pass.

    Without AVX-512, MKLDNN's backward products do not repack their operands. They then take up to twice as
    long as OpenBLAS's if the rows of a matrix lie whole pages of memory apart.
    """
    if HAS_AVX512 or HAS_CUDA or not needs_gradient(x):
        return False
    return any(length % FLOATS_PER_PAGE == 0 for length in shape)


def trained_linear(x: Tensor, weight: Tensor, shape: Shape, flatten: bool = False) -> Tensor:
    """`linear` for a `weight` of `shape`, in the library that is faster once the backward pass counts."""
    if not trains_slowly_in_mkldnn(x, shape):
        return linear(x, weight, shape[0], flatten)
    if flatten:
        x = x.flatten()
    return operators(x).dot(x, weight, transpose_b=True)


def _transposing_pays(uses: int) -> bool:
    """Whether to transpose a matrix so that MKLDNN can take it, if each entry is used that many times."""
    # With AVX-512, MKLDNN is twice as fast as MXNet's OpenBLAS, and five times on Xeons that are newer than
    # that OpenBLAS.
    return HAS_AVX512 and not HAS_CUDA and uses >= MIN_USES_TO_TRANSPOSE


def _times_transpose(x: Tensor, matrix: Tensor, shape: Shape) -> Tensor:
    """``x @ matrix.T`` in full precision, for a `matrix` of `shape`."""
    F = operators(x)
    if HAS_CUDA or trains_slowly_in_mkldnn(x, shape):
        return F.dot(x, matrix, transpose_b=True)
    # This is the usual FullyConnected, under a second name that AMP leaves alone.
    return F.sparse.FullyConnected(x, matrix, no_bias=True, num_hidden=shape[0])


def times(x: Tensor, matrix: Tensor, shape: Shape, transposed: bool = False, inner: int = 1) -> Tensor:
    """``x @ matrix``, or ``x @ matrix.T`` if `transposed`, over the last two axes and in the faster library.

    `shape` is that of the result. Its last length must be exact, and the others may be estimates. `inner`
    is the length that is summed over, if that is known.
    """
    F = operators(x)
    if len(shape) > 2:
        return F.batch_dot(x, matrix, transpose_b=transposed)
    rows, columns = shape
    if max(rows, inner) * columns > MAX_ENTRIES_WITHOUT_MKLDNN:
        if transposed:
            return _times_transpose(x, matrix, (columns, inner))
        if _transposing_pays(rows):
            return _times_transpose(x, matrix.transpose((1, 0)), (columns, inner))
    return F.dot(x, matrix, transpose_b=transposed)


def half_gram(x: Tensor, shape: Shape, of_rows: bool) -> Tensor:
    """`gram`, but with a gradient through its first factor only, which saves one backward product."""
    can_transpose = len(shape) == 2 and math.prod(shape) <= MAX_ENTRIES_TO_TRANSPOSE
    if not of_rows and can_transpose and _transposing_pays(shape[1]):
        return half_gram(x.transpose((1, 0)), shape[::-1], of_rows=True)
    F, second = operators(x), stop_gradient(x)
    if len(shape) > 2:
        return F.batch_dot(x, second, transpose_a=not of_rows, transpose_b=of_rows)
    if of_rows:
        return _times_transpose(x, second, shape)
    return F.dot(x, second, transpose_a=True)


def gram(x: Tensor, shape: Shape, of_rows: bool, scale: float = 1.0) -> Tensor:
    """`scale` times ``x @ x.T`` if `of_rows`, or else times ``x.T @ x``, over the last two axes."""
    F = operators(x)
    if math.prod(shape[-2:]) <= MAX_ENTRIES_WITHOUT_SYMMETRY:
        product = F.batch_dot if len(shape) > 2 else F.dot
        return _scaled(product(x, x, transpose_a=not of_rows, transpose_b=of_rows), scale)
    if needs_gradient(x):
        half = _scaled(half_gram(x, shape, of_rows), scale)
        # The gradient through the second factor is that through the first factor of the transpose.
        return half + swap_last_axes(gradient_only(half), len(shape))
    if _transposing_pays(min(shape[-2:])):
        return _scaled(half_gram(x, shape, of_rows), scale)
    return F.linalg.syrk(x, transpose=not of_rows, alpha=scale)  # It does half the arithmetic of a product.


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def identity_like(square: Tensor, scale: float = 1.0) -> Tensor:
    """`scale` times the identity, with the shape, dtype and context of a batch of square matrices."""
    F = operators(square)
    diagonal = F.linalg.extractdiag(stop_gradient(square))
    return F.linalg.makediag(F.ones_like(diagonal) * scale)


# Sums and norms


def first_slice(x: Tensor, axis: int) -> Tensor:
    """The first entry along `axis`, without a gradient. It is a cheap way to pass on the other lengths."""
    return stop_gradient(operators(x).slice_axis(x, axis=axis, begin=0, end=1))


def in_plain_format(x: Tensor) -> Tensor:
    """A copy of `x` that is in no memory format of MKLDNN's. Nor is the gradient that it passes back."""
    # Multiplying by one would not do: a graph runs that in place, which keeps the format.
    return operators(x).slice_axis(x, axis=0, begin=0, end=None)


def _row_of_ones(matrix: Tensor) -> Tensor:
    """Ones of shape ``(1, columns of matrix)``."""
    return operators(matrix).ones_like(first_slice(matrix, 0))


def _column_of_ones(matrix: Tensor) -> Tensor:
    """Ones of shape ``(rows of matrix, 1)``."""
    return operators(matrix).ones_like(first_slice(matrix, 1))


def inner(a: Tensor, b: Tensor) -> Tensor:
    """The sum of ``a * b``, with shape ``(1, 1)``."""
    return operators(a).dot(a.reshape((-1,)), b.reshape((-1,))).reshape((1, 1))


def squared_norm(x: Tensor, length: int = 0) -> Tensor:
    """The sum of ``x * x``, with shape ``(1, 1)``. Given the `length` of `x`, it is accurate at any size."""
    vector = x.reshape((-1,))
    constant = stop_gradient(vector)
    if length <= LONGEST_ACCURATE_VECTOR:
        # This product has the right value, and half of the right gradient.
        value = inner(vector, constant)
        return value + gradient_only(value) if needs_gradient(x) else value

    partial_sums = []
    for begin in range(0, length, LONGEST_ACCURATE_VECTOR):
        piece = constant.slice_axis(axis=0, begin=begin, end=min(begin + LONGEST_ACCURATE_VECTOR, length))
        partial_sums.append(inner(piece, piece))
    value = operators(x).add_n(*partial_sums)
    if not needs_gradient(x):
        return value
    # The gradient comes from one whole product, since that of each piece would be an array as large as x.
    return value + 2 * gradient_only(inner(vector, constant))


def squared_norms(x: Tensor, length: int) -> Tensor:
    """The squared norm of each run of `length` entries of `x`, with shape ``(runs, 1)``."""
    if isinstance(x, NDArray) and x.size == length:
        return squared_norm(x, length)
    squares = x.square().reshape((-1, length))
    if length > LONGEST_ACCURATE_ROW:
        return squares.sum(axis=1, keepdims=True)  # This sum is slow, but compensates for its rounding.
    return operators(x).dot(squares, _row_of_ones(squares), transpose_b=True)


def norm(x: NDArray) -> float:
    """The Frobenius norm as a Python number, summed in float64. It waits until `x` is computed."""
    return float(np.linalg.norm(x.asnumpy().astype(np.float64).ravel()))


# Broadcasts


def scale_rows(x: Tensor, factors: Tensor, length: int) -> Tensor:
    """Multiply each run of `length` entries of `x` by one of `factors` ``(runs, 1)``, giving a matrix."""
    F, matrix = operators(x), x.reshape((-1, length))
    if not needs_gradient(x):
        return F.broadcast_mul(matrix, factors)
    return matrix * F.dot(factors, _row_of_ones(matrix))


def _broadcasting_pays(matrix: Tensor, shape: Shape) -> bool:
    return math.prod(shape) <= MAX_ENTRIES_TO_BROADCAST or not needs_gradient(matrix)


def scale_columns(matrix: Tensor, factors: Tensor, shape: Shape) -> Tensor:
    """Multiply `matrix` by `factors` ``(1, columns)`` or ``(1, 1)``. Its `shape` may be an estimate."""
    F = operators(matrix)
    if _broadcasting_pays(matrix, shape):
        return F.broadcast_mul(matrix, factors)
    row = F.broadcast_mul(_row_of_ones(matrix), factors)
    return F.elemwise_mul(matrix, F.dot(_column_of_ones(matrix), row))


def add_to_rows(matrix: Tensor, vector: Tensor, shape: Shape) -> Tensor:
    """Add `vector` to each row of `matrix`. The first length of its `shape` may be an estimate."""
    F = operators(matrix)
    if _broadcasting_pays(matrix, shape):
        return F.broadcast_add(matrix, vector.reshape((1, -1)))
    repeated = linear(_column_of_ones(matrix), vector.reshape((-1, 1)), shape[1])
    return F.elemwise_add(matrix, repeated)
