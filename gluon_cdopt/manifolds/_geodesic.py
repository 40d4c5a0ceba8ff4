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
from .base import Manifold

# Under a root, this keeps the gradient finite at zero. A power of four, so that its own root is exact.
TINY = 2.0**-100


def row_squares(X: Tensor) -> Tensor:
    return X.square().sum(axis=-1, keepdims=True)


def shortened(step: NDArray, limit: Any) -> NDArray:
    """Each row of `step`, cut to the length `limit`. A length that overflows gives NaN, not zero."""
    lengths = row_squares(step).sqrt()
    return step * (1 / mx.nd.maximum(lengths / limit, 1) + 0 * lengths)


class HyperbolicSpace(Manifold):
    """Each row is a point in the space of curvature ``-curvature``."""

    tall = False
    block_axes = 1

    def __init__(self, var_shape: Any, curvature: float = 1) -> None:
        super().__init__(var_shape)
        self.curvature = _checks.number("curvature (its size, without the minus sign)", curvature)
        self._radius = 1 / math.sqrt(self.curvature)

    def _in_unit_ball(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row as a point `p` of the unit Poincare ball, and ``1 / sqrt(1 - |p|^2)``."""
        raise NotImplementedError

    def dist(self, x: Any, y: Any) -> Any:
        """The geodesic distance between points along the last axis, which it removes.

        It is differentiable and hybridizable, and at ``x = y`` its gradient is zero.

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
