"""The state of a solve, which its two stages share: the penalized function, the iterate and the budget."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ._function import FlatFunction, length
from ._result import Ending

# An iterate whose drift (see `FlatFunction.drift`) reaches this has strayed: there, A no longer contracts.
MAX_DRIFT = 1.0
# A point this many times the size of the start is on its way to infinity.
MAX_GROWTH = 1e12


class Interrupted(Exception):
    """Ends a stage from deep inside it, as from SciPy's callback."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(ending)
        self.ending = ending


class Sample(NamedTuple):
    """One evaluation at `x`: the objective alone, the objective plus the penalty, and that sum's gradient."""

    x: np.ndarray
    objective: float
    penalized: float
    gradient: np.ndarray


class Progress:
    """One call of `Problem.solve`. The budget and the history carry on when it tries another start.

    Attributes
    ----------
    beta : float
        The penalty's weight.
    shift : numpy.ndarray
        The multipliers of the inequalities, divided by beta. See `FlatFunction.penalty`.
    scale : float
        The size of the objective's gradient. SciPy sees the function divided by it.
    iterate : Sample
        The last point that was accepted.
    history : list of float
        The objective at each accepted point.
    """

    beta: float
    shift: np.ndarray
    scale: float
    iterate: Sample

    def __init__(self, function: FlatFunction, options: dict[str, Any], callback: Callable | None) -> None:
        self.function = function
        self.history: list[float] = []
        self._options = options
        self._callback = callback
        self._evaluations = 0
        self._largest_norm = math.inf

    def begin(self, start: np.ndarray, beta: float, scale: float) -> None:
        """Prepare for a search from a new `start`."""
        self.beta = beta
        self.scale = scale
        self.shift = np.zeros_like(start)
        self._largest_norm = MAX_GROWTH * max(1, length(start))

    def sample(self, x: np.ndarray) -> Sample:
        """Evaluate the penalized function at `x`. This counts against the budget."""
        self._evaluations += 1
        objective, gradient = self.function.evaluate(x)
        if not math.isfinite(objective):
            return Sample(x.copy(), objective, objective, gradient)
        penalty, penalty_gradient = self.function.penalty(x, self.shift)
        penalized = objective + self.beta * penalty
        return Sample(x.copy(), objective, penalized, gradient + self.beta * penalty_gradient)

    def updated_shift(self, x: np.ndarray) -> np.ndarray:
        """The next shift by the method of multipliers, once `x` minimizes the function with this one."""
        return self.function.excess(x + self.shift)

    def accept(self, sample: Sample) -> None:
        """Make `sample` the iterate, and show it to the user's callback. May raise `Interrupted`."""
        self.iterate = sample
        self.history.append(sample.objective)
        if self._callback is not None:
            try:
                self._callback(self.function.shaped(self.function.A(sample.x)))
            except StopIteration:
                raise Interrupted(Ending.CALLBACK) from None
        if length(sample.x) > self._largest_norm:
            raise Interrupted(Ending.UNBOUNDED)

    def budget_left(self) -> dict[str, float]:
        """What is left of the options "maxiter" and, if it is set, "maxfun"."""
        spent = {"maxiter": len(self.history), "maxfun": self._evaluations}
        return {name: self._options[name] - spent[name] for name in spent if name in self._options}

    def is_out_of_budget(self) -> bool:
        return min(self.budget_left().values()) <= 0
