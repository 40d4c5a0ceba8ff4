"""The base class of every manifold."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .. import _checks, _ops
from .._ops import Tensor, norm
from ..errors import InfeasibleWeightError
from . import _numerical

MAX_RESTORING_PASSES = 12


class DegeneratePoint(Exception):
    """Raised by a closed-form projection; `Manifold.project` reports it with the violation."""


def _on_variables(method: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Any], Any]:
    @functools.wraps(method)
    def in_either_dialect(self: Any, X: Tensor) -> Tensor:
        try:
            return _ops.legacy(method(self, X))
        except TypeError:
            if not mx.npx.is_np_array():
                raise
            # A subclass written with mx.np functions, which refuse legacy arrays.
            return _ops.legacy(method(self, X.as_np_ndarray()))

    return _ops.any_array(in_either_dialect, "var_shape")


class Manifold:
    """The set ``{X : C(X) = 0}``, with a map `A` that dissolves the constraint.

    A subclass writes `C`. That is enough to initialize, project and train in eager mode, for
    variables of up to 4,096 entries with up to 1,024 constraints. Writing `A` too lifts the limit,
    and makes the manifold fast and hybridizable. Both methods are handed a legacy `NDArray` or
    `Symbol` (see `operators`), and their result is converted back to the caller's kind of array.

    Parameters
    ----------
    var_shape : tuple of int
        The shape of the variable `X`.

    Attributes
    ----------
    var_shape : tuple of int
    tall : bool or None
        Class attribute: whether a default layout should transpose a wide weight for this manifold.
        None, the default, transposes it only when the wide shape has no feasible point.

    Examples
    --------
    >>> class SumsToOne(Manifold):
    ...     def C(self, X):
    ...         return X.sum() - 1
    >>> SumsToOne((4,)).project(np.array([1.0, 1.0, 1.0, 2.0])).round(6) + 0
    array([0., 0., 0., 1.])
    """

    tall: bool | None = None
    has_inequalities = False
    # How many equal runs of the variable are constrained, and so capped, independently.
    _blocks = 1

    def __init_subclass__(cls) -> None:
        for name in ("C", "A", "project"):
            if name in vars(cls):
                setattr(cls, name, _on_variables(vars(cls)[name]))

    def __init__(self, var_shape: Any) -> None:
        self.var_shape = _checks.shape("var_shape", var_shape)
        if type(self).C is Manifold.C:
            raise TypeError(f"{type(self).__name__} has no constraint: subclass Manifold and write C(X)")
        if type(self).A is Manifold.A:
            entries = math.prod(self.var_shape)
            _numerical.require_small(f"The variable of {self!r}", entries, _numerical.MAX_VARIABLES)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.var_shape})"

    def C(self, X: Tensor) -> Tensor:
        """The constraint's residual at `X` (shape `var_shape`): zero exactly on the manifold."""
        raise NotImplementedError

    @_on_variables
    def A(self, X: Tensor) -> Tensor:
        """Map `X` (shape `var_shape`) so that feasible points stay and small violations are squared."""
        if isinstance(X, Symbol):
            raise TypeError(f"{self!r} defines C alone, which works only in eager mode")
        return _numerical.gauss_newton_step(self.C, X)

    @_on_variables
    def project(self, X: NDArray) -> NDArray:
        """A feasible point near `X`, with its shape, dtype and context. Not differentiable.

        Raises
        ------
        InfeasibleWeightError
            If `X` is not finite, or too degenerate (zero, rank-deficient) to have a projection.
        """
        values = X.asnumpy().astype(np.float64)
        if not np.isfinite(values).all():
            raise InfeasibleWeightError(f"cannot project onto {self!r}: the point holds NaN or infinity")
        with mx.autograd.pause():
            try:
                exact = self._closed_form_projection(values)
            except DegeneratePoint as cause:
                message = f"cannot project onto {self!r}: {cause}. Init_point() draws a feasible point"
                raise InfeasibleWeightError(message, self._violation(X)) from None
            if exact is None:
                point = _numerical.search_feasible_point(self.C, self.A, X.detach().copy())
            else:
                point = _ops.from_numpy(exact, X.dtype, X.context)
            violation = self._violation(point)
        if not violation <= math.sqrt(np.finfo(X.dtype).eps) * max(1.0, norm(point)):
            raise InfeasibleWeightError(
                f"cannot project onto {self!r}: the best point found has ||C|| = {violation:.3g}. "
                "Check that this shape has a feasible point, or start nearer to one",
                violation,
            )
        return point

    def Init_point(self, X: Any = None, *, dtype: Any = None, ctx: mx.Context | None = None) -> Any:
        """``project(X)``, or without `X` a random feasible point that follows `mx.random.seed`.

        Parameters
        ----------
        X : array of shape `var_shape`, optional
        dtype, ctx : optional
            Of the random point: float32 and the current context unless given.
        """
        if X is not None:
            return self.project(X)
        dtype = _checks.float_dtype("dtype", dtype)

        def draw() -> Any:
            scale = math.sqrt(self._blocks / math.prod(self.var_shape))
            noise = mx.nd.random.normal(scale=scale, shape=self.var_shape, dtype=dtype, ctx=ctx)
            return _ops.in_current_mode(self.project(noise))

        try:
            return draw()
        except InfeasibleWeightError:
            return draw()  # About one large square draw in a hundred is numerically singular.

    def _closed_form_projection(self, values: np.ndarray) -> np.ndarray | None:
        """The projection of a finite float64 point, or None to search for it numerically."""
        return None

    def _for_transpose(self) -> Manifold | None:
        """The same set written for ``X.T``, where that spares a layout its two transpositions."""
        return None

    def _violation(self, X: NDArray) -> float:
        return norm(self.C(X))

    def _squared_violation(self, X: NDArray) -> NDArray:
        """``||C(X)||_F^2`` with shape ``(1, 1)``, differentiable."""
        return _ops.squared_norms(self.C(X))

    def _cap_step(self, old: NDArray, new: NDArray, fraction: float) -> NDArray:
        """Shorten the step from `old` to `new` to `fraction` of each block's norm; `new` if it fits."""
        step = new - old
        pending = [_ops.squared_norms(array, self._blocks) for array in (step, old)]
        lengths, sizes = (np.sqrt(squares.asnumpy()) for squares in pending)
        if not np.isfinite(lengths).all():
            return old
        too_long = (lengths > fraction * sizes) & (sizes > 0)
        if not too_long.any():
            return new
        factors = np.divide(fraction * sizes, lengths, out=np.ones_like(sizes), where=too_long)
        shrink = _ops.from_numpy(factors, old.dtype, old.context)
        return old + _ops.scale_rows(step, shrink, self.var_shape, self._blocks)

    def _restore(self, X: NDArray, tolerance: float) -> NDArray:
        """A point near `X` with ``||C(A(.))||_F <= tolerance``; `X` itself if it is one."""
        point, violation = X, self._violation(X)
        for _ in range(MAX_RESTORING_PASSES):
            if not violation < 1:  # Further out, A may diverge or flip signs.
                break
            effective = self.A(point)
            remaining = self._violation(effective)
            if remaining <= tolerance / 2:
                return point
            if not remaining < violation:
                break
            point, violation = effective, remaining
        return self._restore_by_projection(X, tolerance)

    def _restore_by_projection(self, X: NDArray, tolerance: float) -> NDArray:
        point = self.project(X)
        violation = self._violation(self.A(point))
        if not violation <= tolerance:
            raise InfeasibleWeightError(
                f"rounding alone leaves ||C|| = {violation:.3g} on {self!r}, above the tolerance "
                f"{tolerance:.3g}. Raise the tolerance, or use float64",
                violation,
            )
        return point
