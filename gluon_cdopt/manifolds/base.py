"""The base class of every manifold, and the protocol by which one can be fast."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Generator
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

MAX_RESTORING_PASSES = 12
# Restoring that moves a point by more than this share of its norm is no longer a correction.
MAX_CORRECTION = 0.1
# What rounding may hide of a step's squared length, when it is taken from products of whole weights.
LENGTH_MARGIN = 1e-4
# From this length, a call of BLAS for each row is faster than NumPy's own loop.
MIN_ROW_FOR_BLAS = 64

Fold = Callable[[Tensor], Tensor]

# Each short cut, with the methods whose formulas it takes for granted.
_FORMULAS = ("C", "A", "_gram")
_PROJECTIONS = (*_FORMULAS, "project", "closed_form_projection")
_SHORT_CUTS = {
    "fold": _FORMULAS,
    "squared_violation": _FORMULAS,
    "restore": _FORMULAS,
    "has_constant_norm": _FORMULAS,
    "retract": (*_FORMULAS, "cap_step", "restore"),
    "any_batch": (*_PROJECTIONS, "cap_step", "restore"),
    "for_transpose": (*_PROJECTIONS, "cap_step", "restore"),
}


class DegeneratePoint(Exception):
    """Raised by a closed-form projection. `where` marks the blocks that have none, if that is known."""

    def __init__(self, cause: str, where: np.ndarray | None = None) -> None:
        super().__init__(cause)
        self.where = where


def _on_variables(method: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Any], Any]:
    return _arrays.any_array(
        functools.wraps(method)(lambda *args: _arrays.legacy(method(*args))), "var_shape"
    )


def in_numpy(method: Callable[..., Any]) -> Any:
    """Mark a `cap_step` or `restore` as written for NumPy arrays, which is how the trainer holds them.

    Such a method may overwrite its last array (`new`, or `X`) and return it. Called with MXNet arrays,
    it works on copies and answers in kind.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Sphere
    >>> class Cautious(Sphere):
    ...     @in_numpy
    ...     def cap_step(self, old, new, fraction):
    ...         return np.clip(new, old - fraction, old + fraction, out=new)
    >>> Cautious((2,)).cap_step(mx.nd.array([1, 0]), mx.nd.array([1, 3]), 0.25).asnumpy().tolist()
    [1.0, 0.25]
    """

    @functools.wraps(method)
    def on_either(self: Manifold, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is np.ndarray:
            return method(self, *args, **kwargs)
        if not (given := [x for x in (*args, *kwargs.values()) if isinstance(x, NDArray)]):
            return method(self, *args, **kwargs)
        with np.errstate(all="ignore"):
            end = method(self, *map(_to_numpy, args), **{k: _to_numpy(x) for k, x in kwargs.items()})
        if end is None or np.array_equal(end, given[-1].asnumpy()):
            return None if end is None else given[-1]
        return _arrays.from_numpy(end, given[-1].dtype, given[-1].context)

    vars(on_either)["takes_numpy"] = True
    return on_either


def _in_mxnet(method: Callable[..., Any]) -> Any:
    """Let a `cap_step` or `restore` that is written for MXNet arrays take NumPy's too."""

    @functools.wraps(method)
    def on_either(self: Manifold, *args: Any, **kwargs: Any) -> Any:
        if not (args and isinstance(args[0], np.ndarray)):
            return method(self, *args, **kwargs)
        arrays = (_arrays.from_numpy(x) if isinstance(x, np.ndarray) else x for x in args)
        end = method(self, *arrays, **kwargs)
        if isinstance(end, Generator):  # It yields the arrays whose values it wants.
            try:
                wanted = next(end)
                while True:
                    wanted = end.send([array.asnumpy() for array in wanted])
            except StopIteration as finished:
                end = finished.value
        return _to_numpy(end)

    vars(on_either)["takes_numpy"] = True
    return on_either


def _is_recorded(X: NDArray) -> bool:
    try:
        mx.autograd.get_symbol(X)
    except mx.MXNetError:
        return False
    return True


def _to_numpy(value: Any) -> Any:
    return value.asnumpy() if isinstance(value, NDArray) else value


def row_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The inner product of each row of the matrix `a` with that of `b`, with shape ``(rows, 1)``."""
    if a.shape[1] < MIN_ROW_FOR_BLAS:
        return np.einsum("ij,ij->i", a, b)[:, None]
    return (a[:, None, :] @ b[:, :, None])[:, 0]


class Manifold:
    """The set ``{X : C(X) = 0}``, with a map `A` that dissolves the constraint.

    A subclass writes `C`. That is enough to initialize, project and train in eager mode, for
    variables of up to 4,096 entries with up to 1,024 constraints. Writing `A` too lifts the limit,
    and makes the manifold hybridizable. Both methods are handed a legacy `NDArray` or `Symbol` (see
    `operators`), and their result is converted back to the caller's kind of array.

    The rest is optional, and is all that the built-in manifolds use to be fast: the attributes below,
    `start_from`, `closed_form_projection`, `squared_violation`, `fold`, `for_transpose`,
    `riemannian_gradient`, `cap_step`, `restore` and `retract`. A subclass that changes a formula does not
    inherit the short cuts that rest on it.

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
        How many trailing axes form a block that is constrained, and capped, by itself: 1 for rows,
        2 for matrices, None for the whole variable.
    any_batch : bool
        Whether the formulas hold for a copy with other leading axes in its `var_shape`, where the
        first may be -1. The trainer then stacks small weights. With ``block_axes = 1``, an embedding
        maps and trains only the rows that a batch looks up.
    has_inequalities : bool
        Whether the set has a boundary. `A` does not dissolve it, and `C` includes the distance beyond it.
    has_constant_norm : bool
        Whether all its points have one norm, so that weight decay cannot matter, and is skipped.
    has_own_metric : bool
        Whether the optimizer is given `riemannian_gradient` in place of the gradient.
    one_rate_per_block : bool
        Whether an optimizer must scale all entries of a block alike. By default, `has_inequalities`:
        at an optimum on the boundary the gradient points straight out, and must not be turned.
    is_spectral : bool
        Whether the set is given by its matrices' singular values or eigenvalues. `Muon` keeps the
        gradient's singular vectors, so its steps need no such care there.
    members : int
        How many weights, or rows of a table, such a copy holds along its first axis.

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
    has_inequalities = False
    has_constant_norm = False
    has_own_metric = False
    one_rate_per_block: bool = property(lambda self: self.has_inequalities)  # type: ignore[assignment]
    is_spectral = False
    members = 1

    def __init_subclass__(cls) -> None:
        for name in ("C", "A", "project"):
            if name in vars(cls):
                setattr(cls, name, _on_variables(vars(cls)[name]))
        for name in ("cap_step", "restore"):
            if not hasattr(getattr(cls, name), "takes_numpy"):
                setattr(cls, name, _in_mxnet(getattr(cls, name)))

        def depth(name: str) -> float:
            return next((i for i, base in enumerate(cls.__mro__) if name in vars(base)), math.inf)

        for name in [name for name, basis in _SHORT_CUTS.items() if min(map(depth, basis)) < depth(name)]:
            # A base with no constraint of its own offers its short cuts to the classes that write one.
            source = cls.__mro__[int(depth(name))]
            setattr(cls, name, vars(source if getattr(source, "C", None) is Manifold.C else Manifold)[name])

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
                exact = self.closed_form_projection(values)
            except DegeneratePoint as cause:
                message = f"cannot project onto {self!r}: {cause}. Init_point() draws a feasible point"
                raise InfeasibleWeightError(message, norm(self.C(X))) from cause
            if exact is None:
                point = _numerical.search_feasible_point(self.C, self.A, X.detach().copy())
            else:
                point = _arrays.from_numpy(exact, X.dtype, X.context)
            violation = norm(self.C(point))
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
            scale = self.block_size**-0.5
            noise = mx.nd.random.normal(scale=scale, shape=self.var_shape, dtype=dtype, ctx=ctx)
            return _arrays.in_current_mode(self.start_from(noise))

        try:
            return draw()
        except InfeasibleWeightError:
            return draw()  # About one large square draw in a hundred is numerically singular.

    def start_from(self, drawn: NDArray) -> NDArray:
        """Where a weight starts whose initializer drew `drawn`: by default, at its projection."""
        return self.Init_point(drawn)

    def closed_form_projection(self, values: np.ndarray) -> np.ndarray | None:
        """The projection of a finite float64 point (shape `var_shape`), or None to search for it."""
        return None

    def squared_violation(self, X: Tensor) -> Tensor:
        """``||C(X)||_F^2`` of a legacy array or symbol, with shape ``(1, 1)``, differentiable."""
        return squared_norm(self.C(X))

    def squared_violations(self, X: NDArray) -> NDArray:
        """``||C||_F^2`` of each of the `members` of `X`, with shape ``(members, 1)``. For `restore`."""
        residual = self.C(X)
        return squared_norms(residual, residual.size // self.members)

    def fold(self, X: Tensor, rows: int, axis: int | None) -> Fold | None:
        """A way for a layer to apply `A` to its activations, where that is cheaper than ``A(X)``.

        Parameters
        ----------
        X : legacy array or symbol, a matrix of shape `var_shape`
        rows : int
            About how many rows the activations have.
        axis : 0, 1 or None
            Which factor `M` the layer can use: ``A(X) = M @ X``, ``A(X) = X @ M.T``, or a number.

        Returns
        -------
        callable or None
            From ``h`` of shape ``(rows, var_shape[axis])`` to ``h @ M.T``. With None, the layer uses `A`.
        """
        return None

    def for_transpose(self) -> Manifold | None:
        """The same set written for ``X.T``, where that spares a layout its two transpositions."""
        return None

    def riemannian_gradient(self, X: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """With `has_own_metric`, what the optimizer gets for the `gradient` at `X`, as a new NumPy array."""
        return gradient

    @in_numpy
    def cap_step(self, old: Any, new: Any, fraction: float) -> Any:
        """Where the optimizer's step from `old` to `new` ends: cut to `fraction` of each block's norm.

        An override is given legacy MXNet arrays of shape `var_shape`, unless it is marked `in_numpy`.
        """
        if old.size == self.block_size:  # Three products can show that it fits, and write nothing.
            size, overlap, end = float(np.vdot(old, old)), float(np.vdot(old, new)), float(np.vdot(new, new))
            if size - 2 * overlap + end <= (fraction**2 - LENGTH_MARGIN) * size:
                return new
        start, step = old.reshape(-1, self.block_size), new.reshape(-1, self.block_size)
        step -= start
        allowed, squares = fraction**2 * row_products(start, start), row_products(step, step)
        if not (squares <= allowed).all():
            if not np.isfinite(squares).all():
                squares = np.square(step, dtype=np.float64).sum(axis=1, keepdims=True)
            # A block at zero has no size to go by.
            step *= np.where((squares > allowed) & (allowed > 0), allowed**0.5 / squares**0.5, 1)
        step += start
        return new if new.flags.c_contiguous else step.reshape(new.shape)

    @_in_mxnet
    def restore(self, X: Any, tolerance: float) -> Any:
        """`X` if it is within tolerance, and otherwise a point near its projection that is.

        Within tolerance, each member has ``||C(A(X))||_F <= tolerance`` and
        ``||X - A(X)|| <= tolerance ||X||``. Return None if there is no cheap way, or `X` is not finite;
        the trainer then projects, or shortens the step. Keep no state between calls.

        An override is given a legacy MXNet array of shape `var_shape`, unless it is marked `in_numpy`.
        It may be a generator, in which ``a, b = yield [array_a, array_b]`` gives values in NumPy.
        """

        def norms(array: NDArray) -> np.ndarray:
            return np.linalg.norm(array.asnumpy().reshape(self.members, -1).astype(np.float64), axis=1)

        size, point, before = norms(X), X, norms(self.C(X)).max()
        for _ in range(MAX_RESTORING_PASSES):
            if not before < 1:  # Further out, A may diverge or flip signs.
                return None
            image = self.A(point)
            after = norms(self.C(image)).max()
            if after <= tolerance and (norms(image - point) <= tolerance * size).all():
                if point is X:
                    return X
                return image if (norms(image - X) <= MAX_CORRECTION * size).all() else None
            if not after < before:
                return None
            point, before = image, after
        return None

    def retract(self, old: np.ndarray, new: np.ndarray, fraction: float, tolerance: float) -> Any:
        """`cap_step` and then `restore`, in NumPy, for a set on which the two can share their work.

        It may overwrite and return `new`. If it returns None, `new` must hold the end of the capped step.
        """
        new[...] = self.cap_step(old, new, fraction)
        return self.restore(new, tolerance)

    @property
    def block_size(self) -> int:
        """How many entries each block has."""
        return math.prod(self.var_shape[-self.block_axes :] if self.block_axes else self.var_shape)

    def _batch_of(self, members: int, shape: Shape) -> Manifold:
        """A copy of a manifold with `any_batch`, for `members` variables of `shape` along a first axis."""
        batch = copy.copy(self)
        batch.block_axes = self.block_axes or len(self.var_shape)
        batch.members, batch.var_shape = members, (members, *shape)
        return batch
