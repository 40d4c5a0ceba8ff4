"""Newton's step from gradients alone. What it promises to gain tells how far a point is from a minimum.

A small gradient does not: where the curvatures differ by 1e10, it is large at the answer and small far away.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ._function import length

Gradient = Callable[[np.ndarray], np.ndarray]

# Widths of a central difference, relative to the point, and how far from linear a gradient may be across one.
WIDTHS, MAX_BEND = (1e-5, 1e-7, 1e-9, 1e-11), 1e-3
MAX_KEPT_ENTRIES, MIN_DIRECTIONS = 2**21, 20
MAX_REFINEMENTS, MAX_OVERLAP = 4, 0.01
RESIDUAL = 1e-12  # The share of the gradient that a step may leave unexplained.


def hessian_times(gradient_at: Gradient, x: np.ndarray, gradient: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """The Hessian's product with a `unit` vector; NaN if `x` is on the edge of the function's domain."""
    least_bend, product = math.inf, np.full_like(x, np.nan)
    for width in np.multiply(WIDTHS, length(x) or 1):
        ahead, behind = gradient_at(x + width * unit), gradient_at(x - width * unit)
        change, bend = abs(unit @ (ahead - behind)), abs(unit @ (ahead + behind - 2 * gradient))
        if not np.isfinite(change):
            continue
        bend /= max(change, bend) or 1
        if bend >= least_bend and least_bend < 0.1:  # Rounding has taken over.
            break
        if bend < least_bend:
            least_bend, product = bend, (ahead - behind) / (2 * width)
        if bend <= MAX_BEND:
            break
    return product


def newton_step(gradient_at: Gradient, x: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, float]:
    """A step downhill, and the fall that the curvature predicts for it.

    These are conjugate gradients, with each direction made conjugate to all the earlier ones, so that
    they end within `x.size` products at any condition. A large problem gets fewer, and a lower bound.
    """
    count = min(x.size, max(MIN_DIRECTIONS, MAX_KEPT_ENTRIES // x.size))
    (units, duals), curvatures = np.zeros((2, count, x.size)), np.zeros(count)
    step, gain, residual, reach = np.zeros_like(x), 0.0, gradient, max(1, length(x))
    for done in range(count):
        unit = -residual
        for _ in range(2):  # The second pass removes the rounding of the first.
            unit = unit - (duals[:done] @ unit) @ units[:done]
        if length(residual) <= RESIDUAL * length(gradient) or not length(unit):
            break
        overlaps = np.zeros(done)
        # A trace of a steep direction would hide a flat one. The product shows it, so it can be taken out.
        for _ in range(MAX_REFINEMENTS):
            unit = unit - overlaps @ units[:done]
            unit /= length(unit)
            product = hessian_times(gradient_at, x, gradient, unit)
            slope, curvature = residual @ unit, product @ unit
            overlaps = units[:done] @ product / curvatures[:done]
            if not overlaps**2 @ abs(curvatures[:done]) > MAX_OVERLAP * abs(curvature):
                break
        if not np.isfinite(curvature):
            return step, math.inf
        if not slope:
            break
        # Where the function is flat or concave, the step still goes downhill, and not without bound.
        distance = -slope / max(abs(curvature), abs(slope) / reach)
        step, gain = step + distance * unit, gain - distance * slope / 2
        if not curvature:
            break
        units[done], duals[done], curvatures[done] = unit, product / curvature, curvature
        residual = residual - slope * duals[done]
    return step, gain
