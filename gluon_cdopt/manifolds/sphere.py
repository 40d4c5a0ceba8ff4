"""Unit norm, of a whole tensor or of each row."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import _kernels
from .._arrays import Tensor, operators, stop_gradient
from .._kernels import scale_columns, scale_rows, squared_norm, squared_norms
from ._geodesic import (
    GeodesicManifold,
    broadcast,
    exact_row_norms,
    row_norms,
    row_squares,
    row_sums,
    scaled,
)
from .base import DegeneratePoint, Fold, Manifold, in_numpy, row_products

# `logmap` is NaN if rounding has turned its direction out of the tangent space by more than half this angle.
MAX_SKEW = 0.002


class UnitBlocks(Manifold):
    """Each block of the variable has norm one. A block is the whole variable, or one of its rows."""

    tall = False
    any_batch = True
    has_constant_norm = True

    @property
    def _is_one_block(self) -> bool:
        return self.block_size == math.prod(self.var_shape)

    def C(self, X: Tensor) -> Tensor:
        leading = self.var_shape[: -self.block_axes] if self.block_axes else ()
        return (self._squares(X) - 1).reshape((*leading, 1))

    def A(self, X: Tensor) -> Tensor:
        factors = self._factors(X)
        if self._is_one_block:
            return operators(X).dot(factors, X.reshape((1, -1))).reshape(self.var_shape)
        return scale_rows(X, factors, self.block_size).reshape(self.var_shape)

    def _squares(self, X: Tensor) -> Tensor:
        """The squared norm of each block, with shape ``(blocks, 1)``."""
        if self._is_one_block:
            return squared_norm(X, self.block_size)
        return squared_norms(X, self.block_size)

    def _factors(self, X: Tensor) -> Tensor:
        """What `A` multiplies each block by, with shape ``(blocks, 1)``."""
        return 2 / (1 + self._squares(X))

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray:
        blocks = values.reshape(-1, self.block_size)
        largest = np.abs(blocks).max(axis=1, keepdims=True)
        if not largest.all():
            cause = "it is zero" if self._is_one_block else f"row {largest.argmin()} is zero"
            raise DegeneratePoint(cause, largest == 0)
        blocks = blocks / largest  # So that the squares neither overflow nor vanish.
        return (blocks / np.linalg.norm(blocks, axis=1, keepdims=True)).reshape(values.shape)

    def fold(self, X: Tensor, rows: int, axis: int | None) -> Fold | None:
        """`A` only scales each block, so a layer can scale its outputs and leave the weight as it is."""
        if axis != 0 and not self._is_one_block:
            return None
        outputs = min(self.var_shape) if axis is None else self.var_shape[axis]
        entries_to_scale = {"weight": math.prod(self.var_shape), "scaled": rows * outputs}
        if _kernels.cheapest(entries_to_scale) == "weight":
            return None
        factors = self._factors(X).reshape((1, -1))
        return lambda activations: scale_columns(activations, factors, (rows, outputs))

    @in_numpy
    def restore(self, X: Any, tolerance: float) -> Any:
        blocks = X.reshape(-1, self.block_size)
        rounding = 2 * np.finfo(X.dtype).eps * math.sqrt(len(blocks) / self.members)
        if rounding > tolerance:
            return super().restore(X, tolerance)  # The formulas below ignore rounding; that one measures it.
        if self.block_size > _kernels.LONGEST_ACCURATE_VECTOR:
            squares = np.einsum("ij,ij->i", blocks, blocks, dtype=np.float64).reshape(self.members, -1)
        else:
            squares = row_products(blocks, blocks).reshape(self.members, -1)
        if not 1e-6 < squares.min() <= squares.max() < 1e6:
            return None  # A block is nearly zero, huge or not finite.
        # For each block, `drift` is both the squared distance that A moves it, relative to its norm, and
        # the size of the residual C that is left after A. The tolerance limits each, over a whole member.
        drift = np.square((squares - 1) / (squares + 1))
        a_moves_it_far = row_products(drift, squares) > tolerance**2 * squares.sum(axis=1, keepdims=True)
        a_leaves_it_off = row_products(drift, drift) > tolerance**2
        needs_projecting = a_moves_it_far | a_leaves_it_off
        if needs_projecting.any():
            factors = np.where(needs_projecting, 1 / np.sqrt(squares), 1)
            blocks *= factors.reshape(-1, 1).astype(X.dtype)
        return blocks.reshape(X.shape)


class Sphere(UnitBlocks):
    """Tensors of norm one: ``C(X) = sum(X * X) - 1`` and ``A(X) = 2 X / (1 + sum(X * X))``.

    Parameters
    ----------
    var_shape : tuple of int
        Any shape. `C` has shape ``(1,)``.

    Examples
    --------
    >>> Sphere((2,)).project(np.array([3.0, 4.0]))
    array([0.6, 0.8])
    """


class Oblique(UnitBlocks, GeodesicManifold):
    """Rows of norm one: the formulas of `Sphere`, along the last axis.

    `dist`, `expmap` and `logmap` follow great circles, so a distance is an angle in radians. They read only
    the direction of a point, and only the part of a vector that is tangent there. A row of zeros has no
    direction and gives NaN, as does `logmap` between opposite points.

    Parameters
    ----------
    var_shape : tuple of int
        ``(..., p)``. `C` has shape ``(..., 1)``.

    Examples
    --------
    >>> Oblique((2, 2)).project(np.array([[3.0, 4.0], [0.0, 2.0]])).tolist()
    [[0.6, 0.8], [0.0, 1.0]]
    """

    block_axes = 1

    def _dist(self, x: Tensor, y: Tensor) -> Tensor:
        # The two chords are twice the sine and the cosine of half the angle. Unlike the arccosine of a
        # product, they keep their digits when the points are close or opposite.
        F = operators(x)
        x, y = _directions(x), _directions(y)
        return 2 * F.arctan(exact_row_norms(F.broadcast_sub(y, x)) / row_norms(F.broadcast_add(y, x)))

    def _expmap(self, x: Tensor, v: Tensor) -> Tensor:
        x, v = broadcast(_directions(x), v)
        tangent = v - scaled(x, row_sums(x * v))
        angles = row_norms(tangent)
        return _directions(scaled(x, angles.cos()) + scaled(tangent, angles.sin() / angles))

    def _logmap(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = broadcast(_directions(x), _directions(y))
        difference = y - x
        total = y + x
        chord = row_norms(difference)
        opposite_chord = row_squares(total).sqrt()
        # The chords are perpendicular. If rounding alone gives one its direction, the result is NaN: 0 / 0.
        skew = row_sums(difference * total).abs()
        has_direction = stop_gradient(skew < MAX_SKEW * opposite_chord)
        ratio = chord / opposite_chord * (has_direction / has_direction)
        half_angles = ratio.arctan()
        # The angle, times the unit vector (y - cos(angle) x) / sin(angle) as the chords give it.
        return scaled(difference, half_angles / ratio) + scaled(total, half_angles * ratio)


def _directions(X: Tensor) -> Tensor:
    return scaled(X, row_squares(X).rsqrt())
