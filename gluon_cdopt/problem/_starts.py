"""Other starts to try, where the search from one start cannot be trusted to find the best minimum."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ..manifolds import GeneralizedStiefel, SpecialOrthogonal, Stiefel, StiefelRange
from ._function import NEARBY, FlatFunction, length

ChangeOfStart = Callable[[np.ndarray], np.ndarray]


def reflections(function: FlatFunction) -> list[ChangeOfStart]:
    """For each square orthogonal matrix in the problem, a function that negates its last column.

    That flips the sign of its determinant, which no path on the manifold can do.
    """
    changes: list[ChangeOfStart] = []
    for manifold, indices in function.parts(np.arange(function.size)):
        if not isinstance(manifold, (Stiefel, GeneralizedStiefel, StiefelRange)):
            continue
        n, p = manifold.var_shape[-2:]
        if n != p or isinstance(manifold, SpecialOrthogonal):
            continue
        for last_column in indices[..., -1].reshape(-1, n):
            changes.append(functools.partial(_negated, last_column))
    return changes


def _negated(indices: np.ndarray, start: np.ndarray) -> np.ndarray:
    changed = start.copy()
    changed[indices] *= -1
    return changed


def nudged(start: np.ndarray) -> np.ndarray:
    """A point near `start`. If `start` is a saddle or a maximum, a search from here leaves it."""
    noise = np.random.RandomState(0).standard_normal(start.size)
    return start + NEARBY * (length(start) or 1) / length(noise) * noise
