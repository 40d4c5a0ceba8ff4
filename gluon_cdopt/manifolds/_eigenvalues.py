"""Functions of symmetric matrices, with a gradient that is right at repeated eigenvalues."""

from __future__ import annotations

from collections.abc import Callable

from .._arrays import Tensor, as_kind, gradient_only, is_numpy_kind, legacy, operators
from .._kernels import in_plain_format
from ._inequality import decomposable

# Added to a relative gap between eigenvalues, so that one may divide by it. It is far below rounding.
SMALLEST_GAP = 2.0**-60


def matrix_function(
    X: Tensor, function: Callable[[Tensor], Tensor], slope: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Apply `function` to the eigenvalues of symmetric matrices, and keep their eigenvectors.

    The gradient that MXNet has for an eigendecomposition is wrong where eigenvalues repeat. This one is
    exact there too: it is the formula of Daleckii and Krein, which needs only the slopes of `function`
    between pairs of eigenvalues. It is hybridizable.

    Parameters
    ----------
    X : MXNet array or symbol, shape (..., n, n)
        Only its symmetric part counts. A matrix that is not finite gives NaN.
    function : callable
        From a legacy array or symbol of eigenvalues to their new values, entry by entry.
    slope : callable
        ``slope(low, high)`` is ``(function(high) - function(low)) / (high - low)``, entry by entry, for
        ``low <= high``. Write it so that it stays accurate as they meet, where it is the derivative.

    Returns
    -------
    array or symbol, with the kind and the shape of `X`

    Examples
    --------
    The square root, whose slope can be written with no subtraction:

    >>> X = mx.nd.array([[5, 4], [4, 5]])
    >>> root = matrix_function(X, lambda x: x.sqrt(), lambda low, high: 1 / (low.sqrt() + high.sqrt()))
    >>> root.asnumpy().round(4).tolist()
    [[2.0, 1.0], [1.0, 2.0]]
    """
    F = operators(X)
    given = in_plain_format(legacy(X))  # The output of a 3-D convolution could not be reshaped.
    matrices = _symmetric_stack(given)
    # No gradient passes through the decomposition. The eigenvectors are the rows of `vectors`.
    vectors, eigenvalues = F.linalg.syevd(decomposable(matrices))
    column, row = eigenvalues.expand_dims(2), eigenvalues.expand_dims(1)
    slopes = slope(F.broadcast_minimum(column, row), F.broadcast_maximum(column, row))
    # This is a change of the matrices, in the basis of their eigenvectors. Its value is zero, so it adds
    # nothing to the result. But the result is linear in it, and so has the exact gradient.
    change = F.batch_dot(F.batch_dot(vectors, gradient_only(matrices)), vectors, transpose_b=True)
    in_basis = F.linalg.makediag(function(eigenvalues)) + slopes * change
    result = F.batch_dot(vectors, F.batch_dot(in_basis, vectors), transpose_a=True)
    return as_kind(F.reshape_like(result, given), is_numpy_kind(X))


def _symmetric_stack(X: Tensor) -> Tensor:
    """The symmetric part of each matrix, with all the leading axes of `X` merged into one."""
    stack = X.reshape((-1, 0, 0), reverse=True)
    return operators(X).elemwise_add(stack, stack.transpose((0, 2, 1))) / 2


def symmetric_part(X: Tensor) -> Tensor:
    """``(X + X') / 2`` over the last two axes, however many others there are."""
    return operators(X).reshape_like(_symmetric_stack(X), X)


def log_slope(low: Tensor, high: Tensor) -> Tensor:
    """The slope of the logarithm between positive numbers, for `matrix_function`.

    Examples
    --------
    >>> log_slope(mx.nd.array([2, 1]), mx.nd.array([2, np.e])).asnumpy().round(3)
    array([0.5  , 0.582], dtype=float32)
    """
    gap = (high - low) / low + SMALLEST_GAP
    return gap.log1p() / gap / low


def _exp_slope(low: Tensor, high: Tensor) -> Tensor:
    drop = low - high - SMALLEST_GAP
    return high.exp() * drop.expm1() / drop


def _inverse_root_slope(low: Tensor, high: Tensor) -> Tensor:
    low_root, high_root = low.sqrt(), high.sqrt()
    return -1 / (low_root * high_root * (low_root + high_root))


def matrix_log(X: Tensor) -> Tensor:
    return matrix_function(X, operators(X).log, log_slope)


def matrix_exp(X: Tensor) -> Tensor:
    return matrix_function(X, operators(X).exp, _exp_slope)


def inverse_root(X: Tensor) -> Tensor:
    return matrix_function(X, operators(X).rsqrt, _inverse_root_slope)
