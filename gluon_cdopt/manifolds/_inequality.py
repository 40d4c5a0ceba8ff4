"""What the sets given by inequalities share. Their `A` removes only equalities; projecting does the rest."""

from __future__ import annotations

import numpy as np
import scipy.linalg

from .._arrays import Tensor, operators, stop_gradient
from .base import DegeneratePoint, Manifold, in_numpy

# A step longer than this many times the point's norm would only cost its projection time and digits.
LONGEST_PROJECTED_STEP = 10


class InequalitySet(Manifold):
    """A set that is restored by projection. A subclass writes `_bring_inside`."""

    tall = False
    block_axes = 2
    any_batch = True
    has_inequalities = True

    def _bring_inside(self, blocks: np.ndarray) -> None:
        """Project, in place, each of a batch of finite blocks that is out by more than rounding."""
        raise NotImplementedError

    def _blocks(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *self.var_shape[-self.block_axes :])

    @in_numpy
    def restore(self, X: np.ndarray, tolerance: float) -> np.ndarray | None:
        # It spends none of the tolerance, since a probability or an eigenvalue of -1e-4 has no logarithm.
        largest = np.linalg.norm(X.reshape(self.members, -1), axis=1).max()
        if not np.finfo(X.dtype).eps * largest <= tolerance:
            return None
        try:
            self._bring_inside(self._blocks(X))
        except DegeneratePoint:
            return None
        return X


class PositiveSet(InequalitySet):
    """A convex set on whose boundary a logarithm is infinite, so that a step goes at most half way there."""

    @in_numpy
    def cap_step(self, old: np.ndarray, new: np.ndarray, fraction: float) -> np.ndarray:
        """Project onto the set as shrunk by half toward `old`, and only then cut the step to `fraction`.

        A cut before the projection would be spent on the part of the step that the projection removes.
        """
        twice = 2 * super().cap_step(old, new, max(fraction, LONGEST_PROJECTED_STEP)) - old
        if np.isfinite(twice).all():
            self._bring_inside(self._blocks(twice))
        return super().cap_step(old, (old + twice) / 2, fraction)


def is_definite(matrices: np.ndarray) -> np.ndarray:
    """Whether each of a batch of finite symmetric matrices has a Cholesky factor. Overwrites them."""
    (cholesky,) = scipy.linalg.get_lapack_funcs(("potrf",), (matrices,))
    return np.array([not cholesky(m.T, lower=True, clean=False, overwrite_a=True)[1] for m in matrices])


def decomposable(X: Tensor) -> Tensor:
    """`X` without a gradient, and with zeros for NaN and infinity, on which LAPACK would fail.

    MXNet's gradients of decompositions are wrong at repeated values. A Rayleigh quotient with fixed
    vectors has the eigenvalue's own gradient, and brings any NaN back.
    """
    F, fixed = operators(X), stop_gradient(X)
    return F.where(fixed * 0 == 0, fixed, F.zeros_like(fixed))
