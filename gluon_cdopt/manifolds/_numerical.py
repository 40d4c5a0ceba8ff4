"""What can be computed from a constraint function alone."""

from __future__ import annotations

from collections.abc import Callable

import mxnet as mx
import numpy as np
import scipy.optimize
from mxnet.ndarray import NDArray

from .._arrays import from_numpy
from .._kernels import matmul, norm, squared_norm

Map = Callable[[NDArray], NDArray]

# A Gauss-Newton step takes one backward pass per constraint and a dense pseudo-inverse.
MAX_VARIABLES = 4096
MAX_CONSTRAINTS = 1024
MAX_POLISHING_STEPS = 30


def require_small(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(
            f"{what} has {count} entries, and a manifold defined by C alone is limited to {limit}. "
            "Write its A method too, which has no limit."
        )


def _jacobian(C: Map, X: NDArray) -> np.ndarray:
    point = X.detach().copy()
    point.attach_grad()
    with mx.autograd.record():
        residual = C(point).reshape((-1,))
    require_small("C(X)", residual.size, MAX_CONSTRAINTS)
    rows = []
    with mx.autograd.pause():
        for selector in np.eye(residual.size):
            residual.backward(from_numpy(selector, X.dtype, X.context), retain_graph=True)
            rows.append(point.grad.asnumpy().ravel())
    return np.array(rows, dtype=np.float64)


def gauss_newton_step(C: Map, X: NDArray) -> NDArray:
    """``X - pinv(J) C(X)``. `J` is held constant, since MXNet has no second derivatives."""
    jacobian = _jacobian(C, X)
    if not np.isfinite(jacobian).all():
        return X * float("nan")
    # Redundant constraints make J rank-deficient; the cut-off keeps rounding noise out of the step.
    inverse = np.linalg.pinv(jacobian, rcond=np.sqrt(np.finfo(X.dtype).eps))
    step = matmul(from_numpy(inverse, X.dtype, X.context), C(X).reshape((-1, 1)))
    return X - step.reshape(X.shape)


def _descend(C: Map, X: NDArray) -> NDArray:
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


def search_feasible_point(C: Map, A: Map, X: NDArray) -> NDArray:
    """Descend on ``||C||^2`` into the region where `A` converges, then apply `A` while it helps."""
    violation = norm(C(X))
    if violation > 0.1 or not norm(C(A(X))) <= max(violation / 2, np.sqrt(np.finfo(X.dtype).eps)):
        X = _descend(C, X)
        violation = norm(C(X))
    for _ in range(MAX_POLISHING_STEPS):
        candidate = A(X)
        remaining = norm(C(candidate))
        if not remaining < 0.75 * violation:
            break
        X, violation = candidate, remaining
    return X
