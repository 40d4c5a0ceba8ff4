"""Distances, and moving along geodesics: the methods that a manifold with closed forms for them has."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .._arrays import (
    Tensor,
    as_float_array,
    as_floats,
    as_kind,
    is_numpy_kind,
    operators,
    stop_gradient,
)
from .base import Manifold

# Under a square root, this keeps the gradient finite at zero. It is a power of four, so its root is exact.
TINY = 2.0**-100


def row_sums(X: Tensor) -> Tensor:
    """The sum along the last axis, which stays with length one."""
    return X.sum(axis=-1, keepdims=True)


def row_squares(X: Tensor) -> Tensor:
    return row_sums(X.square())


def row_norms(X: Tensor) -> Tensor:
    """The norm of each row. It is never quite zero, so that a formula may divide by it."""
    return (row_squares(X) + TINY).sqrt()


def exact_row_norms(X: Tensor) -> Tensor:
    """The norm of each row. For a row of zeros, it is zero and so is its gradient."""
    return row_norms(X) - math.sqrt(TINY)


def scaled(rows: Tensor, factors: Tensor) -> Tensor:
    """Each row times its own factor."""
    return operators(rows).broadcast_mul(rows, factors)


def broadcast(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Both tensors at their common shape. Unlike `broadcast_like`, this lets their ranks differ."""
    F = operators(x)
    return F.broadcast_add(x, F.zeros_like(y)), F.broadcast_add(y, F.zeros_like(x))


def _with_last_axes(x: Symbol, lengths: tuple[int, ...]) -> Symbol:
    """`x`, in a graph that fails unless its last axes have these lengths."""
    # A slice fails if its axis is shorter, and the reshape if one is longer.
    template = stop_gradient(x)
    for axis, length in enumerate(lengths, start=-len(lengths)):
        template = template.slice_axis(axis=axis, begin=0, end=length)
    return mx.sym.reshape_like(x, template, name="points_must_have_the_manifolds_width")


class GeodesicManifold(Manifold):
    """A manifold with `dist`, `expmap` and `logmap`.

    A *point* is one block of the variable: a row, or a matrix. The public methods check and convert their
    arguments. A subclass writes `_dist`, `_expmap` and `_logmap`, on legacy arrays or symbols.
    """

    block_axes: int

    def dist(self, x: Any, y: Any) -> Any:
        """The length of the shortest geodesic between two points.

        It is differentiable and hybridizable, and at ``x = y`` its gradient is zero.

        Parameters
        ----------
        x, y : arrays or symbols, shape (..., p), or (..., n, n) for matrices
            Their leading axes broadcast. `p` or `n` is that of `var_shape`.

        Returns
        -------
        array or symbol, shape (...)
            A NumPy array if one was given and no MXNet array was. It is NaN for a point outside a
            `PoincareBall`, and for a matrix with a negative eigenvalue.

        Examples
        --------
        >>> from gluon_cdopt.manifolds import Oblique
        >>> np.degrees(Oblique(2).dist(np.array([1.0, 0.0]), [[0, 1], [-1, 0]])).round(6).tolist()
        [90.0, 180.0]
        """
        return self._evaluate("dist", self._dist, x, y, drop_last_axis=True)

    def expmap(self, x: Any, v: Any) -> Any:
        """The exponential map: where the geodesic that leaves `x` with velocity `v` is after unit time.

        It is differentiable, also at ``v = 0``, and hybridizable.

        Parameters
        ----------
        x : array or symbol, shape (..., p), or (..., n, n) for matrices
            Points.
        v : array or symbol, of a shape that broadcasts with that of `x`
            Tangent vectors at those points, in the same coordinates.

        Returns
        -------
        array or symbol, of the broadcast shape

        Examples
        --------
        >>> from gluon_cdopt.manifolds import Oblique
        >>> Oblique(2).expmap(np.array([1.0, 0.0]), [0, np.pi / 6]).round(3).tolist()
        [0.866, 0.5]
        """
        return self._evaluate("expmap", self._expmap, x, v)

    def logmap(self, x: Any, y: Any) -> Any:
        """The logarithmic map: the shortest tangent vector `v` at `x` for which ``expmap(x, v)`` is `y`.

        It is differentiable, also at ``x = y``, and hybridizable.

        Parameters
        ----------
        x, y : arrays or symbols, shape (..., p), or (..., n, n) for matrices
            Their leading axes broadcast.

        Returns
        -------
        array or symbol, of the broadcast shape
            In the coordinates of the points.

        Examples
        --------
        >>> from gluon_cdopt.manifolds import Oblique
        >>> Oblique(2).logmap(np.array([1.0, 0.0]), [0, 1]).round(4).tolist()
        [0.0, 1.5708]
        """
        return self._evaluate("logmap", self._logmap, x, y)

    def _dist(self, x: Tensor, y: Tensor) -> Tensor:
        """`dist`, with a last axis of length one."""
        raise NotImplementedError

    def _expmap(self, x: Tensor, v: Tensor) -> Tensor:
        raise NotImplementedError

    def _logmap(self, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def _evaluate(
        self, name: str, formula: Callable[..., Tensor], *arguments: Any, drop_last_axis: bool = False
    ) -> Any:
        """Apply `formula` to any kind of arrays, for the method `name`, and answer in the same kind."""
        inputs = self._as_legacy(name, arguments)
        if len(inputs) == 2:  # Broadcasting would hide a wrong width. A lone argument may have any.
            inputs = self._checked_pair(name, *inputs)
        result = formula(*inputs)
        tensors = [argument for argument in arguments if isinstance(argument, (NDArray, Symbol))]
        if tensors:
            result = as_kind(result, is_numpy_kind(tensors[0]))
        elif any(isinstance(argument, np.ndarray) for argument in arguments):
            result = result.asnumpy()
        else:
            result = as_kind(result, mx.npx.is_np_array())
        if not drop_last_axis:
            return result
        # This comes last, because only NumPy and mx.np have arrays with no axis.
        return result[..., 0] if isinstance(result, np.ndarray) else result.sum(axis=-1)

    def _as_legacy(self, name: str, arguments: tuple[Any, ...]) -> list[Tensor]:
        """Legacy symbols, or legacy arrays of one dtype on one context."""
        are_symbols = [isinstance(argument, Symbol) for argument in arguments]
        if all(are_symbols):
            return [as_floats(argument) for argument in arguments]
        if any(are_symbols):
            raise TypeError(
                f"{name} of {self!r} cannot mix a symbol with an array. In a hybridized block, "
                "hold a fixed point in a Constant or a parameter"
            )
        arrays = [as_float_array(f"an argument of {name}", argument) for argument in arguments]
        for array in arrays:
            if array.ndim == 0 or array.size == 0:
                raise ValueError(
                    f"{name} of {self!r} cannot take a scalar or an empty array, of shape {array.shape}"
                )
        dtype = np.result_type(*(array.dtype for array in arrays))
        given = [argument for argument in arguments if isinstance(argument, NDArray)]
        ctx = (given or arrays)[0].context
        return [array.astype(dtype, copy=False).as_in_context(ctx) for array in arrays]

    def _checked_pair(self, name: str, x: Tensor, y: Tensor) -> list[Tensor]:
        """`x` and `y`, if both hold points of the right shape and their leading axes broadcast."""
        point_shape = self.var_shape[-self.block_axes :]
        if isinstance(x, Symbol):
            return [_with_last_axes(x, point_shape), _with_last_axes(y, point_shape)]
        shapes = [x.shape, y.shape]
        hold_points = all(shape[-self.block_axes :] == point_shape for shape in shapes)
        can_broadcast = all(a == b or 1 in (a, b) for a, b in zip(reversed(x.shape), reversed(y.shape)))
        if not (hold_points and can_broadcast):
            wanted = ", ".join(map(str, point_shape))
            raise ValueError(f"{name} of {self!r} needs shapes (..., {wanted}) that broadcast, got {shapes}")
        return [x, y]
