"""How good a feasible point is, and what the user is told about it."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult

from ._function import FlatFunction, length


class Ending(enum.Enum):
    """Why a solve ended. Each value is the result's `status` and `message`."""

    STATIONARY = 0, "Converged: Newton's step has nothing left to gain."
    BUDGET = 1, "Ran out of iterations or evaluations. Raise maxiter or maxfun."
    STALLED = 2, "Stopped at a point that is not stationary. Tighten the tolerances, or check the gradient."
    UNBOUNDED = 3, "The point grew without bound. The objective may have no minimum on this set."
    CALLBACK = 99, "The callback raised StopIteration."
    STRAYED = -1, "The solver left the manifold: beta={:.3g} is too small, or the objective is unbounded."


# After one of these, no further run or start is tried.
FINAL_ENDINGS = (Ending.BUDGET, Ending.CALLBACK, Ending.UNBOUNDED)


class Candidate(NamedTuple):
    """A feasible point that may be the answer, with the objective's value and gradient there.

    `scale` is the typical norm of the gradient around it. `slope` is the norm of the projected gradient
    divided by `scale`, and is zero at a stationary point.
    """

    x: np.ndarray
    value: float
    gradient: np.ndarray
    scale: float
    slope: float

    @classmethod
    def at(cls, function: FlatFunction, x: np.ndarray, largest_scale: float = math.inf) -> Candidate:
        value, gradient = function.evaluate(x)
        scale = min(largest_scale, function.gradient_scale(x))
        return cls(x, value, gradient, scale, function.slope(x, gradient, scale))


def report(
    function: FlatFunction, best: Candidate, ending: Ending, beta: float, history: list[float]
) -> OptimizeResult:
    """What `Problem.solve` returns."""
    status, message = ending.value
    return OptimizeResult(
        x=function.shaped(best.x),
        fun=best.value,
        jac=function.shaped(best.gradient),
        feasibility=length(function.C(best.x)),
        stationarity=best.slope,
        beta=beta,
        success=ending is Ending.STATIONARY,
        status=status,
        message=message.format(beta),
        nit=len(history),
        history=history,
    )
