"""Runs of SciPy on the penalized function, repeated until one ends at a feasible, stationary point.

A penalty alone leaves an optimum outside an inequality that binds. Shifting the penalty by what the
last run left over (the method of multipliers) brings it onto the boundary at a finite beta.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from ._function import FlatFunction, length
from ._result import Candidate, Ending

# SciPy's defaults, tightened for an objective whose gradient has been scaled to about one.
DEFAULT_OPTIONS: dict[str, dict[str, float]] = {
    "l-bfgs-b": {"ftol": 1e-14, "gtol": 1e-8, "maxfun": 40_000},
    "cg": {"gtol": 1e-7},
    "bfgs": {"gtol": 1e-7},
    "newton-cg": {"xtol": 1e-9},
    "trust-ncg": {"gtol": 1e-7},
    "trust-krylov": {"gtol": 1e-7},
    "trust-constr": {"gtol": 1e-7, "maxiter": 5000},
    "trust-exact": {"gtol": 1e-7},
}
# A problem of few unknowns can afford a long memory, and going on until rounding hides all progress.
THOROUGH_OPTIONS: dict[str, dict[str, float]] = {"l-bfgs-b": {"ftol": 0, "gtol": 1e-10, "maxcor": 30}}
MAX_THOROUGH_SIZE = 500
USES_HESSIAN_PRODUCTS = ("newton-cg", "trust-ncg", "trust-krylov", "trust-constr")

MAX_RUNS = 60
MAX_STRAYS = 12
BETA_GROWTH = 4
MAX_DRIFT = 1.0  # Beyond this ||C||, A no longer contracts.
MAX_GROWTH = 1e12  # A point this many times the size of the start is on its way to infinity.
STATIONARY = 1e-5
SETTLED = 1e-9  # The change of the shift, relative to the point, at which the multipliers are known.


class _Interrupted(Exception):
    """Leaves SciPy's loop; its argument is the `Ending`."""


class _Sample(NamedTuple):
    x: np.ndarray
    objective: float
    penalized: float
    gradient: np.ndarray


class Solver:
    def __init__(
        self, function: FlatFunction, method: str, options: dict[str, Any], callback: Callable | None
    ) -> None:
        self.function, self.method, self.callback = function, method, callback
        given = {name: value for name, value in options.items() if value is not None}
        is_small = sum(math.prod(m.var_shape) for m in function.manifolds) <= MAX_THOROUGH_SIZE
        thorough = THOROUGH_OPTIONS.get(method, {}) if is_small else {}
        self.options = {"maxiter": 20_000, **DEFAULT_OPTIONS[method], **thorough, **given}
        self.is_loose = any(given.get(name, 0) > 1e-7 for name in ("gtol", "xtol"))
        self.is_loose |= given.get("ftol", 0) > 1e-14
        self.threshold = max(STATIONARY, min(100 * given.get("gtol", 0), 1e-3))
        self.history: list[float] = []
        self.evaluations = 0

    def solve(self, x: np.ndarray, fixed_beta: float | None) -> tuple[Candidate, Ending]:
        """From a feasible `x` to the best point found, and why the search ended."""
        function = self.function
        best = start = Candidate.at(function, x)
        self.scale, self.beta = start.scale, fixed_beta or start.scale
        self.horizon = MAX_GROWTH * max(1, length(x))
        self.shift, last_gap, strays = np.zeros_like(x), math.inf, 0
        for _ in range(MAX_RUNS):
            x, ending = self._run(x)
            shift = function.excess(x + self.shift)
            end = Candidate.at(function, function.each("project", x + self.shift), start.scale)
            stationary, improved = end.slope <= self.threshold, end.value < best.value
            # Rounding can put a converged point a little above an earlier one.
            if improved or (stationary and end.value <= best.value + self.threshold * end.scale):
                best = end
            if ending in (Ending.BUDGET, Ending.CALLBACK, Ending.UNBOUNDED):
                break
            gap = length(shift - self.shift)
            stalled = gap > last_gap / 4
            settled = gap <= SETTLED * length(x) or (stalled and (stationary or self.is_loose))
            is_off = settled and not stationary and function.drift(x) > (0.03 if self.is_loose else 1e-5)
            if ending is Ending.STRAYED or is_off:
                ending, strays = Ending.STRAYED, strays + 1
                if fixed_beta or strays == MAX_STRAYS:
                    break
                x, self.shift, last_gap = best.x, 0 * shift, math.inf
                self.beta *= BETA_GROWTH
            elif best.scale < self.scale / 100:  # A steep start made the tolerances and beta too large.
                self.beta = fixed_beta or self.beta * best.scale / self.scale
                x, self.shift, last_gap, self.scale = best.x, 0 * shift, math.inf, best.scale
            elif not settled:
                growth = BETA_GROWTH if stalled and not fixed_beta else 1
                self.beta, self.shift, last_gap = self.beta * growth, shift / growth, gap
            elif stationary or self.is_loose or not improved:
                break
        return best, Ending.STATIONARY if best.slope <= self.threshold else ending

    def _left(self) -> dict[str, float]:
        """What the earlier runs have left of the budget."""
        spent = {"maxiter": len(self.history), "maxfun": self.evaluations}
        return {name: self.options[name] - spent[name] for name in spent if name in self.options}

    def _run(self, start: np.ndarray) -> tuple[np.ndarray, Ending]:
        """One SciPy run, cut short if it strays. Returns its last iterate near the manifold."""
        self._latest = self._iterate = self._measure(start)
        second_order: dict[str, Any] = {"hessp": self._hessp} if self.method in USES_HESSIAN_PRODUCTS else {}
        if self.method == "trust-exact":
            second_order = {"hess": lambda x: np.array([self._hessp(x, e) for e in np.eye(x.size)])}
        ending, self._offset = Ending.STALLED, self._iterate.penalized
        settings = {"jac": True, "method": self.method, "options": {**self.options, **self._left()}}
        try:
            scipy.optimize.minimize(self._scaled, start, callback=self._watch, **settings, **second_order)
        except _Interrupted as interruption:
            (ending,) = interruption.args
        return self._iterate.x, Ending.BUDGET if min(self._left().values()) <= 0 else ending

    def _measure(self, x: np.ndarray) -> _Sample:
        self.evaluations += 1
        value, gradient = self.function.evaluate(x)
        penalty, pull = self.function.penalty(x, self.shift) if math.isfinite(value) else (0, 0)
        return _Sample(x.copy(), value, value + self.beta * penalty, gradient + self.beta * pull)

    def _scaled(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        if not np.array_equal(x, self._latest.x):
            self._latest = self._measure(x)
        _, _, value, gradient = self._latest
        if not (math.isfinite(value) and np.isfinite(gradient).all()):
            # SciPy gives up at infinity. Show it a parabola whose minimum is a quarter of the way here.
            origin, _, value, gradient = self._iterate
            value, gradient = value + abs(gradient @ (x - origin)), -3 * gradient
        return (value - self._offset) / self.scale, gradient / self.scale

    def _hessp(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        step = 1e-6 / max(length(direction), 1e-300)  # MXNet has no usable second derivatives.
        return (self._scaled(x + step * direction)[1] - self._scaled(x - step * direction)[1]) / (2 * step)

    def _watch(self, x: np.ndarray, *_: Any) -> None:
        self._scaled(x)
        if not (math.isfinite(self._latest.penalized) and self.function.drift(x) < MAX_DRIFT):
            raise _Interrupted(Ending.STRAYED)
        self._iterate = self._latest
        self.history.append(self._iterate.objective)
        try:
            if self.callback is not None:
                self.callback(self.function.shaped(self.function.each("A", x)))
        except StopIteration:
            raise _Interrupted(Ending.CALLBACK) from None
        if length(x) > self.horizon:
            raise _Interrupted(Ending.UNBOUNDED)
