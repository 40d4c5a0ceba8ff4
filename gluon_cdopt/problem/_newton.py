"""Newton's step, computed from gradients alone.

The fall in the objective that the step predicts, its *gain*, tells how far a point is from a minimum.
The gradient's size does not. Where curvatures differ by a factor of 1e10, the gradient can be large
next to the minimum, and small far from it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ._function import length

Gradient = Callable[[np.ndarray], np.ndarray]

# The steps that a central difference tries, as shares of the point's norm.
DIFFERENCE_STEPS = (1e-5, 1e-7, 1e-9, 1e-11)
# A step is short enough if the gradient departs from a straight line by at most this share of its change.
MAX_NONLINEARITY = 1e-3
# Conjugate gradients store every direction: as many as fit in this many entries, but at least this many.
MAX_STORED_ENTRIES = 2**21
MIN_DIRECTIONS = 20
# A new direction is corrected, up to this many times, while earlier directions account for more than
# this share of its curvature.
MAX_REFINEMENTS = 4
MAX_OVERLAP = 0.01
# Conjugate gradients stop once the residual is this share of the gradient.
RESIDUAL_TOLERANCE = 1e-12


def hessian_times(gradient_at: Gradient, x: np.ndarray, gradient: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """The Hessian at `x` times a `unit` vector, by a central difference. `gradient` is the one at `x`.

    It tries shorter and shorter steps, and keeps the one across which the gradient is most nearly linear.
    The result is NaN if `x` is on the edge of the function's domain.
    """
    least_nonlinearity = math.inf
    product = np.full_like(x, np.nan)
    for step in np.multiply(DIFFERENCE_STEPS, length(x) or 1):
        ahead = gradient_at(x + step * unit)
        behind = gradient_at(x - step * unit)
        first_difference = abs(unit @ (ahead - behind))
        second_difference = abs(unit @ (ahead + behind - 2 * gradient))
        if not np.isfinite(first_difference):
            continue
        nonlinearity = second_difference / (max(first_difference, second_difference) or 1)
        if nonlinearity >= least_nonlinearity and least_nonlinearity < 0.1:
            break  # A shorter step did worse than a good one, so rounding has taken over.
        if nonlinearity < least_nonlinearity:
            least_nonlinearity = nonlinearity
            product = (ahead - behind) / (2 * step)
        if nonlinearity <= MAX_NONLINEARITY:
            break
    return product


def newton_step(gradient_at: Gradient, x: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, float]:
    """A step downhill from `x`, and its gain. The gain is infinite if the curvature cannot be measured.

    It solves Newton's equation by conjugate gradients. Each direction is made conjugate to all the earlier
    ones, and not only to the last, so that `x.size` directions are enough however bad the condition is.
    A large problem gets fewer directions, and its gain is then a lower bound.
    """
    max_directions = min(x.size, max(MIN_DIRECTIONS, MAX_STORED_ENTRIES // x.size))
    directions = np.zeros((max_directions, x.size))
    curvatures = np.zeros(max_directions)
    # The Hessian times each direction, over its curvature. `duals @ v` is how much of each direction v holds.
    duals = np.zeros((max_directions, x.size))

    step = np.zeros_like(x)
    gain = 0.0
    residual = gradient
    max_distance = max(1, length(x))
    for count in range(max_directions):
        earlier = directions[:count]
        direction = -residual
        for _ in range(2):  # The second pass removes the rounding errors of the first.
            direction = direction - (duals[:count] @ direction) @ earlier
        if length(residual) <= RESIDUAL_TOLERANCE * length(gradient) or length(direction) == 0:
            break

        # A trace of a steep earlier direction would swamp the curvature of a flat new one. The Hessian's
        # product reveals such traces, so remove them and measure again.
        overlaps = np.zeros(count)
        for _ in range(MAX_REFINEMENTS):
            direction = direction - overlaps @ earlier
            direction /= length(direction)
            product = hessian_times(gradient_at, x, gradient, direction)
            curvature = product @ direction
            overlaps = earlier @ product / curvatures[:count]
            curvature_of_traces = overlaps**2 @ abs(curvatures[:count])
            if not curvature_of_traces > MAX_OVERLAP * abs(curvature):
                break
        if not np.isfinite(curvature):
            return step, math.inf
        slope = residual @ direction
        if slope == 0:
            break

        # Where the function is flat or concave, still go downhill, but by no more than max_distance.
        distance = -slope / max(abs(curvature), abs(slope) / max_distance)
        step = step + distance * direction
        gain -= distance * slope / 2
        if curvature == 0:
            break
        directions[count] = direction
        curvatures[count] = curvature
        duals[count] = product / curvature
        residual = residual - slope * duals[count]
    return step, gain
