"""Bringing a point that may lie anywhere within tolerance of its manifold."""

from __future__ import annotations

import math

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from .._host import editing, on_host
from .._kernels import norm
from ..errors import InfeasibleWeightError
from .base import MAX_CORRECTION, Manifold


class RoundingError(InfeasibleWeightError):
    """Even the projection breaks the tolerance."""


def project_if_needed(manifold: Manifold, values: NDArray, tolerance: float) -> NDArray:
    """`values` itself if it is within `tolerance`, and otherwise a point that is.

    Near the manifold, that point comes from the cheap `Manifold.restore`. Farther off, it is the projection.

    Raises
    ------
    InfeasibleWeightError
        If it has no projection, or rounding keeps that outside the tolerance.
    """
    with mx.autograd.pause(), np.errstate(all="ignore"):
        point = _try_restore(manifold, values, tolerance)
        if point is None:
            point = _project_and_verify(manifold, values, tolerance)
    return point


def _try_restore(manifold: Manifold, values: NDArray, tolerance: float) -> NDArray | None:
    """The result of the cheap `Manifold.restore`, or None if that fails or moves the point far."""
    start = values.asnumpy()  # MXNet cannot copy a view of an array in MKLDNN's format.
    point = mx.nd.empty(values.shape, values.context, values.dtype)
    with editing(point) as X:
        X[...] = start
        end = manifold.restore(X, tolerance)
        if end is None:
            return None
        if end is not X:
            X[...] = end
        if np.array_equal(X, start):
            return values
        move = np.subtract(start, X, out=start)
        is_near = np.vdot(move, move) <= MAX_CORRECTION**2 * np.vdot(X, X)
    return point if is_near else None


def _project_and_verify(manifold: Manifold, X: NDArray, tolerance: float) -> NDArray:
    def violation(point: NDArray) -> float:
        return math.sqrt(on_host([manifold.squared_violations(point)])[0].max())

    point = manifold.project(X)
    # A boundary has no tolerance: a probability of -1e-4 has no logarithm.
    allowed = 0 if manifold.has_inequalities else tolerance * norm(X)
    if norm(point - X) <= allowed and violation(manifold.A(X)) <= tolerance:
        return X
    remaining = violation(manifold.A(point))
    if remaining <= tolerance:
        return point
    raise RoundingError(
        f"rounding alone leaves ||C|| = {remaining:.3g} on {manifold!r}, above the tolerance "
        f"{tolerance:.3g}. Raise the tolerance, or use float64",
        remaining,
    )
