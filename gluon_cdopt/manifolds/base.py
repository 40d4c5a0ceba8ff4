"""The base class of every manifold: the two methods that define one, and the optional ones for speed."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .. import _arrays, _checks
from .._arrays import Tensor
from .._checks import Shape
from .._kernels import norm, squared_norm, squared_norms
from ..errors import InfeasibleWeightError
from . import _numerical
from ._overrides import accepts_numpy, in_mxnet, in_numpy, on_any_array
from ._short_cuts import drop_outdated_short_cuts

# How many times `restore` may apply A before it gives up.
MAX_RESTORING_PASSES = 12
# A restored point is trusted only if it moved by at most this share of its norm. Otherwise it is projected.
MAX_CORRECTION = 0.1
# The rounding error of |old|^2 - 2 <old, new> + |new|^2, as a share of |old|^2.
STEP_LENGTH_ROUNDING = 1e-4
# From this row length, one call of BLAS for each row is faster than NumPy's own loop.
MIN_ROW_FOR_BLAS = 64

# What `Manifold.fold` returns: a function that multiplies activations by the factor M in A(X) = M X.
Fold = Callable[[Tensor], Tensor]


class DegeneratePoint(Exception):
    """Raised by `closed_form_projection` for a point that has no projection, such as zero on a sphere.

    `Manifold.project` turns it into an `InfeasibleWeightError`.

    Parameters
    ----------
    cause : str
        What is wrong with the point, for that error's message.
    where : boolean array, optional
        Which of the variable's rows or matrices are at fault.

    Examples
    --------
    >>> raise DegeneratePoint("a row is constant")
    Traceback (most recent call last):
    gluon_cdopt.manifolds.base.DegeneratePoint: a row is constant
    """

    def __init__(self, cause: str, where: np.ndarray | None = None) -> None:
        super().__init__(cause)
        self.where = where


def row_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The inner product of each row of the matrix `a` with that of `b`, with shape ``(rows, 1)``."""
    if a.shape[1] < MIN_ROW_FOR_BLAS:
        return np.einsum("ij,ij->i", a, b)[:, None]
    return (a[:, None, :] @ b[:, :, None])[:, 0]


class Manifold:
    """The set ``{X : C(X) = 0}``, with a function `A` that dissolves the constraint.

    `A` leaves a feasible point where it is, and squares a small violation. A layer computes with
    ``A(W)`` in place of its weight `W`, so an ordinary optimizer can train `W`.

    A subclass must write `C`. That is enough to initialize, project and train in eager mode, for
    variables of up to 4,096 entries with up to 1,024 constraints. Writing `A` too lifts the limit,
    and makes the manifold hybridizable. Both methods are handed a legacy `NDArray` or `Symbol` (see
    `operators`), and their result is converted back to the caller's kind of array.

    Everything else is optional, and the built-in manifolds use nothing more:

    - `closed_form_projection` and `start_from` say how to project, and where a new weight starts.
    - `squared_violation`, `fold` and `for_transpose` make the forward pass cheaper.
    - `riemannian_gradient`, `cap_step`, `restore` and `retract` are the manifold's part in a training step.

    A subclass that overrides a method does not inherit the short cuts that assume its parent's version.
    A subclass of `Stiefel` with another `C`, for one, gets this class's `restore` and not Stiefel's.

    Parameters
    ----------
    var_shape : tuple of int
        The shape of the variable `X`.

    Attributes
    ----------
    var_shape : tuple of int
    tall : bool or None
        Whether a default layout should transpose a wide weight for this manifold. None, the default,
        transposes it only when the wide shape has no feasible point.
    block_axes : int or None
        A *block* is a part of the variable that is constrained by itself. This is the number of trailing
        axes that form one: 1 for rows, 2 for matrices, None for the whole variable.
    any_batch : bool
        Whether the methods still work on a copy of the manifold whose `var_shape` has other leading
        axes, of which the first may be -1. The trainer then steps equal small weights as one stack.
        With ``block_axes = 1``, an embedding also touches only the rows that a batch looks up.
    members : int
        How many weights, or rows of a table, such a copy holds along its first axis. Each *member*
        must meet the tolerance by itself. An ordinary manifold has one.
    has_inequalities : bool
        Whether the set has a boundary. `A` does not dissolve it, and `C` includes the distance beyond it.
    has_constant_norm : bool
        Whether all its points have the same norm. Weight decay then cannot matter, and is skipped.
    has_own_metric : bool
        Whether the optimizer is given `riemannian_gradient` in place of the gradient.
    one_rate_per_block : bool
        Whether an adaptive optimizer, such as Adam, must use one rate for a whole block and not one for
        each entry. By default it equals `has_inequalities`. At an optimum on the boundary, the descent
        direction points straight out of the set; scaled entry by entry, it would lead along the boundary.
    is_spectral : bool
        Whether the set is defined by the singular values or eigenvalues of its matrices. `Muon` keeps the
        gradient's singular vectors, so on such a set `one_rate_per_block` does not apply to it.

    Examples
    --------
    >>> class SumsToOne(Manifold):
    ...     def C(self, X):
    ...         return X.sum() - 1
    >>> SumsToOne((4,)).project(np.array([1.0, 1.0, 1.0, 2.0])).round(6) + 0
    array([0., 0., 0., 1.])
    """

    tall: bool | None = None
    block_axes: int | None = None
    any_batch = False
    members = 1
    has_inequalities = False
    has_constant_norm = False
    has_own_metric = False
    is_spectral = False

    def __init_subclass__(cls) -> None:
        for name in ("C", "A", "project"):
            if name in vars(cls):
                setattr(cls, name, on_any_array(vars(cls)[name]))
        for name in ("cap_step", "restore"):
            method = getattr(cls, name)
            if not accepts_numpy(method):
                setattr(cls, name, in_mxnet(method))
        drop_outdated_short_cuts(cls, Manifold)

    def __init__(self, var_shape: Any) -> None:
        self.var_shape = _checks.shape("var_shape", var_shape)
        if type(self).C is Manifold.C:
            raise TypeError(f"{type(self).__name__} has no constraint: subclass Manifold and write C(X)")
        if type(self).A is Manifold.A:
            entries = math.prod(self.var_shape)
            _numerical.require_small(f"The variable of {self!r}", entries, _numerical.MAX_VARIABLES)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.var_shape})"

    @property
    def one_rate_per_block(self) -> bool:
        return self.has_inequalities

    @property
    def block_size(self) -> int:
        """How many entries each block has."""
        if not self.block_axes:
            return math.prod(self.var_shape)
        return math.prod(self.var_shape[-self.block_axes :])

    def _batch_of(self, members: int, shape: Shape) -> Manifold:
        """A copy of a manifold with `any_batch`, for `members` variables of `shape` along a first axis."""
        batch = copy.copy(self)
        batch.block_axes = self.block_axes or len(self.var_shape)
        batch.members = members
        batch.var_shape = (members, *shape)
        return batch

    # The definition of the set.

    def C(self, X: Tensor) -> Tensor:
        """The constraint's residual at `X` (shape `var_shape`): zero exactly on the manifold."""
        raise NotImplementedError

    @on_any_array
    def A(self, X: Tensor) -> Tensor:
        """`X` (shape `var_shape`) if it is feasible; if it is near, a point with about the violation squared.

        The default is one Gauss-Newton step on `C`.
        """
        if isinstance(X, Symbol):
            raise TypeError(f"{self!r} defines C alone, which works only in eager mode")
        return _numerical.gauss_newton_step(self.C, X)

    # Feasible points.

    @on_any_array
    def project(self, X: NDArray) -> NDArray:
        """A feasible point near `X`, with its shape, dtype and context. Not differentiable.

        Raises
        ------
        InfeasibleWeightError
            If `X` is not finite, or too degenerate (zero, rank-deficient) to have a projection.
        RuntimeError
            If `X` is being recorded, since its gradient would be lost.
        """
        if mx.autograd.is_recording() and _is_recorded(X):
            raise RuntimeError(
                f"project of {self!r} is not differentiable, and would cut the gradient of its argument. "
                "Use A, which is, or project X.detach()"
            )
        values = X.asnumpy().astype(np.float64)
        if not np.isfinite(values).all():
            raise InfeasibleWeightError(f"cannot project onto {self!r}: the point holds NaN or infinity")

        with mx.autograd.pause():
            try:
                closed_form = self.closed_form_projection(values)
            except DegeneratePoint as cause:
                message = f"cannot project onto {self!r}: {cause}. Init_point() draws a feasible point"
                raise InfeasibleWeightError(message, norm(self.C(X))) from cause
            if closed_form is None:
                point = _numerical.search_feasible_point(self.C, self.A, X.detach().copy())
            else:
                point = _arrays.from_numpy(closed_form, X.dtype, X.context)
            violation = norm(self.C(point))

        allowed = math.sqrt(np.finfo(X.dtype).eps) * max(1.0, norm(point))
        if not violation <= allowed:  # Written so that NaN fails too.
            raise InfeasibleWeightError(
                f"cannot project onto {self!r}: the best point found has ||C|| = {violation:.3g}. "
                "Check that this shape has a feasible point, or start nearer to one",
                violation,
            )
        return point

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray | None:
        """The projection of a finite float64 point (shape `var_shape`), in NumPy.

        Raise `DegeneratePoint` if the point has none. The default returns None, and `project` then searches
        for a feasible point numerically.
        """
        return None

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
            scale = self.block_size**-0.5
            noise = mx.nd.random.normal(scale=scale, shape=self.var_shape, dtype=dtype, ctx=ctx)
            return _arrays.in_current_mode(self.start_from(noise))

        try:
            return draw()
        except InfeasibleWeightError:
            return draw()  # About one large square draw in a hundred is numerically singular.

    def start_from(self, drawn: NDArray) -> NDArray:
        """The feasible point at which a weight starts, given the values that its initializer drew.

        The default is their projection.
        """
        return self.Init_point(drawn)

    # Short cuts for the forward pass.

    def squared_violation(self, X: Tensor) -> Tensor:
        """The penalty ``||C(X)||_F^2`` of a legacy array or symbol, with shape ``(1, 1)``, differentiable."""
        return squared_norm(self.C(X))

    def squared_violations(self, X: NDArray) -> NDArray:
        """``||C||_F^2`` of each of the `members` of `X`, with shape ``(members, 1)``."""
        residual = self.C(X)
        return squared_norms(residual, residual.size // self.members)

    def fold(self, X: Tensor, rows: int, axis: int | None) -> Fold | None:
        """A way for a layer to apply `A` to its activations, where that is cheaper than computing ``A(X)``.

        On many manifolds, ``A(X)`` is `X` times a factor `M` that depends on `X`. A layer can then
        multiply by the raw weight `X`, and apply `M` to its inputs or its outputs.

        Parameters
        ----------
        X : legacy array or symbol, a matrix of shape `var_shape`
        rows : int
            About how many rows the activations have.
        axis : 0, 1 or None
            Which kind of factor the layer can use. With 0 it is ``A(X) = M @ X``, with 1 it is
            ``A(X) = X @ M.T``, and with None `M` must be a single number.

        Returns
        -------
        callable or None
            A function from activations ``h`` of shape ``(rows, var_shape[axis])`` to ``h @ M.T``.
            With None, the default, the layer computes ``A(X)``.
        """
        return None

    def for_transpose(self) -> Manifold | None:
        """A manifold that holds ``X.T`` just when this one holds `X`, or None.

        A layout that would transpose the weight before `A`, and back after it, uses that one instead.
        """
        return None

    # The manifold's part in a training step.

    def riemannian_gradient(self, X: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """What the optimizer is given in place of the `gradient` at `X`, if `has_own_metric` is true.

        Both arguments are NumPy arrays of shape `var_shape`, and must be left as they are.
        """
        return gradient

    @in_numpy
    def cap_step(self, old: Any, new: Any, fraction: float) -> Any:
        """Shorten the optimizer's step from `old` to `new`, and return the point where it then ends.

        By default each block moves by at most `fraction` of its norm, since `A` is valid only near the set.
        An override is given legacy MXNet arrays of shape `var_shape`, unless it is marked `in_numpy`.
        """
        if old.size == self.block_size and _is_surely_short(old, new, fraction):
            return new

        starts = old.reshape(-1, self.block_size)
        steps = new.reshape(-1, self.block_size)  # It overwrites `new`, to spare an array.
        steps -= starts
        squared_limits = fraction**2 * row_products(starts, starts)
        squared_lengths = row_products(steps, steps)
        if not (squared_lengths <= squared_limits).all():
            if not np.isfinite(squared_lengths).all():  # They may only have overflowed float32.
                squared_lengths = np.square(steps, dtype=np.float64).sum(axis=1, keepdims=True)
            # A block of zeros is not capped, or it could never move.
            is_too_long = (squared_lengths > squared_limits) & (squared_limits > 0)
            steps *= np.where(is_too_long, squared_limits**0.5 / squared_lengths**0.5, 1)
        steps += starts
        if new.flags.c_contiguous:
            return new
        return steps.reshape(new.shape)  # Reshaping `new` may have made a copy.

    @in_mxnet
    def restore(self, X: Any, tolerance: float) -> Any:
        """Bring a point that has drifted off the manifold back to within `tolerance`, cheaply.

        A point is within tolerance if each member has ``||C(A(X))||_F <= tolerance`` and
        ``||X - A(X)|| <= tolerance ||X||``. The default applies `A` until that holds.

        An override is given a legacy MXNet array of shape `var_shape`, unless it is marked `in_numpy`.
        It must keep no state between calls, and is also called to check a weight that the user wrote.

        Returns
        -------
        array or None
            `X` unchanged if it is within tolerance, and otherwise a point near its projection that is.
            None if `X` is not finite or there is no cheap way: the trainer then calls `project`, and
            shortens the step if that fails too.
        """

        def member_norms(array: NDArray) -> np.ndarray:
            return np.linalg.norm(array.asnumpy().reshape(self.members, -1).astype(np.float64), axis=1)

        sizes = member_norms(X)
        point = X
        violation = member_norms(self.C(X)).max()
        for _ in range(MAX_RESTORING_PASSES):
            if not violation < 1:  # Further out, A may diverge or flip signs.
                return None
            next_point = self.A(point)
            next_violation = member_norms(self.C(next_point)).max()
            if next_violation <= tolerance and (member_norms(next_point - point) <= tolerance * sizes).all():
                break
            if not next_violation < violation:
                return None
            point = next_point
            violation = next_violation
        else:
            return None

        if point is X:
            return X
        if (member_norms(next_point - X) <= MAX_CORRECTION * sizes).all():
            return next_point
        return None

    def retract(self, old: np.ndarray, new: np.ndarray, fraction: float, tolerance: float) -> Any:
        """End a training step from `old` to `new`: `cap_step`, and then `restore`.

        This is the method that the trainer calls. Override it where the two can share their work.
        Both points are NumPy arrays of shape `var_shape`, and `new` may be overwritten.

        Returns
        -------
        numpy.ndarray or None
            Where the step ends, which may be `new` itself. With None, `new` must hold the end of the
            capped step, and the trainer goes on from there as it does when `restore` returns None.
        """
        new[...] = self.cap_step(old, new, fraction)
        return self.restore(new, tolerance)


def _is_recorded(X: NDArray) -> bool:
    """Whether autograd is tracking `X`."""
    try:
        mx.autograd.get_symbol(X)
    except mx.MXNetError:
        return False
    return True


def _is_surely_short(old: np.ndarray, new: np.ndarray, fraction: float) -> bool:
    """Whether three inner products show that ``|new - old| <= fraction |old|``, with no array written."""
    old_square = float(np.vdot(old, old))
    step_square = old_square - 2 * float(np.vdot(old, new)) + float(np.vdot(new, new))
    return step_square <= (fraction**2 - STEP_LENGTH_ROUNDING) * old_square
