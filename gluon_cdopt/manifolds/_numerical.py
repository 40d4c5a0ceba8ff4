"""A numerical `A` and a numerical projection, for a manifold that gives no formula for them."""

from __future__ import annotations

from collections.abc import Callable

import mxnet as mx
import numpy as np
import scipy.optimize
from mxnet.ndarray import NDArray

from .._arrays import from_numpy
from .._kernels import matmul, norm, squared_norm

ArrayFunction = Callable[[NDArray], NDArray]

# A Gauss-Newton step takes one backward pass per constraint and a dense pseudo-inverse.
MAX_VARIABLES = 4096
MAX_CONSTRAINTS = 1024
# How many times a projection may apply A. Near the manifold, each time doubles the correct digits.
MAX_POLISHING_STEPS = 30
# Beyond this ||C||, applying A again and again cannot be trusted to converge.
MAX_VIOLATION_TO_POLISH = 0.1


def require_small(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(
            f"{what} has {count} entries, and a manifold defined by C alone is limited to {limit}. "
            "Write its A method too, which has no limit."
        )


def gauss_newton_step(C: ArrayFunction, X: NDArray) -> NDArray:
    """``X - pinv(J) C(X)``, where `J` is the Jacobian of `C`.

    The gradient of the result treats `J` as a constant, since MXNet has no second derivatives.
    """
    jacobian = _jacobian(C, X)
    if not np.isfinite(jacobian).all():
        return X * float("nan")
    # Redundant constraints make J rank-deficient; the cut-off keeps rounding noise out of the step.
    inverse = np.linalg.pinv(jacobian, rcond=np.sqrt(np.finfo(X.dtype).eps))
    step = matmul(from_numpy(inverse, X.dtype, X.context), C(X).reshape((-1, 1)))
    return X - step.reshape(X.shape)


def _jacobian(C: ArrayFunction, X: NDArray) -> np.ndarray:
    """One row for each entry of ``C(X)``, and one column for each entry of `X`, in float64."""
    point = X.detach().copy()
    point.attach_grad()
    with mx.autograd.record():
        residual = C(point).reshape((-1,))
    require_small("C(X)", residual.size, MAX_CONSTRAINTS)
    rows = []
    with mx.autograd.pause():
        for one_hot in np.eye(residual.size):
            residual.backward(from_numpy(one_hot, X.dtype, X.context), retain_graph=True)
            rows.append(point.grad.asnumpy().ravel())
    return np.array(rows, dtype=np.float64)


def search_feasible_point(C: ArrayFunction, A: ArrayFunction, X: NDArray) -> NDArray:
    """Minimize ``||C||^2`` until `A` converges, then apply `A` while it helps. The caller checks the end."""
    violation = norm(C(X))
    if not _converges_from(C, A, X, violation):
        X = _minimize_violation(C, X)
        violation = norm(C(X))
    for _ in range(MAX_POLISHING_STEPS):
        next_point = A(X)
        next_violation = norm(C(next_point))
        if not next_violation < 0.75 * violation:
            break
        X = next_point
        violation = next_violation
    return X


def _converges_from(C: ArrayFunction, A: ArrayFunction, X: NDArray, violation: float) -> bool:
    """Whether `X` is near the manifold, and `A` at least halves its `violation` or leaves only rounding."""
    if violation > MAX_VIOLATION_TO_POLISH:
        return False
    rounding = np.sqrt(np.finfo(X.dtype).eps)
    return norm(C(A(X))) <= max(violation / 2, rounding)


def _minimize_violation(C: ArrayFunction, X: NDArray) -> NDArray:
    """A local minimum of ``||C||^2``, by L-BFGS from `X`."""

    def value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        point = from_numpy(flat.reshape(X.shape), X.dtype, X.context)
        point.attach_grad()
        with mx.autograd.record():
            value = squared_norm(C(point))
        value.backward()
        return value.asnumpy().item(), point.grad.asnumpy().ravel().astype(np.float64)

    start = X.asnumpy().ravel().astype(np.float64)
    options = {"ftol": 1e-14, "gtol": 1e-9, "maxiter": 2000}
    result = scipy.optimize.minimize(value_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    return from_numpy(result.x.reshape(X.shape), X.dtype, X.context)
