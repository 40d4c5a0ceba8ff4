"""Constraints across a whole network: adding, removing, penalizing, reporting and freezing them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Optional

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from . import _checks
from ._arrays import Tensor
from ._gluon import attaching, blocks, copying, deconvolution, tracing, weights
from ._gluon.lookup import Names, find_parameters
from ._gluon.parameter import ManifoldParameter, is_constrained, is_plain, raw_array, upkeep
from .constraint import Constraint, ConstraintKeywords, ManifoldClass, relative_distance
from .errors import InfeasibleWeightError
from .manifolds import Euclidean, Manifold
from .transfers import Transfer


def _table(rows: Sequence[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class Movements(dict[str, Optional[float]]):
    """How far `constrain` or `project` moved each weight, by dotted path. It prints as a table."""

    def __repr__(self) -> str:
        rows = [(path, "no values yet" if moved is None else f"{moved:.3g}") for path, moved in self.items()]
        return _table([("parameter", "moved / norm"), *rows])


def _constrained(net: Block) -> dict[str, ManifoldParameter]:
    """The constrained parameters by dotted path, a shared one under its first path only."""
    first_path: dict[ManifoldParameter, str] = {}
    for path, (_, param) in blocks.named_parameters(net).items():
        if is_constrained(param):
            first_path.setdefault(param, path)
    return {path: param for param, path in first_path.items()}


def constrain(
    block: Block,
    name: Names = "weight",
    manifold_class: ManifoldClass = Euclidean,
    *,
    penalty_param: float = 0,
    weight_var_transfer: Transfer | None = None,
    manifold_args: Mapping[str, Any] | None = None,
    restore: bool = True,
) -> Movements:
    """Constrain parameters of an existing block in place, before or after initialization.

    Values that they already have move to the nearest feasible point, which changes what a trained
    network computes. From then on every forward pass that reads such a parameter gets ``A(W)``, and
    cached graphs that use it are traced again.

    Parameters
    ----------
    block : Block
    name : str or list of str
        A parameter's attribute name, a dotted path to it as in a checkpoint's keys, or an `fnmatch`
        pattern over those paths. All the matches are constrained, or none; no match is an error.
    manifold_class : type
        Called as ``manifold_class(var_shape, **manifold_args)`` once the shape is known.
    penalty_param : float
        Beta, this weight's factor in `get_quad_penalty`.
    weight_var_transfer : callable, optional
        ``f(weight_shape) -> (weight_to_var, var_to_weight, var_shape)``; see `gluon_cdopt.transfers`.
        The default has one row per output, and takes each gate of a recurrent weight by itself.
    manifold_args : dict, optional
        Keyword arguments for the manifold.
    restore : bool
        Whether the weight is kept on its manifold, whatever trains or assigns it. With False, nothing but
        the penalty holds it, and `A` is applied wherever it lies: CDOpt's method.

    Returns
    -------
    dict
        From dotted path to how far the values moved, relative to their norm; None if there are none
        yet. It prints as a table.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> net = mx.gluon.nn.HybridSequential()
    >>> net.add(mx.gluon.nn.Dense(4, in_units=8))
    >>> net.initialize()
    >>> list(constrain(net, "*.weight", Stiefel))
    ['0.weight']
    >>> feasibility_report(net)["0.weight"].raw < 1e-5
    True
    """
    matches = find_parameters(block, name)
    deconvolution.wait_until_readable()
    keywords = ConstraintKeywords(manifold_class, penalty_param, weight_var_transfer, manifold_args, restore)
    plans = {}
    for path, (owner, param) in matches.items():
        attaching.require_traceable(owner, param)
        if is_constrained(param):
            raise ValueError(
                f"{path} is already constrained, to {param.declared.name}; call unconstrain first"
            )
        plans[path] = attaching.plan(owner, param, keywords)
    movements = Movements({path: _movement(plan.param, plan.projected) for path, plan in plans.items()})
    attaching.carry_out(list(plans.values()))
    return movements


def _movement(param: Parameter, projected: NDArray | None) -> float | None:
    raw = raw_array(param)
    if raw is None:
        return None
    if projected is None:  # The manifold is Euclidean.
        return 0.0
    with mx.autograd.pause():
        return relative_distance(projected, raw)


def project(block: Block) -> Movements:
    """Move every constrained weight to the nearest point of its manifold, in place: all of them, or none.

    Training and assigning need no call of this. It accepts a checkpoint that was loaded far off, or a
    write through DLPack, and it serves weights with ``restore=False`` too.

    Parameters
    ----------
    block : Block

    Returns
    -------
    dict
        As from `constrain`.

    Examples
    --------
    >>> from gluon_cdopt import ManifoldDense
    >>> from gluon_cdopt.manifolds import Sphere
    >>> layer = ManifoldDense(1, in_units=2, manifold_class=Sphere, restore=False)
    >>> layer.initialize()
    >>> layer.weight.set_data(mx.nd.array([[3, 4]]))
    >>> project(layer)
    parameter  moved / norm
    weight     0.8
    """
    params = _constrained(block)
    points = {}
    for param in params.values():
        if param.has_data:
            with mx.autograd.pause(), upkeep.naming_errors(param):
                points[param] = param.constraint.project(raw_array(param))
    movements = Movements({path: _movement(param, points.get(param)) for path, param in params.items()})
    for param, point in points.items():
        param.set_projected(point)
    return movements


def unconstrain(block: Block, name: Names = "weight") -> None:
    """Remove constraints in place, leaving the projected weights as the parameters' values.

    Parameters
    ----------
    block : Block
    name : str or list of str
        As in `constrain`. A pattern passes over the parameters that are not constrained.

    Examples
    --------
    >>> from gluon_cdopt import ManifoldDense
    >>> from gluon_cdopt.manifolds import Sphere
    >>> layer = ManifoldDense(4, in_units=8, manifold_class=Sphere)
    >>> layer.initialize()
    >>> unconstrain(layer, "weight")
    >>> layer.manifold
    Euclidean((4, 8))
    """
    matches = {path: p for path, (_, p) in find_parameters(block, name).items() if is_constrained(p)}
    if not matches:
        raise ValueError(f"{name} is not constrained. These are: {', '.join(_constrained(block)) or 'none'}")
    projected = {}
    for path, param in matches.items():
        if param.has_data:
            upkeep.require_accepted(param)
            projected[param] = _projected_weight(path, param, math.inf)
    for param in matches.values():
        param.impose(Constraint(), projected.get(param))


def raw_weight(param: Parameter, ctx: mx.Context | None = None) -> Tensor:
    """A parameter's raw weight `W`, inside a forward pass or outside one.

    Parameters
    ----------
    param : Parameter
        Constrained or not.
    ctx : Context, optional
        Which copy to use, as in ``param.data(ctx)``.

    Returns
    -------
    array or symbol, with the parameter's shape
        The stored array itself, so differentiable and writable; a symbol while a graph is traced.
        Outside a forward pass and ``record()``, it holds whatever was last written to it.

    Examples
    --------
    >>> from gluon_cdopt import ManifoldDense
    >>> from gluon_cdopt.manifolds import Sphere
    >>> layer = ManifoldDense(1, in_units=2, manifold_class=Sphere)
    >>> layer.initialize(mx.init.Constant(mx.nd.array([[1, 0]])))
    >>> with mx.autograd.record():
    ...     y = layer(mx.nd.array([[3, 4]]))
    >>> mx.autograd.grad(y, [raw_weight(layer.weight)])[0].asnumpy()
    array([[0., 4.]], dtype=float32)
    """
    return weights.raw(param, ctx)


def effective_weight(param: Parameter, ctx: mx.Context | None = None) -> Tensor:
    """A parameter's effective weight, ``A(W)`` through any maps, inside a forward pass or outside one.

    Parameters
    ----------
    param : Parameter
        One with no constraint and no map gives its value.
    ctx : Context, optional
        Which copy to use, as in ``param.data(ctx)``.

    Returns
    -------
    array or symbol, with the parameter's shape
        Differentiable; a symbol while a graph is traced.

    Examples
    --------
    >>> from gluon_cdopt import ManifoldDense
    >>> from gluon_cdopt.manifolds import Sphere
    >>> layer = ManifoldDense(1, in_units=2, manifold_class=Sphere, restore=False)
    >>> layer.initialize()
    >>> layer.weight.set_data(mx.nd.array([[2, 0]]))
    >>> effective_weight(layer.weight).asnumpy()
    array([[0.8, 0. ]], dtype=float32)
    """
    return weights.effective(param, ctx)


def get_quad_penalty(net: Block, ctx: mx.Context | None = None) -> Tensor:
    """``sum(beta * ||C(W)||_F^2)`` over a network's constrained weights, each shared one once.

    Call it inside ``autograd.record()`` and add it to the vector of per-sample losses. After
    ``trainer.step(batch_size)`` its factor is then beta at any batch size and number of contexts.

    Parameters
    ----------
    net : Block
    ctx : Context, optional
        Which copy of the weights to use. Training on several contexts needs it.

    Returns
    -------
    array
        Of shape ``(1,)``, or ``()`` after ``npx.set_np()``. Inside a hybridized block it is a symbol.

    Examples
    --------
    >>> from gluon_cdopt import ManifoldDense
    >>> from gluon_cdopt.manifolds import Sphere
    >>> layer = ManifoldDense(1, in_units=2, manifold_class=Sphere, penalty_param=0.5, restore=False)
    >>> layer.initialize()
    >>> layer.weight.set_data(mx.nd.array([[2, 0]]))
    >>> get_quad_penalty(layer).asscalar()
    4.5
    """
    params = [param for _, param in blocks.named_parameters(net).values()]
    tracing.depend_on(params)
    terms = {param: param.penalty_param for param in params if is_constrained(param)}
    return weights.penalty(terms, ctx, params[-1] if params else None)


class Feasibility(NamedTuple):
    """One weight's manifold, and ``||C||_F`` of its raw and its effective value."""

    manifold: Manifold
    raw: float
    effective: float


class FeasibilityReport(dict[str, Feasibility]):
    """`Feasibility` by dotted parameter name. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No constrained parameters."
        table = [("parameter", "manifold", "raw ||C||", "effective ||C||")]
        table += [(name, repr(m), f"{raw:.2e}", f"{used:.2e}") for name, (m, raw, used) in self.items()]
        return _table(table)


def feasibility_report(net: Block) -> FeasibilityReport:
    """How far each constrained weight of a network is from its manifold.

    It shows the weight that a forward pass would get, or an unusable one as it lies, and changes nothing.

    Parameters
    ----------
    net : Block

    Returns
    -------
    dict
        From dotted parameter name to a named tuple ``(manifold, raw, effective)``, the last two being
        ``||C(W)||_F`` and ``||C(A(W))||_F``. It prints as a table.

    Examples
    --------
    >>> from gluon_cdopt import ManifoldDense
    >>> from gluon_cdopt.manifolds import Sphere
    >>> layer = ManifoldDense(1, in_units=2, manifold_class=Sphere, restore=False)
    >>> layer.initialize()
    >>> layer.weight.set_data(mx.nd.array([[1.1, 0]]))
    >>> feasibility_report(layer)
    parameter  manifold        raw ||C||  effective ||C||
    weight     Sphere((1, 2))  2.10e-01   9.03e-03
    """
    report = FeasibilityReport()
    with mx.autograd.pause():
        for name, param in _constrained(net).items():
            weight, constraint = param.preview(), param.constraint
            violations = constraint.violation(weight), constraint.effective_violation(weight)
            report[name] = Feasibility(constraint.manifold, *violations)
    return report


def _projected_weight(path: str, param: ManifoldParameter, tolerance: float) -> NDArray:
    """The weight exactly on its manifold, unless that would move it by more than `tolerance`."""
    raw, constraint = param.preview(), param.constraint

    def refusal(cause: str) -> InfeasibleWeightError:
        violation = constraint.violation(raw)
        message = f"{path} is far off {constraint!r} (||C|| = {violation:.3g}): {cause}"
        return InfeasibleWeightError(message, violation)

    with mx.autograd.pause():
        try:
            projected = constraint.project_effective(raw)
        except InfeasibleWeightError as error:
            raise refusal(f"{error}. Go back to an earlier checkpoint") from None
        move = relative_distance(constraint.A(raw), projected)
        raw_move = relative_distance(projected, raw)
    if param.is_kept_feasible and param.upkeep.refusal is not None and raw_move > upkeep.MAX_RAW_MOVE:
        move = max(move, raw_move)  # On a linear set, A is the projection, and hides how far the weight is.
    if not move <= tolerance:
        raise refusal(
            f"projecting would move it by {move:.3g} of its norm, above tolerance={tolerance:g}. "
            "Accept the move with gluon_cdopt.project(net) and train on, or raise the tolerance"
        )
    return projected


def _merged_weight(path: str, param: ManifoldParameter, projected: NDArray) -> NDArray:
    """What the maps of `param` make of its projected weight, in inference."""
    with mx.autograd.pause():
        weight = param.guarded(projected)
        for weight_map in param.maps:
            weight = weight_map(param, weight)
        weight = weight.copy()
    if not np.isfinite(weight.asnumpy()).all():
        raise InfeasibleWeightError(
            f"the maps of {path} give NaN or infinity, so nothing was merged. Load an earlier adapter, "
            "or remove the maps with unparametrize(..., merge=False)"
        )
    return weight


def make_plain(params: Mapping[str, Parameter], tolerance: float) -> None:
    """Store in each parameter its projected weight, through its maps, and take away constraint and maps.

    If one of them fails, none is changed.
    """
    final: dict[ManifoldParameter, NDArray] = {}
    for path, param in params.items():
        if is_plain(param) or param in final:
            continue
        weight = _projected_weight(path, param, tolerance) if param.is_constrained else raw_array(param)
        final[param] = _merged_weight(path, param, weight) if param.maps else weight
    for param, weight in final.items():
        param.impose(Constraint(), weight)
        param.drop_maps()


def freeze(net: Block, tolerance: float = 1e-2) -> Block:
    """An independent copy of a network with projected weights, merged maps and no constraint operators.

    Its checkpoint loads into the same architecture built from stock layers, and its export runs
    without this package. `net` can go on training.

    If a block of the copy has a method ``on_freeze()``, `freeze` calls it, so that the block can compute once
    whatever depends on its weights alone. A second call must do no harm.

    Parameters
    ----------
    net : Block
    tolerance : float
        The most that projecting may move an effective weight, relative to its norm. It also bounds the
        move of a raw weight that was loaded more than 5% off.

    Returns
    -------
    Block
        Hybridized if `net` is. Like any block, it must run once before `export`.

    Raises
    ------
    InfeasibleWeightError
        If a weight would move further.

    Examples
    --------
    >>> from gluon_cdopt import ManifoldDense
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldDense(2, in_units=4, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> W = freeze(layer).weight.data().asnumpy()
    >>> np.allclose(W @ W.T, np.eye(2), atol=1e-6)
    True
    """
    if tolerance != math.inf:
        tolerance = _checks.number("tolerance", tolerance, allow_zero=True)
    blocks.require_initialized(net)
    frozen = copying.independent_copy(net)
    params = {path: param for path, (_, param) in blocks.named_parameters(frozen).items()}
    # The maps' own weights go first, so that they are exactly on their manifolds when the maps are merged.
    make_plain({path: param for path, param in params.items() if not getattr(param, "maps", ())}, tolerance)
    make_plain(params, tolerance)
    for _, block in list(blocks.walk(frozen)):
        if hasattr(block, "on_freeze"):
            block.on_freeze()
    return frozen
