"""Minimization over manifolds with SciPy, by constraint dissolving.

`Problem.solve` chooses the starts. For each, `_solver` alternates runs of SciPy (`_scipy_run`) with changes
of the penalty, and finishes with Newton's method (`_newton_run`).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from scipy.optimize import OptimizeResult

from .. import _checks
from ..manifolds import Manifold
from ..manifolds.check import require_sound_A
from ._function import FlatFunction, flatten, length
from ._options import checked_method, checked_options
from ._result import FINAL_ENDINGS, Ending, report
from ._solver import Solver
from ._starts import nudged, reflections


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
        for member in self._manifolds:
            require_sound_A(member, np.float64)
        self._objective = objective
        self._grad = grad
        is_automatic = isinstance(beta, str) and beta == "auto"
        self._beta = None if is_automatic else _checks.number('beta, unless "auto",', beta)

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
            SciPy's result, with these fields:

            - `x`: the best point, projected, as NumPy arrays in the manifolds' shapes.
            - `fun`, `jac`: the value and the gradient of ``objective(A(X))`` at `x`.
            - `feasibility`: ``||C(x)||_F``.
            - `stationarity`: the relative size of the part of `jac` that no inequality blocks.
            - `success`: whether a Newton step from `x` has nothing to gain. If not, `message` says why.
            - `history`: the objective at each of the `nit` points that `callback` sees.
            - `beta`: the last value used.
        """
        if not (callback is None or callable(callback)):
            raise TypeError(f"callback must be a function of X, got {callback!r}")
        function = FlatFunction(self._manifolds, self._is_list, self._objective, self._grad)
        method = checked_method(method, function.size)
        user_options = checked_options(method, tol, options, keywords)
        solver = Solver(function, method, user_options, callback, self._beta)
        start = self._feasible_start(function, x0)
        self._check_objective(function, start)

        best, ending = solver.solve(start)
        beta = solver.progress.beta
        changes_of_start = reflections(function) if x0 is None else []
        has_not_moved = length(best.x - start) <= 1e-6 * length(start)
        if ending is Ending.STATIONARY and has_not_moved:
            changes_of_start.append(nudged)

        for change in changes_of_start:
            if ending in FINAL_ENDINGS:
                break
            other_start = function.project(change(start))
            value, _ = function.evaluate(other_start)
            if not math.isfinite(value):
                continue
            other, other_ending = solver.solve(other_start)
            is_tie = ending is Ending.STATIONARY and math.isclose(other.value, best.value, rel_tol=1e-9)
            if other.value < best.value and not is_tie:
                start = other_start  # The remaining changes build on one that helped.
                best = other
                ending = other_ending
                beta = solver.progress.beta
            elif other_ending in FINAL_ENDINGS:
                ending = other_ending
        return report(function, best, ending, beta, solver.progress.history)

    def _feasible_start(self, function: FlatFunction, x0: Any) -> np.ndarray:
        if x0 is None:
            return flatten(manifold.Init_point(dtype="float64").asnumpy() for manifold in self._manifolds)
        return function.project(function.flat("x0", x0))

    def _check_objective(self, function: FlatFunction, start: np.ndarray) -> None:
        """Evaluate the objective once, to give a clear error if it cannot be used."""
        try:
            value, _ = function.evaluate(start, apply_A=False)
        except (mx.MXNetError, AssertionError, AttributeError, TypeError, ValueError) as error:
            if self._grad is not None:
                raise
            last_line = str(error).strip().rpartition("\n")[2]
            raise TypeError(
                "objective failed at the start. It is handed float64 MXNet arrays, so its own data must be "
                "such arrays too: mx.nd.array(data, dtype='float64'). An objective written in NumPy needs "
                f"grad. The error was: {last_line}"
            ) from error
        if not math.isfinite(value):
            raise ValueError("the objective or its gradient is not finite at the start; pass another x0")
