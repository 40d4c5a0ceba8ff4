"""Probability vectors."""

from __future__ import annotations

import numpy as np
from mxnet.ndarray import NDArray

from .._arrays import Tensor, operators
from .._reads import Task
from ._inequality import project_outsiders
from .base import Manifold


def nearest_probabilities(values: np.ndarray) -> np.ndarray:
    """Lower each row until its positive part sums to one (Held, Wolfe and Crowder, 1974)."""
    values = values - values.max(axis=-1, keepdims=True)
    sums = np.cumsum(-np.sort(-values, axis=-1), axis=-1)
    level = ((sums - 1) / np.arange(1, values.shape[-1] + 1)).max(axis=-1, keepdims=True)
    point = np.maximum(values - level, 0)
    return point / point.sum(axis=-1, keepdims=True)


class Simplex(Manifold):
    """Rows that are nonnegative and sum to one.

    `A` multiplies a row with sum `s` by ``2 / (1 + s^2)``, so zeros stay zeros. `C` holds each row's
    negative part, then its sum less one. A drawn weight starts at its absolute values over their sum.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., p)``. `C` has shape ``(..., p + 1)``.

    Examples
    --------
    >>> Simplex((3,)).project(np.array([1.0, 0.5, -2.0]))
    array([0.75, 0.25, 0.  ])
    """

    tall = False
    block_axes = 1
    any_batch = True
    has_inequalities = True

    def A(self, X: Tensor) -> Tensor:
        # Dividing by the sum has a pole, into which a solver would run.
        return operators(X).broadcast_mul(X, 2 / (1 + X.sum(axis=-1, keepdims=True).square()))

    def C(self, X: Tensor) -> Tensor:
        F = operators(X)
        return F.concat(F.relu(-X), X.sum(axis=-1, keepdims=True) - 1, dim=-1)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return nearest_probabilities(values)

    def start_from(self, drawn: NDArray) -> NDArray:
        return self.project(shares(drawn))

    def restore(self, X: NDArray, tolerance: float) -> Task:
        return project_outsiders(self, X, tolerance, holds_probabilities)


def holds_probabilities(values: np.ndarray) -> np.ndarray:
    """Whether each row is nonnegative, and sums to one as nearly as rounding allows."""
    error = np.abs(values.sum(axis=-1, dtype=np.float64) - 1)
    return (values >= 0).all(axis=-1) & (error <= max(np.finfo(values.dtype).eps, 1e-12))


def shares(drawn: NDArray) -> NDArray:
    """Each row's absolute values over their sum; equal shares for a row of zeros."""
    sizes = drawn.abs() + 1e-30
    return sizes / sizes.sum(axis=-1, keepdims=True)
