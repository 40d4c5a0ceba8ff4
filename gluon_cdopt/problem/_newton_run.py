"""The last stage of a solve: Newton's method judges the point, and takes any steps that SciPy has left."""

from __future__ import annotations

import math

import numpy as np

from ._function import length
from ._newton import hessian_times, newton_step
from ._progress import MAX_DRIFT, Progress
from ._result import Ending

MAX_NEWTON_STEPS = 300
MAX_HALVINGS = 40
# A gain is negligible if it is at most this share of the objective.
ACCURACY = 1e-10
# That test cannot pass where the optimum is zero. So a gain is also negligible below this share of the
# objective's quadratic term, and a step is below this share of the point's norm.
ROUNDING = 1e-12
# Two values that differ by less than this share may be in the wrong order by rounding.
VALUE_NOISE = 1e-5
# A stationary point that has drifted further than this is not an answer: beta is too small.
MAX_STATIONARY_DRIFT = 1e-5**0.5


def run_newton(progress: Progress, start: np.ndarray, typical_norm: float, may_step: bool) -> Ending:
    """Take Newton steps from `start`, until one has nothing to gain even with the multipliers up to date.

    The last point is left in `progress.iterate`. Without `may_step`, `start` is only judged.
    `typical_norm` is the size of a point of this problem, by which a step near zero counts as small.
    """

    def gradient_at(x: np.ndarray) -> np.ndarray:
        return progress.sample(x).gradient

    progress.iterate = progress.sample(start)
    is_shift_current = False
    for _ in range(MAX_NEWTON_STEPS):
        x = progress.iterate.x
        step, gain = newton_step(gradient_at, x, progress.iterate.gradient)
        is_rounding = math.isfinite(gain) and length(step) <= ROUNDING * max(length(x), typical_norm)

        if not (is_rounding or _is_negligible(progress, gain)):
            if progress.is_out_of_budget():
                return Ending.BUDGET
            if not may_step:
                return Ending.STALLED
            has_moved = _line_search(progress, step, MAX_HALVINGS)
            if not has_moved:
                return Ending.STALLED
            is_shift_current = False
            continue

        # x is a minimum for this shift. If a new shift would matter, take it and look again.
        shift = progress.updated_shift(x)
        gain_from_shift = progress.beta * length(shift - progress.shift) ** 2
        if not (is_shift_current or _is_negligible(progress, gain_from_shift)):
            progress.shift = shift
            progress.iterate = progress.sample(x)
            is_shift_current = True
            continue

        if may_step and not progress.is_out_of_budget():
            _line_search(progress, step, tries=1)  # It gains no value, but doubles the correct digits of x.
        if progress.function.drift(x) <= MAX_STATIONARY_DRIFT:
            return Ending.STATIONARY
        return Ending.STRAYED
    return Ending.STALLED


def _is_negligible(progress: Progress, gain: float) -> bool:
    """Whether lowering the objective by `gain`, from the iterate, is too little to matter."""
    x = progress.iterate.x
    # A large constant in the objective must not hide a gain, so its size is also bounded by its gradient.
    objective_size = min(abs(progress.iterate.objective), progress.scale * max(1, length(x)))
    if gain <= ACCURACY * objective_size:
        return True

    def gradient_at(point: np.ndarray) -> np.ndarray:
        return progress.function.evaluate(point)[1]

    hessian_along_x = hessian_times(gradient_at, x, gradient_at(x), x / (length(x) or 1))
    return gain <= ROUNDING * abs(hessian_along_x @ x) * length(x)


def _line_search(progress: Progress, step: np.ndarray, tries: int) -> bool:
    """Move by `step`, halved until it improves the iterate. Returns False if none of the `tries` does."""
    start = progress.iterate
    for share in 0.5 ** np.arange(tries):
        trial = progress.sample(start.x + share * step)
        # Near a minimum the gain is lost in the rounding of the values, and shows only in the slope.
        is_flatter = abs(trial.gradient @ step) < abs(start.gradient @ step) / 2
        noise = VALUE_NOISE * max(abs(start.penalized), progress.scale * ROUNDING)
        is_no_higher = trial.penalized <= start.penalized + noise
        is_better = trial.penalized < start.penalized or (is_flatter and is_no_higher)
        if is_better and progress.function.drift(trial.x) < MAX_DRIFT:
            progress.accept(trial)
            return True
    return False
