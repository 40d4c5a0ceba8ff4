"""Bringing the singular values of a wide NumPy matrix under a radius, for less than its SVD."""

from __future__ import annotations

import numpy as np
import scipy.linalg

# Up to this many singular values, a decomposition costs less than the rest of a training step.
MAX_CHEAP_SIZE = 64
# Soft clipping is for steps up to this share of the radius,
MAX_SOFT_STEP = 0.05
# of which at least this share is left afterward, along the step's own direction.
MIN_PROGRESS = 0.01


def clip(old: np.ndarray, new: np.ndarray, radius: float, limit: float) -> bool:
    """If the step from `old` to `new` takes a singular value past `limit`, bring all under `radius`.

    It works in place. False, with nothing changed, if `new` is not finite or too large for its Gram matrix.
    """
    syrk = scipy.linalg.get_blas_funcs("syrk", (new,))
    is_by_rows = not new.flags.f_contiguous
    minus_gram = syrk(-1, new.T if is_by_rows else new, trans=is_by_rows, lower=True)
    if not -minus_gram.trace() * np.finfo(np.float64).eps <= radius * (limit - radius) / 8:
        return False
    # Power iterations would miss one singular value that rises out of the many that rest on the radius.
    if _factor(minus_gram, limit**2) is not None:
        return True
    if len(new) <= MAX_CHEAP_SIZE or not _clip_softly(old, new, minus_gram, radius):
        wide = new.astype(np.float64)
        squares, vectors = scipy.linalg.eigh(wide @ wide.T, subset_by_value=(radius**2, np.inf))
        new[:] = wide - (vectors * (1 - radius / np.sqrt(squares))) @ (vectors.T @ wide)
    return True


def _factor(minus_gram: np.ndarray, square: float) -> np.ndarray | None:
    """The Cholesky factor of ``square I - G``, which exists if every squared singular value is less."""
    room = minus_gram.copy(order="F")
    np.einsum("ii->i", room)[:] += square
    potrf = scipy.linalg.get_lapack_funcs("potrf", (room,))
    factor, failed = potrf(room, lower=True, clean=False, overwrite_a=True)
    return None if failed else factor


def _clip_softly(old: np.ndarray, new: np.ndarray, minus_gram: np.ndarray, radius: float) -> bool:
    """Send each singular value ``s`` to ``s (1 - a / (b - s^2))``, for a fifth of a decomposition's cost.

    With ``a = (b - r^2)^2 / (8 r^2)`` that never passes the radius ``r``. The pole ``b`` lies one step
    beyond it, so values near it end within a step of their projection, and others move by the step's square.
    It declines unless the step keeps some progress. None can at an optimum, which so stays exactly.
    """
    step = new - old
    pole = (radius + _spectral_length(step)) ** 2
    if not radius**2 < pole <= (radius * (1 + MAX_SOFT_STEP)) ** 2:
        return False
    if (factor := _factor(minus_gram, pole)) is None:
        return False
    trsm = scipy.linalg.get_blas_funcs("trsm", (new,))
    half = trsm((pole - radius**2) ** 2 / (8 * radius**2), factor, new.T, side=1, lower=True, trans_a=True)
    excess = trsm(1, factor, half, side=1, lower=True, overwrite_b=True).T
    # A value next to the pole would be thrown out on the other side.
    if not (
        np.vdot(excess, excess) < radius**2
        and np.vdot(excess, step) < (1 - MIN_PROGRESS) * np.vdot(step, step)
    ):
        return False
    new -= excess
    return True


def _spectral_length(step: np.ndarray) -> float:
    """A rough estimate, from a fixed start so that all workers agree. Only speed depends on it."""
    vector = np.cos(np.arange(len(step), dtype=step.dtype) ** 2)
    for _ in range(4):
        vector = step @ (vector / (np.linalg.norm(vector) or 1) @ step)
    return float(np.linalg.norm(vector)) ** 0.5
