"""One call of `scipy.optimize.minimize` on the penalized function, at a fixed beta and shift."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.optimize

from ._function import length
from ._options import USES_HESSIAN_PRODUCTS
from ._progress import MAX_DRIFT, Interrupted, Progress, Sample
from ._result import Ending

# The step of the central difference that gives SciPy its Hessian products.
DIFFERENCE_STEP = 1e-6


def run_scipy(
    progress: Progress, start: np.ndarray, method: str, options: dict[str, Any], max_iterations: float
) -> Ending:
    """Minimize from `start`, and leave the last point that was near the manifold in `progress.iterate`.

    The run is cut short if it leaves the manifold. If SciPy stops by itself the result is `STALLED`,
    whatever SciPy reports, since only Newton's method may declare a point stationary.
    """
    progress.iterate = progress.sample(start)
    if progress.is_out_of_budget():
        return Ending.BUDGET

    options = {**options, **progress.budget_left()}
    options["maxiter"] = min(options["maxiter"], max_iterations)
    if method != "l-bfgs-b":  # No other method has this option.
        options.pop("maxfun", None)

    scaled = _ScaledFunction(progress)
    second_order: dict[str, Any] = {}
    if method in USES_HESSIAN_PRODUCTS:
        second_order["hessp"] = scaled.hessian_times
    elif method == "trust-exact":
        second_order["hess"] = scaled.hessian

    ending = Ending.STALLED
    try:
        scipy.optimize.minimize(
            scaled.value_and_gradient,
            start,
            jac=True,
            method=method,
            options=options,
            callback=scaled.after_iteration,
            **second_order,
        )
    except Interrupted as interruption:
        ending = interruption.ending
    return Ending.BUDGET if progress.is_out_of_budget() else ending


class _ScaledFunction:
    """The penalized function as SciPy sees it: zero at the start, with a gradient of size about one.

    SciPy's tolerances then mean the same for every objective.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._value_at_start = progress.iterate.penalized
        self._latest = progress.iterate

    def _sample(self, x: np.ndarray) -> Sample:
        """SciPy often asks twice in a row about the same point, so the latest sample is kept."""
        if not np.array_equal(x, self._latest.x):
            self._latest = self._progress.sample(x)
        return self._latest

    def value_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        sample = self._sample(x)
        value = sample.penalized
        gradient = sample.gradient
        if not (math.isfinite(value) and np.isfinite(gradient).all()):
            # x is outside the objective's domain, where SciPy would give up. To make its line search
            # back off, show it a parabola whose minimum is a quarter of the way from the iterate to x.
            iterate = self._progress.iterate
            value = iterate.penalized + abs(iterate.gradient @ (x - iterate.x))
            gradient = -3 * iterate.gradient
        scale = self._progress.scale
        return (value - self._value_at_start) / scale, gradient / scale

    def hessian_times(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """A central difference of gradients, since MXNet has no usable second derivatives."""
        step = DIFFERENCE_STEP / max(length(direction), 1e-300)
        _, ahead = self.value_and_gradient(x + step * direction)
        _, behind = self.value_and_gradient(x - step * direction)
        return (ahead - behind) / (2 * step)

    def hessian(self, x: np.ndarray) -> np.ndarray:
        return np.array([self.hessian_times(x, axis) for axis in np.eye(x.size)])

    def after_iteration(self, x: np.ndarray, *_: Any) -> None:
        """SciPy's callback: accept `x`, or end the run."""
        progress = self._progress
        sample = self._sample(x)
        if not (math.isfinite(sample.penalized) and progress.function.drift(x) < MAX_DRIFT):
            raise Interrupted(Ending.STRAYED)
        progress.accept(sample)
        if progress.is_out_of_budget():
            raise Interrupted(Ending.BUDGET)
