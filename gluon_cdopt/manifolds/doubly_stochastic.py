"""The convex hull of the permutation matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Tensor, operators, stop_gradient
from ._matrix import joined, matrix_shape
from .base import DegeneratePoint
from .simplex import SUM_ERROR, Probabilities

MAX_NEWTON_STEPS = 200
MAX_HALVINGS = 60


class DoublyStochastic(Probabilities):
    """Nonnegative square matrices whose rows and columns sum to one.

    `A` is the orthogonal projection onto the matrices with those sums. `C` holds the negative part,
    followed by the row sums and the column sums, each minus one. `project` finds the nearest point by
    Newton's method. A new weight starts at the absolute values of its initializer's draw, divided by
    their row sums and then projected.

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
            # If a sum is off only by rounding, subtracting its excess would make the zeros negative. So that
            # excess must come out as 0: adding 23 drops its last bits in any dtype, and the next line
            # removes what float64 still keeps, without changing the gradient.
            excess = (X.sum(axis=axis, keepdims=True) + 23) - 24
            excess = excess - stop_gradient(excess * (excess.abs() <= 2 * SUM_ERROR))
            X = operators(X).broadcast_sub(X, excess / self.var_shape[-1])
        return X

    def C(self, X: Tensor) -> Tensor:
        return joined(self, operators(X).relu(-X), X.sum(axis=-1) - 1, X.sum(axis=-2) - 1)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        projected = [_project_matrix(matrix) for matrix in self._blocks(values)]
        return np.reshape(projected, values.shape)


def _project_matrix(matrix: np.ndarray) -> np.ndarray:
    """The projection is the positive part of `matrix`, after the right shift of each row and column."""
    matrix = matrix - matrix.mean(axis=1, keepdims=True)
    matrix = matrix - matrix.mean(axis=0) + 1 / len(matrix)
    # Newton's method is slow when the entries are much larger than the wanted sums. So start with sums
    # as large as the entries, and divide them by four until they are one.
    largest = max(1, np.abs(matrix).max())
    first_power = int(np.log2(largest) // 2)
    for power in range(first_power, -1, -1):
        matrix = _shift_to_sums(matrix, 4.0**power)
    return np.maximum(matrix, 0)


def _shift_to_sums(matrix: np.ndarray, total: float) -> np.ndarray:
    """Add a number to each row and each column, so that the positive part of each sums to `total`.

    The excess of those ``2 n`` sums is the gradient, in the shifts, of a convex function. Newton's
    method minimizes it.
    """
    n = len(matrix)
    excess = _excess_of_sums(matrix, total)
    for _ in range(MAX_NEWTON_STEPS):
        error = np.abs(excess).max() / total
        if error <= 1e-13:
            return matrix

        support = (matrix > 0).astype(np.float64)
        row_counts = np.diag(support.sum(axis=1))
        column_counts = np.diag(support.sum(axis=0))
        hessian = np.block([[row_counts, support], [support.T, column_counts]])
        damping = 0.1 * min(error, 1) + 1e-10  # The Hessian itself is singular.
        shifts = -np.linalg.solve(hessian + damping * np.eye(2 * n), excess)

        for _ in range(MAX_HALVINGS):
            shifted = matrix + shifts[:n, None] + shifts[n:]
            excess = _excess_of_sums(shifted, total)
            is_short_of_minimum = excess @ shifts <= 0
            if is_short_of_minimum or np.abs(excess).max() <= error * total / 2:
                break
            shifts /= 2
        matrix = shifted
    raise DegeneratePoint("Newton's method did not converge")


def _excess_of_sums(matrix: np.ndarray, total: float) -> np.ndarray:
    """The row sums and then the column sums of the positive part of `matrix`, minus `total`."""
    positive = np.maximum(matrix, 0)
    return np.concatenate([positive.sum(axis=1), positive.sum(axis=0)]) - total
