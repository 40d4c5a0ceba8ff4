"""What the sets that are defined by inequalities share.

No smooth `A` can dissolve an inequality. So the `A` of such a set deals only with its equalities, if it
has any, and the trainer projects the weight back into the set after each step.
"""

from __future__ import annotations

import numpy as np
import scipy.linalg

from .._arrays import Tensor, operators, stop_gradient
from .base import DegeneratePoint, Manifold, in_numpy

# A step is cut to this many times the point's norm before it is projected. A longer one would
# only make the projection slower and less accurate.
LONGEST_PROJECTED_STEP = 10


class InequalitySet(Manifold):
    """A set whose `restore` is a projection. A subclass writes `_project_in_place`."""

    tall = False
    block_axes = 2
    any_batch = True
    has_inequalities = True

    def _project_in_place(self, blocks: np.ndarray) -> None:
        """Project those of a batch of finite blocks that are outside the set by more than rounding."""
        raise NotImplementedError

    def _blocks(self, values: np.ndarray) -> np.ndarray:
        """`values` as a batch of blocks, with one leading axis."""
        return values.reshape(-1, *self.var_shape[-self.block_axes :])

    @in_numpy
    def restore(self, X: np.ndarray, tolerance: float) -> np.ndarray | None:
        largest_norm = np.linalg.norm(X.reshape(self.members, -1), axis=1).max()
        rounding = np.finfo(X.dtype).eps * largest_norm
        if not rounding <= tolerance:  # Also if X is not finite.
            return None
        # Even a point within tolerance is projected: a probability of -1e-4 has no logarithm.
        try:
            self._project_in_place(self._blocks(X))
        except DegeneratePoint:
            return None
        return X


class PositiveSet(InequalitySet):
    """A convex set of probabilities, or of positive definite matrices.

    A loss often takes their logarithm, which is infinite on the boundary. So one step goes at most
    half way to the boundary.
    """

    @in_numpy
    def cap_step(self, old: np.ndarray, new: np.ndarray, fraction: float) -> np.ndarray:
        """Double the step, project its end, and go half way there. Only then cut the step to `fraction`.

        If the cut came first, the part of the step that the projection removes would use up the allowance.
        """
        new = super().cap_step(old, new, max(fraction, LONGEST_PROJECTED_STEP))
        doubled = 2 * new - old
        if np.isfinite(doubled).all():
            self._project_in_place(self._blocks(doubled))
        half_way = (old + doubled) / 2
        return super().cap_step(old, half_way, fraction)


def is_definite(matrices: np.ndarray) -> np.ndarray:
    """Whether each of a batch of finite symmetric matrices has a Cholesky factor. Overwrites them."""
    (cholesky,) = scipy.linalg.get_lapack_funcs(("potrf",), (matrices,))
    has_factor = []
    for matrix in matrices:
        # The transpose is the same matrix in Fortran's order, which LAPACK takes without a copy.
        _, error_code = cholesky(matrix.T, lower=True, clean=False, overwrite_a=True)
        has_factor.append(error_code == 0)
    return np.array(has_factor)


def decomposable(X: Tensor) -> Tensor:
    """`X` made safe for an eigendecomposition or an SVD: no gradient, and zeros for NaN and infinity.

    LAPACK fails on values that are not finite, and MXNet's gradients of decompositions are wrong at
    repeated eigenvalues. So callers take only the vectors `v` from the decomposition, and compute each
    eigenvalue as ``v' X v``. That has the right gradient, and is NaN if `X` holds one.
    """
    F = operators(X)
    values = stop_gradient(X)
    is_finite = values * 0 == 0
    return F.where(is_finite, values, F.zeros_like(values))
