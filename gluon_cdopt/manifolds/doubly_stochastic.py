"""The convex hull of the permutation matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Tensor, operators, stop_gradient
from ._matrix import joined, matrix_shape
from .base import DegeneratePoint
from .simplex import SUM_ERROR, Probabilities

MAX_NEWTON_STEPS = 200


class DoublyStochastic(Probabilities):
    """Nonnegative square matrices whose rows and columns sum to one.

    `A` is the orthogonal projection onto the matrices with those sums. `C` holds the negative part,
    then the row sums and the column sums less one. `project` finds the nearest point by Newton's
    method. A drawn weight starts near its absolute values over their row sums.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., n, n)``. `C` has shape ``(..., n * n + 2 * n)``.

    Examples
    --------
    >>> DoublyStochastic((2, 2)).project(np.array([[1.0, 0.0], [0.0, 0.0]])).round(6).tolist()
    [[0.75, 0.25], [0.25, 0.75]]
    """

    def __init__(self, var_shape: Any) -> None:
        super().__init__(var_shape)
        matrix_shape(self, square=True)

    def A(self, X: Tensor) -> Tensor:
        for axis in (-1, -2):
            # Spreading a rounding error would make zeros negative. Adding 23 rounds it away in any dtype.
            excess = (X.sum(axis=axis, keepdims=True) + 23) - 24
            excess = excess - stop_gradient(excess * (excess.abs() <= 2 * SUM_ERROR))
            X = operators(X).broadcast_sub(X, excess / self.var_shape[-1])
        return X

    def C(self, X: Tensor) -> Tensor:
        return joined(self, operators(X).relu(-X), X.sum(axis=-1) - 1, X.sum(axis=-2) - 1)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        return np.reshape([_nearest(block) for block in self._blocks(values)], values.shape)


def _nearest(matrix: np.ndarray) -> np.ndarray:
    """The projection is the positive part of `matrix`, once a level is added to each row and column."""
    matrix = matrix - matrix.mean(axis=1, keepdims=True)
    matrix = matrix - matrix.mean(axis=0) + 1 / len(matrix)
    # Newton's method crawls when the entries dwarf the sums, so come down from larger sums.
    for power in range(int(np.log2(max(1, np.abs(matrix).max())) // 2), -1, -1):
        matrix = _level(matrix, 4.0**power)
    return np.maximum(matrix, 0)


def _level(matrix: np.ndarray, total: float) -> np.ndarray:
    """Shift rows and columns until the positive part of each sums to `total`."""

    def excess(shifted: np.ndarray) -> np.ndarray:
        positive = np.maximum(shifted, 0)
        return np.concatenate([positive.sum(axis=1), positive.sum(axis=0)]) - total

    n, residual = len(matrix), excess(matrix)
    for _ in range(MAX_NEWTON_STEPS):
        error = np.abs(residual).max() / total
        if error <= 1e-13:
            return matrix
        active = (matrix > 0).astype(np.float64)
        hessian = np.block([[np.diag(active.sum(axis=1)), active], [active.T, np.diag(active.sum(axis=0))]])
        step = -np.linalg.solve(hessian + (0.1 * min(error, 1) + 1e-10) * np.eye(2 * n), residual)
        for _ in range(60):  # The excess is the gradient of a convex function: do not pass its minimum.
            trial = matrix + step[:n, None] + step[n:]
            remaining = excess(trial)
            if remaining @ step <= 0 or np.abs(remaining).max() <= error * total / 2:
                break
            step /= 2
        matrix, residual = trial, remaining
    raise DegeneratePoint("Newton's method did not converge")
