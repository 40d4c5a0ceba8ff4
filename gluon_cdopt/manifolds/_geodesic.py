"""What the two models of hyperbolic space share."""

from __future__ import annotations

import math
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .. import _checks
from .._arrays import Tensor, as_float_array, as_kind, is_numpy_kind, legacy, operators
from .base import Manifold, in_numpy, row_products

# Under a root, this keeps the gradient finite at zero. A power of four, so that its own root is exact.
TINY = 2.0**-100


def row_squares(X: Tensor) -> Tensor:
    return X.square().sum(axis=-1, keepdims=True)


class HyperbolicSpace(Manifold):
    """Each row is a point in the space of curvature ``-curvature``.

    The optimizer works in an orthonormal frame at each point: it is given the gradient in that frame, and
    its step is read in it. SGD is then Riemannian SGD, and every optimizer's step is a geodesic length.
    """

    tall = False
    block_axes = 1
    has_own_metric = True
    one_rate_per_block = True

    def __init__(self, var_shape: Any, curvature: float = 1) -> None:
        super().__init__(var_shape)
        self.curvature = _checks.number("curvature (its size, without the minus sign)", curvature)
        self._radius = 1 / math.sqrt(self.curvature)

    def _in_unit_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row as a point `p` of the unit Poincare ball, and ``1 / sqrt(1 - |p|^2)``."""
        raise NotImplementedError

    def _move(self, points: np.ndarray, steps: np.ndarray, limit: float) -> None:
        """Overwrite each row of `steps` with the end of its geodesic, which is cut to `limit` radii."""
        raise NotImplementedError

    def _lengths(self, steps: np.ndarray, limit: float) -> tuple[np.ndarray, np.ndarray]:
        """The norm of each row of `steps`, never zero, and the radii that it may travel."""
        norms = np.sqrt(row_products(steps, steps) + TINY)
        if not np.isfinite(norms).all():  # The squares may have overflowed.
            norms = np.hypot.reduce(steps, axis=1, keepdims=True, initial=TINY)
        return norms, np.minimum(norms / self._radius, limit)

    @in_numpy
    def cap_step(self, old: np.ndarray, new: np.ndarray, fraction: float) -> np.ndarray:
        """Follow the geodesic that each row's step starts, for at most ``2 * fraction`` radii."""
        points, steps = old.reshape(-1, old.shape[-1]), new.reshape(-1, old.shape[-1])
        steps -= points
        self._move(points, steps, 2 * fraction)
        return steps.reshape(old.shape)

    def dist(self, x: Any, y: Any) -> Any:
        """The geodesic distance between points along the last axis, which it removes.

        It is differentiable and hybridizable, and at ``x = y`` its gradient is zero. A point that is not
        inside a `PoincareBall` has no distance: the result is NaN, or infinite on the rim itself.

        Parameters
        ----------
        x, y : arrays or symbols, shape (..., p)
            Their leading axes broadcast, and `p` is that of `var_shape`.

        Returns
        -------
        array or symbol, shape (...)
            Of the kind of the arguments: NumPy only if neither is an MXNet array.
        """
        tensors = [point for point in (x, y) if isinstance(point, (NDArray, Symbol))]
        points = (
            legacy([x, y]) if any(isinstance(t, Symbol) for t in tensors) else self._arrays(x, y, tensors)
        )
        F = operators(points[0])
        # This form subtracts no large numbers, and avoids the infinite slope of arccosh at 1.
        (p, p_factor), (q, q_factor) = map(self._in_unit_ball, points)
        gap = (row_squares(F.broadcast_sub(p, q)) + TINY).sqrt() - math.sqrt(TINY)
        result = 2 * self._radius * F.arcsinh(gap * F.broadcast_mul(p_factor, q_factor))
        if not tensors and (isinstance(x, np.ndarray) or isinstance(y, np.ndarray)):
            return result.asnumpy()[..., 0]
        return as_kind(result, is_numpy_kind(tensors[0]) if tensors else mx.npx.is_np_array()).sum(axis=-1)

    def _arrays(self, x: Any, y: Any, tensors: list[NDArray]) -> list[NDArray]:
        points, width = [as_float_array("x", x), as_float_array("y", y)], self.var_shape[-1]
        shapes = [point.shape for point in points]
        leading = zip(shapes[0][::-1], shapes[1][::-1])
        if any(s[-1:] != (width,) for s in shapes) or any(a != b and 1 not in (a, b) for a, b in leading):
            raise ValueError(f"dist of {self!r} needs shapes (..., {width}) that broadcast, got {shapes}")
        dtype = np.result_type(*(point.dtype for point in points))
        ctx = (tensors or points)[0].context
        return [point.astype(dtype, copy=False).as_in_context(ctx) for point in points]
