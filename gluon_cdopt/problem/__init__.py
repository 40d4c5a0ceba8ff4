"""Minimization over manifolds with SciPy, by constraint dissolving."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from scipy.optimize import OptimizeResult

from .. import _checks
from ..manifolds import GeneralizedStiefel, Manifold, SpecialOrthogonal, Stiefel, StiefelRange
from ..manifolds.check import require_sound_A
from ._function import PROBE, FlatFunction, flatten, length
from ._options import checked_method, given_options
from ._result import Ending, report
from ._solver import Solver


class Problem:
    """Minimize ``objective(X)`` over a manifold, or over a list of manifolds.

    SciPy minimizes ``objective(A(X)) + beta / 2 * ||C(X)||^2`` in float64, without constraints.
    Where a set has inequalities, the method of multipliers puts an optimum exactly on its boundary.

    Parameters
    ----------
    manifold : Manifold or list of Manifold
        With a list, `X` is a list of arrays wherever it appears.
    objective : callable
        Takes float64 MXNet arrays of the current array mode, and is differentiated by autograd.
        Outside its domain it may be infinite or NaN, and the solver backs off.
    grad : callable, optional
        The objective's Euclidean gradient, shaped like `X`. If given, both take NumPy arrays.
    beta : float or "auto"
        With "auto", beta starts at the size of the objective's gradient and is raised whenever a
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
        self._manifolds: list[Any] = list(manifold) if isinstance(manifold, (list, tuple)) else [manifold]
        if not self._manifolds or not all(isinstance(m, Manifold) for m in self._manifolds):
            raise TypeError(
                f"manifold must be a Manifold instance, such as Stiefel((5, 2)), or a list of them; "
                f"got {manifold!r}"
            )
        if not callable(objective) or not (grad is None or callable(grad)):
            raise TypeError(f"objective and grad must be functions of X, got {objective!r} and {grad!r}")
        for each in self._manifolds:
            require_sound_A(each, np.float64)
        self._objective, self._grad = objective, grad
        self._beta = (
            None if isinstance(beta, str) and beta == "auto" else _checks.number('beta, unless "auto",', beta)
        )

    def solve(
        self,
        x0: Any = None,
        method: str = "L-BFGS-B",
        *,
        tol: float | None = None,
        callback: Callable[[Any], Any] | None = None,
        options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> OptimizeResult:
        """Find a local minimum.

        Parameters
        ----------
        x0 : array or list of arrays, optional
            The start, which is projected first. By default it is random and follows `mx.random.seed`,
            and each square Stiefel matrix is tried with both signs of its determinant.
        method : str
            L-BFGS-B, CG, BFGS, Newton-CG, trust-ncg, trust-krylov, trust-constr or trust-exact.
            BFGS and trust-exact take at most 5,000 unknowns.
        tol : float, optional
            The method's `gtol`, or for Newton-CG its `xtol`.
        callback : callable, optional
            Called after each iteration with the current point ``A(X)``, as NumPy arrays in the
            manifolds' shapes. It may raise `StopIteration` to end the solve.
        options : dict, optional
            SciPy's options for the method, such as `maxiter`; None means the default. Tolerances apply
            to the objective divided by the size of its gradient around the start.
        **keywords
            More options. SciPy's `bounds` and `constraints` are refused.

        Returns
        -------
        OptimizeResult
            `x` is projected, as NumPy arrays in the manifolds' shapes. `fun`, `feasibility`
            (``||C||_F``), `jac` (the gradient of ``objective(A(X))``) and `stationarity` (the relative
            size of the part of `jac` that no inequality blocks) are measured there. `history` lists the
            objective at each of the `nit` points that `callback` sees, and `beta` is the last value
            used. `success` is false, and `message` says why, unless Newton's step from `x` has
            nothing to gain.
        """
        if not (callback is None or callable(callback)):
            raise TypeError(f"callback must be a function of X, got {callback!r}")
        function = FlatFunction(self._manifolds, self._is_list, self._objective, self._grad)
        method = checked_method(method, function.size)
        solver = Solver(function, method, given_options(method, tol, options, keywords), callback)
        if x0 is None:
            start = flatten(m.Init_point(dtype="float64").asnumpy() for m in self._manifolds)
        else:
            start = function.each("project", function.flat("x0", x0))
        try:
            value, _ = function.evaluate(start, dissolved=False)
        except (mx.MXNetError, AssertionError, AttributeError, TypeError, ValueError) as error:
            if self._grad is not None:
                raise
            cause = str(error).strip().rpartition("\n")[2]
            raise TypeError(
                "objective failed at the start. It is handed float64 MXNet arrays, so its own data must be "
                "such arrays too: mx.nd.array(data, dtype='float64'). An objective written in NumPy needs "
                f"grad. The error was: {cause}"
            ) from error
        if not math.isfinite(value):
            raise ValueError("the objective or its gradient is not finite at the start; pass another x0")
        best, ending = solver.solve(start, self._beta)
        beta = solver.beta
        changes = list(_reflections(function)) if x0 is None else []
        if ending is Ending.STATIONARY and length(best.x - start) <= 1e-6 * length(start):
            changes.append(_nudged)
        for change in changes:
            if ending in _FINAL:
                break
            other = function.each("project", change(start))
            if not math.isfinite(function.evaluate(other)[0]):
                continue
            rival, its_ending = solver.solve(other, self._beta)
            is_tie = math.isclose(rival.value, best.value, rel_tol=1e-9) and ending is Ending.STATIONARY
            if rival.value < best.value and not is_tie:
                start, best, ending, beta = other, rival, its_ending, solver.beta
            elif its_ending in _FINAL:
                ending = its_ending
        return report(function, best, ending, beta, solver.history)


_FINAL = (Ending.BUDGET, Ending.CALLBACK, Ending.UNBOUNDED)
_Change = Callable[[np.ndarray], np.ndarray]


def _reflections(function: FlatFunction) -> Iterator[_Change]:
    """For each square orthogonal matrix, the change of a start that no path on the manifold can make."""
    for manifold, own in function.parts(np.arange(function.size)):
        is_orthogonal = isinstance(manifold, (Stiefel, GeneralizedStiefel, StiefelRange))
        if is_orthogonal and own.shape[-1] == own.shape[-2] and not isinstance(manifold, SpecialOrthogonal):
            for column in own[..., -1].reshape(-1, own.shape[-1]):
                yield functools.partial(_negated, column)


def _negated(places: np.ndarray, start: np.ndarray) -> np.ndarray:
    other = start.copy()
    other[places] *= -1
    return other


def _nudged(start: np.ndarray) -> np.ndarray:
    """A start that is stationary may be a saddle or a maximum, which a solve from nearby leaves."""
    noise = np.random.RandomState(0).standard_normal(start.size)
    return start + PROBE * (length(start) or 1) / length(noise) * noise
