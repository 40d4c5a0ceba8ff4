"""Bounding and clipping the singular values of a wide NumPy matrix, for less than its SVD."""

from __future__ import annotations

import functools
import math

import numpy as np
import scipy.linalg

from ._inequality import is_definite

# From this many rows, the products with a vector cost less than the Gram matrix.
MIN_ROWS_TO_PROBE = 257
# With 4,096 rows, a random vector holds less than 1 / MIN_ODDS of a given one once in 10^8.
MIN_ODDS = 5e9
# Slower than this, the Gram matrix answers sooner. It is reached at about 0.96 of the limit.
MIN_GROWTH = 1.7


def clipped(matrix: np.ndarray, limit: float, target: float) -> np.ndarray | None:
    """`matrix` itself if its norm is under `limit`, or else with its singular values clipped at `target`.

    None if it is not finite, or so large that its Gram matrix lacks the digits for that.
    """
    if len(matrix) >= MIN_ROWS_TO_PROBE and _is_well_under(matrix, limit):
        return matrix
    syrk = scipy.linalg.get_blas_funcs("syrk", (matrix,))
    gram = (
        syrk(1, matrix, lower=True) if matrix.flags.f_contiguous else syrk(1, matrix.T, trans=1, lower=True)
    )
    if not gram.diagonal().max() <= 4 * limit**2:
        return None
    # Power iterations would miss one singular value that rises out of the many that rest on the radius.
    room = -gram
    np.einsum("ii->i", room)[:] += limit**2
    if is_definite(room.T[None])[0]:
        return matrix
    squares, vectors = scipy.linalg.eigh(gram, subset_by_value=(target**2, np.inf), check_finite=False)
    if squares.max(initial=0) > 4 * limit**2:
        return None
    return matrix - (vectors * (1 - target / np.sqrt(squares))) @ (vectors.T @ matrix)


@functools.lru_cache(maxsize=64)
def _probe(length: int) -> np.ndarray:
    # A fixed seed: every worker, and a resumed run, must decide alike.
    vector = np.random.RandomState(0).standard_normal(length)
    return vector / np.linalg.norm(vector)


def _is_well_under(matrix: np.ndarray, limit: float) -> bool:
    """Whether a few Lanczos steps rule out a singular value of `limit` or more.

    Each unit vector is a polynomial of the Gram matrix times the first, so the polynomial's `value` at
    ``limit**2`` bounds how much of such a singular vector the first can hold.
    """
    vector = previous = _probe(len(matrix)).astype(matrix.dtype)
    value, earlier, beta = 1.0, 0.0, 0.0
    while value < MIN_ODDS:
        image = matrix @ (vector @ matrix) - beta * previous
        alpha = float(image @ vector)
        image -= alpha * vector
        scaled = (limit**2 - alpha) * value - beta * earlier
        beta = math.sqrt(image @ image)
        if not scaled > MIN_GROWTH * beta * value:
            return False
        if not beta:
            break
        previous, vector, earlier, value = vector, image / beta, value, scaled / beta
    return True
