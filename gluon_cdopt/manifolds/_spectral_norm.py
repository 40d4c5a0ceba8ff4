"""Clipping the singular values of a wide NumPy matrix `W` after a step, at less than the cost of its SVD.

There are three ways, cheapest first. A Cholesky factorization can show that nothing needs clipping.
Soft clipping shrinks the large singular values with one more. Exact clipping decomposes ``G = W W'``.
"""

from __future__ import annotations

import numpy as np
import scipy.linalg

# With up to this many rows, exact clipping costs less than the rest of a training step.
MAX_ROWS_TO_CLIP_EXACTLY = 64
# Soft clipping is tried for steps whose spectral norm is at most this share of the radius.
MAX_SOFT_STEP = 0.05
# Its result is used only if at least this share of the step survives, along the step's own direction.
MIN_PROGRESS = 0.01
POWER_ITERATIONS = 4


def clip_singular_values(old: np.ndarray, new: np.ndarray, radius: float, limit: float) -> bool:
    """If the step from `old` to `new` takes a singular value past `limit`, bring them all within `radius`.

    It overwrites `new`, and returns True. It returns False, and changes nothing, if `new` is not finite,
    or is so large that rounding in its Gram matrix would exceed the gap between `radius` and `limit`.
    """
    minus_gram = _minus_gram(new)
    rounding = -minus_gram.trace() * np.finfo(np.float64).eps
    if not rounding <= radius * (limit - radius) / 8:
        return False
    # Power iteration is cheaper, but would miss one value that rises out of many that equal the radius.
    if _shifted_cholesky(minus_gram, limit**2) is not None:
        return True

    if len(new) > MAX_ROWS_TO_CLIP_EXACTLY:
        correction = _soft_correction(old, new, minus_gram, radius)
        if correction is not None:
            new -= correction
            return True
    new[:] = _clipped_exactly(new, radius)
    return True


def _minus_gram(matrix: np.ndarray) -> np.ndarray:
    """The lower triangle of ``-G``. BLAS is given whichever orientation it can read without a copy."""
    syrk = scipy.linalg.get_blas_funcs("syrk", (matrix,))
    if matrix.flags.f_contiguous:
        return syrk(-1, matrix, trans=False, lower=True)
    return syrk(-1, matrix.T, trans=True, lower=True)


def _shifted_cholesky(minus_gram: np.ndarray, shift: float) -> np.ndarray | None:
    """The Cholesky factor of ``shift I - G``. There is none if a squared singular value reaches `shift`."""
    shifted = minus_gram.copy(order="F")
    diagonal = np.einsum("ii->i", shifted)  # A view that can be written to.
    diagonal += shift
    potrf = scipy.linalg.get_lapack_funcs("potrf", (shifted,))
    factor, error_code = potrf(shifted, lower=True, clean=False, overwrite_a=True)
    return None if error_code else factor


def _clipped_exactly(matrix: np.ndarray, radius: float) -> np.ndarray:
    """The projection in float64, from only those eigenvectors of `G` whose values are too large."""
    precise = matrix.astype(np.float64)
    squares, vectors = scipy.linalg.eigh(precise @ precise.T, subset_by_value=(radius**2, np.inf))
    excess_shares = 1 - radius / np.sqrt(squares)
    return precise - (vectors * excess_shares) @ (vectors.T @ precise)


def _soft_correction(
    old: np.ndarray, new: np.ndarray, minus_gram: np.ndarray, radius: float
) -> np.ndarray | None:
    """What to subtract from `new` to bring it within `radius`, at a fifth of a decomposition's cost.

    The correction is ``strength (pole I - G)^-1 W``. It turns each singular value ``s`` into
    ``s (1 - strength / (pole - s^2))``, which with the strength below never exceeds the radius. The pole
    is put one step's length beyond the radius. Values near the radius then end within a step of their
    projection, and the others move by about the step's square.

    Returns None if the step is too long for this, or if the correction would cancel nearly all of it.
    The caller then clips exactly. The second case always holds at an optimum on the boundary, so the
    approximation cannot move an optimum.
    """
    step = new - old
    pole = (radius + _estimate_spectral_norm(step)) ** 2
    if not radius**2 < pole <= (radius * (1 + MAX_SOFT_STEP)) ** 2:
        return None
    factor = _shifted_cholesky(minus_gram, pole)
    if factor is None:
        return None

    strength = (pole - radius**2) ** 2 / (8 * radius**2)
    trsm = scipy.linalg.get_blas_funcs("trsm", (new,))
    half_solved = trsm(strength, factor, new.T, side=1, lower=True, trans_a=True)
    correction = trsm(1, factor, half_solved, side=1, lower=True, overwrite_b=True).T

    # A singular value right next to the pole would overshoot zero, and could end beyond the radius again.
    if not np.vdot(correction, correction) < radius**2:
        return None
    if not np.vdot(correction, step) < (1 - MIN_PROGRESS) * np.vdot(step, step):
        return None
    return correction


def _estimate_spectral_norm(step: np.ndarray) -> float:
    """A rough estimate by power iteration. A poor one only makes the caller clip exactly."""
    # The start is irregular but fixed, so that all the workers of a cluster agree.
    vector = np.cos(np.arange(len(step), dtype=step.dtype) ** 2)
    for _ in range(POWER_ITERATIONS):
        unit = vector / (np.linalg.norm(vector) or 1)
        vector = step @ (unit @ step)
    return float(np.linalg.norm(vector)) ** 0.5
