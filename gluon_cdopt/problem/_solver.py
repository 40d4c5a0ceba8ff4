"""The search from one start: runs of SciPy on the penalized function, and then Newton's method.

Between two runs of SciPy, the solver changes the penalty. If a run strayed from the manifold, it raises
beta. If a run ended outside an inequality, as any finite penalty allows, it shifts the penalty by that
excess. This is the method of multipliers, and it brings the optimum onto the boundary at a finite beta.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ._function import FlatFunction, length
from ._newton_run import VALUE_NOISE, run_newton
from ._options import DEFAULTS
from ._progress import Interrupted, Progress
from ._result import FINAL_ENDINGS, Candidate, Ending
from ._scipy_run import run_scipy

MAX_ITERATIONS = 20_000
# A problem of up to this many unknowns is small.
MAX_SMALL_SIZE = 1500
# On a small problem, L-BFGS can afford to remember this many steps.
SMALL_PROBLEM_MEMORY = 30
# A small problem that needs more iterations than these in one run is ill-conditioned, and is handed over
# to Newton's method.
PATIENCE = 200
PATIENCE_PER_UNKNOWN = 5

MAX_RUNS = 60
# Each time the search strays from the manifold, beta grows by this factor, up to this many times.
BETA_GROWTH = 4
MAX_STRAYS = 12
# SciPy's point counts as stationary if its `Candidate.slope` is at most this, or more under a loose gtol.
STATIONARY_SLOPE = 1e-5
# The multipliers have converged once the shift changes by at most this share of the point's norm.
SHIFT_TOLERANCE = 1e-9
# How far from the manifold a run may end (see `FlatFunction.drift`), by default and under loose tolerances.
MAX_FINAL_DRIFT = 1e-5
MAX_LOOSE_DRIFT = 0.03


class Solver:
    """Searches from one start after another, on one budget. `progress` holds the history and beta."""

    def __init__(
        self,
        function: FlatFunction,
        method: str,
        user_options: dict[str, Any],
        callback: Callable | None,
        fixed_beta: float | None,
    ) -> None:
        self._function = function
        self._method = method
        self._fixed_beta = fixed_beta

        self._options = {"maxiter": MAX_ITERATIONS, **DEFAULTS[method]}
        self._patience = math.inf
        if function.size <= MAX_SMALL_SIZE:
            self._patience = PATIENCE + PATIENCE_PER_UNKNOWN * function.size
            if method == "l-bfgs-b":
                self._options["maxcor"] = SMALL_PROBLEM_MEMORY
        self._options.update(user_options)

        # A user who loosens a tolerance wants a quick answer, so the solver then does not insist.
        gtol, xtol, ftol = (user_options.get(name, 0) for name in ("gtol", "xtol", "ftol"))
        self._is_loose = gtol > 1e-7 or xtol > 1e-7 or ftol > 1e-14
        self._stationary_slope = max(STATIONARY_SLOPE, min(100 * gtol, 1e-3))

        self.progress = Progress(function, self._options, callback)

    def solve(self, start: np.ndarray) -> tuple[Candidate, Ending]:
        """The best point found from a feasible `start`, and why the search ended."""
        first = Candidate.at(self._function, start)
        self._first_scale = first.scale
        self.progress.begin(start, beta=self._fixed_beta or first.scale, scale=first.scale)

        best, last_x, ending = self._search_with_scipy(first)
        if ending not in (Ending.STALLED, Ending.BUDGET):
            return best, ending

        ending = self._finish_with_newton(last_x, best, typical_norm=length(start))
        end = self._candidate(self.progress.iterate.x)
        if end.value <= best.value:
            return end, ending
        if ending is not Ending.STATIONARY:
            return best, ending
        # Rounding can put the answer a little above an earlier point. Any higher, and it is a worse minimum.
        if end.value - best.value <= VALUE_NOISE * max(abs(best.value), end.scale):
            return end, ending
        return best, Ending.STALLED

    def _search_with_scipy(self, best: Candidate) -> tuple[Candidate, np.ndarray, Ending]:
        """Run SciPy from the point `best`, again after each change of the penalty.

        Returns the best feasible point, the point to go on from, and why the last run ended.
        """
        progress = self.progress
        x = best.x
        last_shift_change = math.inf
        strays = 0
        for _ in range(MAX_RUNS):
            iterations_before = len(progress.history)
            ending = run_scipy(progress, x, self._method, self._options, self._patience)
            x = progress.iterate.x
            next_shift = progress.updated_shift(x)

            end = self._candidate(x)
            is_stationary = end.slope <= self._stationary_slope
            has_improved = end.value < best.value
            # Rounding can put a converged point a little above an earlier one.
            is_no_higher = end.value <= best.value + self._stationary_slope * end.scale
            if has_improved or (is_stationary and is_no_higher):
                best = end

            if ending in FINAL_ENDINGS:
                break
            is_slow = len(progress.history) - iterations_before >= self._patience
            if is_slow and self._function.drift(x) <= MAX_FINAL_DRIFT:
                break

            shift_change = length(next_shift - progress.shift)
            is_shift_slow = shift_change > last_shift_change / 4
            is_good_enough = is_stationary or self._is_loose
            is_shift_done = shift_change <= SHIFT_TOLERANCE * length(x) or (is_shift_slow and is_good_enough)
            if is_shift_done and not is_stationary and self._has_drifted(x):
                ending = Ending.STRAYED

            if ending is Ending.STRAYED:
                # Go back to the best point, with a stronger penalty.
                strays += 1
                if self._fixed_beta or strays == MAX_STRAYS:
                    break
                progress.beta *= BETA_GROWTH
                progress.shift = np.zeros_like(x)
                x = best.x
                last_shift_change = math.inf
            elif best.scale < progress.scale / 100:
                # The start was steep, which made beta and the tolerances too large. Rescale them.
                progress.beta = self._fixed_beta or progress.beta * best.scale / progress.scale
                progress.scale = best.scale
                progress.shift = np.zeros_like(x)
                x = best.x
                last_shift_change = math.inf
            elif not is_shift_done:
                # Update the multipliers, which are beta times the shift. A larger beta speeds them up.
                growth = BETA_GROWTH if is_shift_slow and not self._fixed_beta else 1
                progress.beta *= growth
                progress.shift = next_shift / growth
                last_shift_change = shift_change
            elif is_good_enough or not has_improved:
                break
        return best, x, ending

    def _finish_with_newton(self, x: np.ndarray, best: Candidate, typical_norm: float) -> Ending:
        """Run Newton's method from `x`. If it strays, run it again from `best` with a larger beta."""
        # Under a loose tolerance, a point that is still far from stationary is only judged.
        may_step = not self._is_loose or best.slope <= self._stationary_slope
        for _ in range(MAX_STRAYS):
            try:
                ending = run_newton(self.progress, x, typical_norm, may_step)
            except Interrupted as interruption:
                return interruption.ending
            if ending is not Ending.STRAYED or self._fixed_beta:
                return ending
            x = best.x
            self.progress.beta *= BETA_GROWTH
        return Ending.STRAYED

    def _has_drifted(self, x: np.ndarray) -> bool:
        limit = MAX_LOOSE_DRIFT if self._is_loose else MAX_FINAL_DRIFT
        return self._function.drift(x) > limit

    def _candidate(self, x: np.ndarray) -> Candidate:
        """The feasible point that the iterate `x` stands for. The shift pushes it onto a binding boundary."""
        feasible = self._function.project(x + self.progress.shift)
        return Candidate.at(self._function, feasible, largest_scale=self._first_scale)
