"""Minimization over manifolds with SciPy, by constraint dissolving."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx
import numpy as np
import scipy.optimize
from mxnet.ndarray import NDArray
from scipy.optimize import OptimizeResult

from . import _checks
from ._ops import from_numpy, in_current_mode, legacy
from .manifolds import Manifold

# SciPy's defaults, tightened for an objective whose gradient has been scaled to about one.
DEFAULT_OPTIONS: dict[str, dict[str, float]] = {
    "l-bfgs-b": {"ftol": 1e-14, "gtol": 1e-8, "maxiter": 20_000, "maxfun": 40_000},
    "cg": {"gtol": 1e-7, "maxiter": 20_000},
    "bfgs": {"gtol": 1e-7},
    "newton-cg": {"xtol": 1e-9},
    "trust-ncg": {"gtol": 1e-7},
    "trust-krylov": {"gtol": 1e-7},
    "trust-constr": {"gtol": 1e-7, "maxiter": 5000},
    "trust-exact": {"gtol": 1e-7},
}
USES_HESSIAN_PRODUCTS = ("newton-cg", "trust-ncg", "trust-krylov", "trust-constr")

MAX_ATTEMPTS = 12
BETA_GROWTH = 4
MAX_DRIFT = 1.0  # Beyond this ||C||, A no longer contracts.
FEASIBLE = 1e-5
STATIONARY = 1e-5


class _LeftManifold(Exception):
    pass


class Problem:
    """Minimize ``objective(X)`` over a manifold, or over a list of manifolds.

    SciPy minimizes ``objective(A(X)) + beta / 2 * ||C(X)||^2`` in float64, without constraints.

    Parameters
    ----------
    manifold : Manifold or list of Manifold
        With a list, `X` is a list of arrays wherever it appears.
    objective : callable
        Takes float64 MXNet arrays of the current array mode, and is differentiated by autograd.
    grad : callable, optional
        The objective's Euclidean gradient, shaped like `X`. If given, both take NumPy arrays.
    beta : float or "auto"
        With "auto", beta starts at the norm of the objective's gradient and is raised whenever a
        solve leaves the manifold.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Sphere
    >>> weights = mx.nd.array([3, 1, 2], dtype="float64")
    >>> result = Problem(Sphere((3,)), lambda x: (weights * x * x).sum()).solve()
    >>> round(result.fun, 6), result.success
    (1.0, True)
    """

    def __init__(
        self,
        manifold: Manifold | Sequence[Manifold],
        objective: Callable[[Any], Any],
        grad: Callable[[Any], Any] | None = None,
        beta: float | str = "auto",
    ) -> None:
        self._is_list = isinstance(manifold, (list, tuple))
        self._manifolds: list[Manifold] = self._listed(manifold)
        if not self._manifolds or not all(isinstance(m, Manifold) for m in self._manifolds):
            raise TypeError(
                f"manifold must be a Manifold instance, such as Stiefel((5, 2)), or a list of them; "
                f"got {manifold!r}"
            )
        if not callable(objective) or not (grad is None or callable(grad)):
            raise TypeError(f"objective and grad must be functions of X, got {objective!r} and {grad!r}")
        self._objective, self._grad = objective, grad
        self._beta = (
            None if isinstance(beta, str) and beta == "auto" else _checks.number('beta, unless "auto",', beta)
        )

    def solve(self, x0: Any = None, method: str = "L-BFGS-B", **options: Any) -> OptimizeResult:
        """Find a local minimum.

        Parameters
        ----------
        x0 : array or list of arrays, optional
            The start, which is projected first. By default it is random and follows `mx.random.seed`.
        method : str
            L-BFGS-B, CG, BFGS, Newton-CG, trust-ncg, trust-krylov, trust-constr or trust-exact.
        **options
            SciPy's options for the method, such as `maxiter`. Tolerances apply to the objective
            divided by the norm of its gradient at the start.

        Returns
        -------
        OptimizeResult
            `x` is projected, as NumPy arrays in the manifolds' shapes; `fun`, `feasibility`
            (``||C||_F``) and `jac` (the gradient of ``objective(A(X))``) are measured there. `beta` is
            the last value used. `success` is false, and `message` says why, unless the solver ended
            on the manifold at a stationary point.
        """
        if str(method).lower() not in DEFAULT_OPTIONS:
            raise ValueError(f"method must be one of {', '.join(DEFAULT_OPTIONS)}; got {method!r}")
        method = method.lower()
        start = self._start(x0)
        scale = self._gradient_scale(start)
        beta, iterations = scale if self._beta is None else self._beta, 0
        for attempt in range(MAX_ATTEMPTS if self._beta is None else 1):
            beta *= BETA_GROWTH if attempt else 1
            result = self._minimize(start, beta, scale, method, options)
            iterations += result.nit
            end = self._project(result.x)
            if self._evaluate(end, 0)[0] <= self._evaluate(start, 0)[0]:
                start = end
            if not result.left_manifold:
                break
        return self._report(result, start, beta, scale, iterations)

    def _minimize(
        self, start: np.ndarray, beta: float, scale: float, method: str, options: Any
    ) -> OptimizeResult:
        """One SciPy run, cut short if it strays; `x` is then its last iterate near the manifold."""
        path = {"last": start, "steps": 0}

        def scaled(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._evaluate(x, beta)
            if not (math.isfinite(value) and np.isfinite(gradient).all()):
                raise _LeftManifold
            return value / scale, gradient / scale

        def watch(x: np.ndarray, *_: Any) -> None:
            if not self._violation(x) < MAX_DRIFT:
                raise _LeftManifold
            path.update(last=x.copy(), steps=path["steps"] + 1)  # type: ignore[operator]

        def hessian_product(x: np.ndarray, direction: np.ndarray) -> np.ndarray:
            # MXNet has no usable second derivatives.
            step = 1e-6 / max(float(np.linalg.norm(direction)), 1e-300)
            return (scaled(x + step * direction)[1] - scaled(x - step * direction)[1]) / (2 * step)

        second_order: dict[str, Any] = {"hessp": hessian_product} if method in USES_HESSIAN_PRODUCTS else {}
        if method == "trust-exact":
            second_order = {"hess": lambda x: np.array([hessian_product(x, e) for e in np.eye(x.size)])}
        settings = {**DEFAULT_OPTIONS[method], **options}
        try:
            result = scipy.optimize.minimize(
                scaled, start, jac=True, method=method, callback=watch, options=settings, **second_order
            )
        except _LeftManifold:
            return OptimizeResult(
                x=path["last"], nit=path["steps"], success=False, status=-1, left_manifold=True
            )
        ran_out = result.nit >= settings.get("maxiter", math.inf)
        result.left_manifold = not ran_out and not self._violation(result.x) <= self._feasible(options)
        return result

    @staticmethod
    def _feasible(options: Any) -> float:
        """How near the manifold a converged run must end; looser where the caller loosened SciPy."""
        asked = [options.get("gtol", 0), options.get("xtol", 0), math.sqrt(options.get("ftol", 0))]
        return max(FEASIBLE, min(100 * max(asked), 0.03))

    def _report(
        self, result: OptimizeResult, x: np.ndarray, beta: float, scale: float, nit: int
    ) -> OptimizeResult:
        value, gradient = self._evaluate(x, 0)
        if result.pop("left_manifold"):
            advice = (
                "Is the objective finite and bounded below?"
                if self._beta is None
                else 'Raise it, or use "auto".'
            )
            success, message = (
                False,
                f"The solver left the manifold or diverged, with beta={beta:.3g}. {advice}",
            )
        else:
            # Line searches often give up at the limit of precision, which is convergence all the same.
            success = bool(result.success or np.linalg.norm(gradient) <= STATIONARY * scale)
            message = result.message
        return OptimizeResult(
            x=self._unlisted(self._split(x)),
            fun=value,
            jac=self._unlisted(self._split(gradient)),
            feasibility=self._violation(x),
            beta=beta,
            success=success,
            status=0 if success else result.status or -1,
            message=message,
            nit=nit,
        )

    def _evaluate(self, x: np.ndarray, beta: float) -> tuple[float, np.ndarray]:
        """The dissolved objective and its gradient."""
        variables = [from_numpy(part) for part in self._split(x)]
        for variable in variables:
            variable.attach_grad()
        with mx.autograd.record():
            value, total = self._record_objective([m.A(X) for m, X in zip(self._manifolds, variables)])
            penalty = beta / 2 * sum(m._squared_violation(X) for m, X in zip(self._manifolds, variables))
            total = total.reshape((1, 1)) + penalty
        total.backward()
        return value + legacy(penalty).asnumpy().item(), _flatten([X.grad.asnumpy() for X in variables])

    def _record_objective(self, points: list[NDArray]) -> tuple[float, NDArray]:
        """The objective's value, and a recorded scalar that has its gradient."""
        if self._grad is None:
            value = self._objective(self._unlisted(in_current_mode(points)))
            if not isinstance(value, NDArray) or value.size != 1:
                raise TypeError(
                    f"objective must return one number as an MXNet array, or come with grad; got {value!r}"
                )
            return value.asnumpy().item(), legacy(value).astype("float64")
        argument = self._unlisted([point.asnumpy() for point in points])
        gradients = self._checked("grad(X)", self._grad(argument))
        surrogate = sum((point * from_numpy(g)).sum() for point, g in zip(points, gradients))
        return np.asarray(self._objective(argument), dtype=float).item(), surrogate

    def _gradient_scale(self, x: np.ndarray) -> float:
        """The norm of the Euclidean gradient, which bounds the multipliers that beta must outweigh."""
        points = [from_numpy(part) for part in self._split(x)]
        for point in points:
            point.attach_grad()
        with mx.autograd.record():
            value, total = self._record_objective(points)
        total.backward()
        size = float(np.linalg.norm(_flatten([point.grad.asnumpy() for point in points])))
        if not (math.isfinite(value) and math.isfinite(size)):
            raise ValueError(
                f"the objective ({value}) or its gradient's norm ({size}) is not finite at the start"
            )
        return size or 1.0

    def _start(self, x0: Any) -> np.ndarray:
        if x0 is None:
            return _flatten([m.Init_point(dtype="float64").asnumpy() for m in self._manifolds])
        return self._project(_flatten(self._checked("x0", x0)))

    def _project(self, x: np.ndarray) -> np.ndarray:
        return _flatten([m.project(part) for m, part in zip(self._manifolds, self._split(x))])

    def _violation(self, x: np.ndarray) -> float:
        return float(
            np.linalg.norm(_flatten([m.C(part) for m, part in zip(self._manifolds, self._split(x))]))
        )

    def _checked(self, name: str, value: Any) -> list[np.ndarray]:
        arrays = [_checks.real_array(name, part) for part in self._listed(value)]
        expected, received = [m.var_shape for m in self._manifolds], [array.shape for array in arrays]
        if received != expected:
            raise ValueError(f"{name} must have the shapes {expected}, got {received}")
        return arrays

    def _split(self, x: np.ndarray) -> list[np.ndarray]:
        ends = np.cumsum([math.prod(m.var_shape) for m in self._manifolds])[:-1]
        return [part.reshape(m.var_shape) for m, part in zip(self._manifolds, np.split(x, ends))]

    def _listed(self, value: Any) -> list[Any]:
        return list(value) if self._is_list else [value]

    def _unlisted(self, parts: list[Any]) -> Any:
        return parts if self._is_list else parts[0]


def _flatten(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([part.ravel() for part in parts])
