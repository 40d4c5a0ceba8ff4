"""Constraints across a whole network: adding, removing, penalizing, reporting and freezing them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import mxnet as mx
from mxnet.gluon import Block
from mxnet.ndarray import NDArray

from . import _checks
from ._attach import attach, recipe_for
from ._gluon import blocks, deconvolution, graphs
from ._gluon.parameter import ManifoldParameter, is_constrained
from ._layout import Transfer
from ._penalty import as_scalar, weighted_penalty
from .constraint import ManifoldClass
from .errors import InfeasibleWeightError
from .manifolds import Euclidean, Manifold


def _constrained(net: Block) -> dict[str, ManifoldParameter]:
    """The constrained parameters by dotted path, a shared one under its first path only."""
    first_path: dict[ManifoldParameter, str] = {}
    for path, (_, param) in blocks.named_parameters(net).items():
        if is_constrained(param):
            first_path.setdefault(param, path)
    return {path: param for param, path in first_path.items()}


def constrain(
    block: Block,
    name: str = "weight",
    manifold_class: ManifoldClass = Euclidean,
    *,
    penalty_param: float = 0,
    weight_var_transfer: Transfer | None = None,
    manifold_args: Mapping[str, Any] | None = None,
) -> None:
    """Constrain a parameter of an existing block in place, before or after initialization.

    Values that it already has move to the nearest feasible point. From then on every forward pass
    that reads the parameter gets ``A(W)``, and cached graphs that use it are traced again.

    Parameters
    ----------
    block : Block
    name : str
        The parameter's attribute name, or a dotted path to it as in a checkpoint's keys.
    manifold_class : type
        Called as ``manifold_class(var_shape, **manifold_args)`` once the shape is known.
    penalty_param : float
        Beta, this weight's factor in `get_quad_penalty`.
    weight_var_transfer : callable, optional
        ``f(weight_shape) -> (weight_to_var, var_to_weight, var_shape)``; see `gluon_cdopt.transfers`.
        The default has one row per output, and takes each gate of a recurrent weight by itself.
    manifold_args : dict, optional
        Keyword arguments for the manifold.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> net = mx.gluon.nn.HybridSequential()
    >>> net.add(mx.gluon.nn.Dense(4, in_units=8))
    >>> net.initialize()
    >>> constrain(net, "0.weight", Stiefel)
    >>> feasibility_report(net)["0.weight"].raw < 1e-5
    True
    """
    owner, param = blocks.find_parameter(block, name)
    if is_constrained(param):
        raise ValueError(f"{name} is already constrained, to {param.recipe.name}; call unconstrain first")
    blocks.require_traceable(block, param)
    deconvolution.wait_until_readable()
    attach(
        owner,
        param,
        recipe_for(owner, param, manifold_class, weight_var_transfer, manifold_args),
        penalty_param,
    )


def unconstrain(block: Block, name: str = "weight") -> None:
    """Remove a parameter's constraint in place, leaving the projected weight as its value.

    Parameters
    ----------
    block : Block
    name : str
        As in `constrain`.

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
    _, param = blocks.find_parameter(block, name)
    if not is_constrained(param):
        raise ValueError(f"{name} is not constrained. These are: {', '.join(_constrained(block)) or 'none'}")
    if param.has_data:
        param.assign(_projected(name, param, float("inf")))
    param.release()
    graphs.drop_graphs_using(param)


def get_quad_penalty(net: Block, ctx: mx.Context | None = None) -> NDArray:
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
        Of shape ``(1,)``, or ``()`` after ``npx.set_np()``.

    Examples
    --------
    >>> from gluon_cdopt import ManifoldDense
    >>> from gluon_cdopt.manifolds import Sphere
    >>> layer = ManifoldDense(1, in_units=2, manifold_class=Sphere, penalty_param=0.5)
    >>> layer.initialize()
    >>> layer.weight.set_data(mx.nd.array([[2, 0]]))
    >>> get_quad_penalty(layer).asscalar()
    4.5
    """
    terms = [(param.penalty_param, param) for param in _constrained(net).values() if param.penalty_param]
    if terms:
        return weighted_penalty(terms, ctx)
    params = list(net.collect_params().values())
    if not params:
        return as_scalar(mx.nd.zeros(1, ctx))
    return as_scalar(mx.nd.zeros(1, ctx or params[-1].list_ctx()[0], params[-1].dtype))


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
        widths = [max(map(len, column)) for column in zip(*table)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def feasibility_report(net: Block) -> FeasibilityReport:
    """How far each constrained weight of a network is from its manifold.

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
    >>> layer = ManifoldDense(1, in_units=2, manifold_class=Sphere)
    >>> layer.initialize()
    >>> layer.weight.set_data(mx.nd.array([[1.1, 0]]))
    >>> feasibility_report(layer)
    parameter  manifold        raw ||C||  effective ||C||
    weight     Sphere((1, 2))  2.10e-01   9.03e-03
    """
    report = FeasibilityReport()
    with mx.autograd.pause():
        for name, param in _constrained(net).items():
            weight, constraint = param.raw(), param.constraint
            violations = constraint.violation(weight), constraint.violation(constraint.A(weight))
            report[name] = Feasibility(constraint.manifold, *violations)
    return report


def _projected(name: str, param: ManifoldParameter, tolerance: float) -> NDArray:
    weight, constraint = param.raw(), param.constraint
    with mx.autograd.pause():
        try:
            projected, moved = constraint.settle(weight)
            if moved <= tolerance:
                return projected
            cause = f"projecting would move it by {moved:.3g} of its norm, above tolerance={tolerance:g}"
            remedy = "Train on with ManifoldTrainer or a larger penalty_param, or raise the tolerance"
        except InfeasibleWeightError as error:
            cause, remedy = str(error), "Go back to an earlier checkpoint, and train with ManifoldTrainer"
    violation = constraint.violation(weight)
    message = f"{name} has drifted off {constraint!r} (||C|| = {violation:.3g}): {cause}. {remedy}"
    raise InfeasibleWeightError(message, violation)


def freeze(net: Block, tolerance: float = 1e-2) -> Block:
    """An independent copy of a network with projected weights and no constraint operators.

    Its checkpoint loads into the same architecture built from stock layers, and its export runs
    without this package. `net` is untouched.

    Parameters
    ----------
    net : Block
    tolerance : float
        The most that projecting may move an effective weight, relative to its norm.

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
    if tolerance != float("inf"):
        tolerance = _checks.number("tolerance", tolerance, allow_zero=True)
    blocks.require_initialized(net)
    projected = {name: _projected(name, param, tolerance) for name, param in _constrained(net).items()}
    frozen = blocks.independent_copy(net)
    for name, param in _constrained(frozen).items():
        param.release()
        param.assign(projected[name])
    return frozen
