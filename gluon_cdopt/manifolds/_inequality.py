"""What the sets given by inequalities share. Their `A` removes only equalities; projecting does the rest."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.linalg
from mxnet.ndarray import NDArray

from .._arrays import Tensor, from_numpy, operators, stop_gradient
from .._reads import Task
from .base import Manifold


def project_outsiders(
    manifold: Manifold,
    X: NDArray,
    tolerance: float,
    contains: Callable[[np.ndarray], np.ndarray],
    nearest: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Task:
    """A `restore` that projects each block which `contains` rejects. Both functions take a batch of blocks.

    It spends none of the tolerance, since a probability or an eigenvalue of -1e-4 has no logarithm.
    `contains` must pass a rounded projection, or resuming would move the weight.
    """
    (values,) = yield [X]
    largest = np.linalg.norm(values.reshape(manifold.members, -1).astype(np.float64), axis=1).max()
    if not np.finfo(values.dtype).eps * largest <= tolerance:
        return None
    blocks = values.reshape(-1, *manifold.var_shape[-(manifold.block_axes or 0) :]).copy()
    outside = ~contains(blocks)
    if not outside.any():
        return X
    if nearest is None:
        blocks[outside] = manifold.closed_form_projection(blocks[outside].astype(np.float64))
    else:
        blocks[outside] = nearest(blocks[outside])
    return from_numpy(blocks.reshape(X.shape), ctx=X.context)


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
