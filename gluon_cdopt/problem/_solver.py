"""Runs of SciPy on the penalized function, repeated until one ends at a feasible, stationary point.

A penalty alone leaves an optimum outside an inequality that binds. Shifting the penalty by what the
last run left over (the method of multipliers) brings it onto the boundary at a finite beta.
Newton's method then judges the point, and takes the last steps if SciPy has left some.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from ._function import FlatFunction, length
from ._newton import hessian_times, newton_step
from ._options import DEFAULTS, USES_HESSIAN_PRODUCTS
from ._result import Candidate, Ending

# A problem of few unknowns can afford a long memory. And if a run takes many iterations for each unknown,
# it is ill-conditioned, and Newton's steps cost less.
MAX_SMALL_SIZE, SMALL_MEMORY = 1500, 30
PATIENCE, PATIENCE_PER_UNKNOWN = 200, 5

MAX_RUNS = 60
MAX_STRAYS = 12
BETA_GROWTH = 4
MAX_DRIFT = 1.0  # Beyond this ||C||, A no longer contracts.
MAX_GROWTH = 1e12  # A point this many times the size of the start is on its way to infinity.
STATIONARY = 1e-5
SETTLED = 1e-9  # The change of the shift, relative to the point, at which the multipliers are known.
MAX_FINAL_DRIFT = 1e-5
MAX_NEWTON_STEPS, MAX_HALVINGS = 300, 40
ACCURACY = 1e-10  # The share of the objective that an answer may leave to gain.
ROUNDING = 1e-12  # Where the optimum is zero: the same, of the objective's curvature or of the point.


class _Interrupted(Exception):
    """Leaves SciPy's loop; its argument is the `Ending`."""


class _Sample(NamedTuple):
    x: np.ndarray
    objective: float
    penalized: float
    gradient: np.ndarray


class Solver:
    """Its budget and its history run on through all of its solves."""

    beta: float

    def __init__(
        self, function: FlatFunction, method: str, given: dict[str, Any], callback: Callable | None
    ) -> None:
        self.function, self.method, self.callback = function, method, callback
        is_small = function.size <= MAX_SMALL_SIZE
        memory = {"maxcor": SMALL_MEMORY} if is_small and method == "l-bfgs-b" else {}
        self.options = {"maxiter": 20_000, **DEFAULTS[method], **memory, **given}
        self.patience = PATIENCE + PATIENCE_PER_UNKNOWN * function.size if is_small else math.inf
        self.is_loose = any(given.get(name, 0) > 1e-7 for name in ("gtol", "xtol"))
        self.is_loose |= given.get("ftol", 0) > 1e-14
        self.threshold = max(STATIONARY, min(100 * given.get("gtol", 0), 1e-3))
        self.history: list[float] = []
        self.evaluations = 0

    def solve(self, start: np.ndarray, fixed_beta: float | None) -> tuple[Candidate, Ending]:
        """From a feasible `start` to the best point found, and why the search ended."""
        best, x, ending = self._search(start, fixed_beta)
        if ending not in (Ending.STALLED, Ending.BUDGET):
            return best, ending
        may_step = not self.is_loose or best.slope <= self.threshold
        try:
            for _ in range(MAX_STRAYS):
                if (ending := self._finish(x, length(start), may_step)) is not Ending.STRAYED or fixed_beta:
                    break
                x, self.beta = best.x, self.beta * BETA_GROWTH
        except _Interrupted as interruption:
            (ending,) = interruption.args
        end = self._candidate(self._iterate.x)
        if end.value <= best.value:
            return end, ending
        # Rounding can put an answer a little above an earlier point. Any further, and it is a worse minimum.
        is_level = end.value - best.value <= STATIONARY * max(abs(best.value), end.scale)
        if ending is Ending.STATIONARY:
            return (end, ending) if is_level else (best, Ending.STALLED)
        return best, ending

    def _candidate(self, x: np.ndarray) -> Candidate:
        return Candidate.at(self.function, self.function.each("project", x + self.shift), self.first_scale)

    def _search(self, x: np.ndarray, fixed_beta: float | None) -> tuple[Candidate, np.ndarray, Ending]:
        """SciPy's part: its best point, its last iterate, and why it ended."""
        function = self.function
        best = Candidate.at(function, x)
        self.first_scale = self.scale = best.scale
        self.beta = fixed_beta or best.scale
        self.horizon = MAX_GROWTH * max(1, length(x))
        self.shift, last_gap, strays = np.zeros_like(x), math.inf, 0
        for _ in range(MAX_RUNS):
            deadline = len(self.history) + self.patience
            x, ending = self._run(x)
            shift = function.excess(x + self.shift)
            end = self._candidate(x)
            stationary, improved = end.slope <= self.threshold, end.value < best.value
            # Rounding can put a converged point a little above an earlier one.
            if improved or (stationary and end.value <= best.value + self.threshold * end.scale):
                best = end
            if ending in (Ending.BUDGET, Ending.CALLBACK, Ending.UNBOUNDED):
                break
            if len(self.history) >= deadline and function.drift(x) <= MAX_FINAL_DRIFT:
                break
            gap = length(shift - self.shift)
            stalled = gap > last_gap / 4
            settled = gap <= SETTLED * length(x) or (stalled and (stationary or self.is_loose))
            is_off = (
                settled
                and not stationary
                and function.drift(x) > (0.03 if self.is_loose else MAX_FINAL_DRIFT)
            )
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
        return best, x, ending

    def _finish(self, x: np.ndarray, start_size: float, may_step: bool) -> Ending:
        """Take Newton's steps, until one has nothing to gain even with the multipliers brought up to date."""
        self._latest = self._iterate = self._measure(x)
        is_updated = False
        for _ in range(MAX_NEWTON_STEPS):
            x, _, _, gradient = self._iterate
            step, gain = newton_step(lambda y: self._measure(y).gradient, x, gradient)
            is_rounding = math.isfinite(gain) and length(step) <= ROUNDING * max(length(x), start_size)
            if is_rounding or self._is_negligible(gain):
                shift = self.function.excess(x + self.shift)
                if is_updated or self._is_negligible(self.beta * length(shift - self.shift) ** 2):
                    if may_step and not self._is_spent():  # It doubles the correct digits of the point.
                        self._descend(step, tries=1)
                    return (
                        Ending.STATIONARY
                        if self.function.drift(x) <= MAX_FINAL_DRIFT**0.5
                        else Ending.STRAYED
                    )
                self.shift, is_updated = shift, True
                self._latest = self._iterate = self._measure(x)
            elif self._is_spent():
                return Ending.BUDGET
            elif may_step and self._descend(step, MAX_HALVINGS):
                is_updated = False
            else:
                break
        return Ending.STALLED

    def _is_negligible(self, gain: float) -> bool:
        x, objective, _, _ = self._iterate
        # A constant in the objective must not excuse anything.
        if gain <= ACCURACY * min(abs(objective), self.scale * max(1, length(x))):
            return True

        def gradient_at(y: np.ndarray) -> np.ndarray:
            return self.function.evaluate(y)[1]

        outward = hessian_times(gradient_at, x, gradient_at(x), x / (length(x) or 1))
        return gain <= ROUNDING * abs(outward @ x) * length(x)

    def _descend(self, step: np.ndarray, tries: int) -> bool:
        """Move by as much of `step` as does good. Returns whether any did."""
        x, _, value, gradient = self._iterate
        for share in 0.5 ** np.arange(tries):
            self._latest = trial = self._measure(x + share * step)
            # The last gains are lost in the rounding of the values, and show only in the slope.
            is_flatter = abs(trial.gradient @ step) < abs(gradient @ step) / 2
            is_level = trial.penalized <= value + STATIONARY * max(abs(value), self.scale * ROUNDING)
            is_better = trial.penalized < value or (is_flatter and is_level)
            if is_better and self.function.drift(trial.x) < MAX_DRIFT:
                self._record(trial.x)
                return True
        return False

    def _is_spent(self) -> bool:
        return min(self._left().values()) <= 0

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
        options = {**self.options, **self._left()}
        options["maxiter"] = min(options["maxiter"], self.patience)
        if self.method != "l-bfgs-b":  # The others know no such budget.
            options.pop("maxfun", None)
        settings = {"jac": True, "method": self.method, "options": options, **second_order}
        try:
            if not self._is_spent():
                scipy.optimize.minimize(self._scaled, start, callback=self._watch, **settings)
        except _Interrupted as interruption:
            (ending,) = interruption.args
        return self._iterate.x, Ending.BUDGET if self._is_spent() else ending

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
        self._record(x)
        if self._is_spent():
            raise _Interrupted(Ending.BUDGET)

    def _record(self, x: np.ndarray) -> None:
        """Make the latest sample, which is at `x`, an iterate."""
        self._iterate = self._latest
        self.history.append(self._iterate.objective)
        try:
            if self.callback is not None:
                self.callback(self.function.shaped(self.function.each("A", x)))
        except StopIteration:
            raise _Interrupted(Ending.CALLBACK) from None
        if length(x) > self.horizon:
            raise _Interrupted(Ending.UNBOUNDED)
