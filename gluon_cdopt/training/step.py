"""What a step does to the weights, once `ManifoldTrainer` has accepted the batch."""

from __future__ import annotations

import mxnet as mx
import numpy as np
from mxnet import optimizer as stock
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from .._arrays import from_numpy
from .._kernels import norm
from ..errors import InfeasibleWeightError
from ..manifolds import Manifold
from ..manifolds.base import MAX_CORRECTION, row_products
from ..manifolds.restoring import RoundingError, project_if_needed
from .group import ConstrainedGroup, Group
from .muon import Muon
from .updater import ENTRYWISE, StackingUpdater

MAX_STEP_HALVINGS = 8
# These optimizers give each entry a rate of its own, and apply it to the momentum, their first state.
SCALE_MOMENTUM = (stock.Adam, stock.Adamax, stock.Nadam, stock.LAMB, Muon)
# These do too, and apply it to the gradient. An optimizer that is in neither list is taken as it is.
SCALE_GRADIENT = (stock.RMSProp, stock.AdaGrad, stock.AdaDelta, stock.FTML, stock.Ftrl, stock.Signum)


def take_step(groups: list[Group], updater: StackingUpdater, max_step: float, tolerance: float) -> None:
    """Step the first context's weights. An exception puts the constrained ones back."""
    if not groups:
        return
    optimizer = updater.optimizer
    constrained = [group for group in groups if isinstance(group, ConstrainedGroup)]
    already_decayed = []
    for group in constrained:
        group.remember_start(_moves_only_given_rows(optimizer))
        if _takes_over_decay(group, optimizer):
            _add_decay_to_gradient(group, optimizer)
            already_decayed += group.params
        _convert_to_metric(group)
    try:
        updater.update(groups, without_decay=already_decayed)
        for group in constrained:
            # An entrywise optimizer reads no weight after it has written it.
            ends = group.variables("weight", may_have_readers=not updater.is_entrywise)
            _keep_direction(group, ends, updater)
            _cap_and_restore(group, ends, max_step, tolerance)
            group.write_back("weight")
    except BaseException:  # That includes a notebook's stop button.
        for group in constrained:
            group.return_to_start()
        raise
    for updated in groups:
        updated.store()


def _moves_only_given_rows(optimizer: stock.Optimizer) -> bool:
    """Whether a sparse gradient leaves a table's other rows alone."""
    is_known = type(optimizer) in (stock.SGD, stock.Adam, stock.AdaGrad, Muon)
    return is_known and getattr(optimizer, "lazy_update", True)


def _takes_over_decay(group: ConstrainedGroup, optimizer: stock.Optimizer) -> bool:
    """Whether we apply weight decay in place of the optimizer, whose decay of `W` would move the optimum.

    An optimizer with a decoupled decay keeps it, unless a later stage of the step would discard it.
    """
    if not optimizer.wd * group.params[0].wd_mult:
        return False
    manifold = group.manifold
    return (
        manifold.has_constant_norm
        or type(optimizer) in ENTRYWISE
        or manifold.has_own_metric
        or _changes_direction(optimizer, manifold)
    )


def _add_decay_to_gradient(group: ConstrainedGroup, optimizer: stock.Optimizer) -> None:
    """Add the gradient of ``wd / 2 * ||A(W)||^2``. On a set of constant norm, that is zero."""
    if group.manifold.has_constant_norm or not optimizer.rescale_grad or not group.has_gradient:
        return
    decay = optimizer.wd * group.params[0].wd_mult
    group.gradient = group.gradient.copy()
    for start, gradient in zip(group.start, group.variables("gradient")):
        X = from_numpy(start, ctx=mx.cpu())
        X.attach_grad()
        with mx.autograd.record():
            loss = group.manifold.A(X).square()
        loss.backward()
        gradient += decay / (2 * optimizer.rescale_grad) * X.grad.asnumpy()
    group.write_back("gradient")


def _convert_to_metric(group: ConstrainedGroup) -> None:
    if not (group.manifold.has_own_metric and group.has_gradient):
        return
    group.gradient = group.gradient.copy()
    for start, gradient in zip(group.start, group.variables("gradient", may_have_readers=False)):
        gradient[...] = group.manifold.riemannian_gradient(start, gradient)
    group.write_back("gradient")


def _changes_direction(optimizer: stock.Optimizer, manifold: Manifold) -> bool:
    """Whether the optimizer's rate for each entry would move the optimum on this set."""
    if not manifold.one_rate_per_block:
        return False
    if isinstance(optimizer, Muon) and manifold.is_spectral:  # It keeps the gradient's singular vectors.
        return False
    return isinstance(optimizer, SCALE_MOMENTUM + SCALE_GRADIENT)


def _keep_direction(group: ConstrainedGroup, ends: list[np.ndarray], updater: StackingUpdater) -> None:
    """Adam scales each entry by its own rate, which changes the step's direction.

    At a boundary that moves the optimum, so we keep only the part of each block's step that lies along
    the momentum; or along the gradient, for an optimizer that has no momentum.
    """
    if not (_changes_direction(updater.optimizer, group.manifold) and group.has_gradient):
        return
    has_momentum = isinstance(updater.optimizer, SCALE_MOMENTUM)
    group.direction = updater.first_state(group.params) if has_momentum else group.gradient
    for variables in zip(group.start, ends, group.variables("direction")):
        start, end, direction = (X.reshape(-1, group.manifold.block_size) for X in variables)
        step = np.subtract(end, start, out=end)
        squares = row_products(direction, direction)
        lengths = np.where(squares == 0, 0, np.abs(row_products(step, direction)) / squares)
        np.multiply(direction, -lengths, out=step)
        np.add(start, step, out=end)


def _cap_and_restore(
    group: ConstrainedGroup, ends: list[np.ndarray], max_step: float, tolerance: float
) -> None:
    """Shorten each step to its cap, and bring its end within tolerance, in place."""
    fraction = max_step * group.params[0].lr_mult
    tolerance *= group.share_of_tolerance
    for start, end in zip(group.start, ends):
        point = group.manifold.retract(start, end, fraction, tolerance)
        if point is None:  # The manifold has no cheap way, and `end` holds the capped step.
            for param, manifold, own_start, own_end in group.members(start, end):
                own_end[...] = _halve_until_feasible(param, manifold, own_start, own_end, tolerance).asnumpy()
        elif point is not end:
            end[...] = point


def _halve_until_feasible(
    param: Parameter, manifold: Manifold, old: np.ndarray, new: np.ndarray, tolerance: float
) -> NDArray:
    """Project the end of the step. If no feasible point is near it, try half the step, and so on."""
    try:  # A write through DLPack may have left even the start infeasible.
        start = project_if_needed(manifold, from_numpy(old, ctx=mx.cpu()), tolerance)
    except InfeasibleWeightError as error:
        raise InfeasibleWeightError(f"cannot keep {param.name} feasible: {error}", error.violation) from None
    if not np.isfinite(new).all():
        raise FloatingPointError(
            f"the optimizer's step makes the weight {param.name} infinite or NaN, so the constrained "
            "weights were put back. Training has diverged: resume from a checkpoint, at a lower learning rate"
        )
    step = from_numpy(new - old, ctx=mx.cpu())
    for _ in range(MAX_STEP_HALVINGS):
        try:
            point = project_if_needed(manifold, start + step, tolerance)
            distance = norm(point - start)
            if distance <= 2 * norm(step) + MAX_CORRECTION / 2 * norm(start):
                return point
            cause = f"the nearest feasible point found is {distance:.3g} away. Lower the learning rate"
        except RoundingError as error:
            cause = str(error)
            param.warn("stuck", f"is stuck, with its steps shortened or dropped: {cause}")
        except InfeasibleWeightError as error:
            cause = str(error)
        step = step / 2
    param.warn("stuck", f"is stuck, and even {0.5**MAX_STEP_HALVINGS:.1%} of its step was dropped: {cause}")
    return start
