"""A training step from top to bottom."""

from __future__ import annotations

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from .._arrays import from_numpy
from .._gluon.updater import StackingUpdater
from .._kernels import norm
from ..errors import InfeasibleWeightError
from ..manifolds import Manifold
from ..manifolds.base import MAX_CORRECTION, row_products
from ..manifolds.restoring import RoundingError, restored
from . import optimizers
from .group import Group

MAX_STEP_HALVINGS = 8


def take_step(groups: list[Group], updater: StackingUpdater, max_step: float, tolerance: float) -> None:
    """Step loaded groups whose gradients have been screened. An exception puts back the constrained ones."""
    optimizer, kept = updater.optimizer, [group for group in groups if group.constraint is not None]
    decayed = []
    for group in kept:
        group.remember_start(optimizers.moves_only_given_rows(optimizer))
        decayed += _add_decay(group, optimizer)
        _convert_to_metric(group)
    try:
        steps = [(group.params, group.gradient, group.weight) for group in groups]
        updater.update(steps, without_decay=decayed)
        for group in kept:
            ends = group.variables("weight", is_shared=not updater.is_entrywise)
            _even_out_rates(group, ends, updater)
            _cap_and_restore(group, ends, max_step * group.params[0].lr_mult, tolerance * group.share)
            group.write_back("weight")
    except BaseException:  # A notebook's stop button too.
        for group in kept:
            for old, new in zip(group.start, group.variables("weight")):
                new[...] = old
            group.write_back("weight")
        raise
    for group in groups:
        group.store()


def _add_decay(group: Group, optimizer: mx.optimizer.Optimizer) -> list[Parameter]:
    """Put weight decay in the gradient, as a loss on the effective weight. Returns the weights so served.

    On the raw weight it would point partly off the manifold, and move the optimum.
    """
    manifold, decay = group.manifold, optimizer.wd * group.params[0].wd_mult
    if not decay or not (manifold.has_constant_norm or optimizers.needs_decay_added(optimizer, manifold)):
        return []
    if not manifold.has_constant_norm and optimizer.rescale_grad and _has_gradient(group):
        group.gradient = group.gradient.copy()
        for start, gradient in zip(group.start, group.variables("gradient")):
            X = from_numpy(start, ctx=mx.cpu())
            X.attach_grad()
            with mx.autograd.record():
                loss = manifold.A(X).square()
            loss.backward()
            gradient += decay / (2 * optimizer.rescale_grad) * X.grad.asnumpy()
        group.write_back("gradient")
    return group.params


def _has_gradient(group: Group) -> bool:
    return group.rows is not None or group.gradient.stype == "default"


def _convert_to_metric(group: Group) -> None:
    if group.manifold.has_own_metric and _has_gradient(group):
        group.gradient = group.gradient.copy()
        for start, gradient in zip(group.start, group.variables("gradient", is_shared=False)):
            gradient[...] = group.manifold.riemannian_gradient(start, gradient)
        group.write_back("gradient")


def _even_out_rates(group: Group, ends: list[np.ndarray], updater: StackingUpdater) -> None:
    """Keep, of each block's step, the part along the momentum that the optimizer scaled entry by entry.

    At an optimum on a boundary the gradient points straight out. Once turned, it would lead away.
    """
    if not (optimizers.turns_steps(updater.optimizer, group.manifold) and _has_gradient(group)):
        return
    momentum = optimizers.momentum(updater, group.params)
    group.momentum = group.gradient if momentum is None else momentum
    for variables in zip(group.start, ends, group.variables("momentum")):
        old, new, direction = (X.reshape(-1, group.manifold.block_size) for X in variables)
        new -= old
        squares, overlaps = row_products(direction, direction), row_products(new, direction)
        np.multiply(direction, np.where(squares == 0, 0, -np.abs(overlaps) / squares), out=new)
        new += old


def _cap_and_restore(group: Group, ends: list[np.ndarray], fraction: float, tolerance: float) -> None:
    for old, new in zip(group.start, ends):
        if (end := group.manifold.retract(old, new, fraction, tolerance)) is None:
            for param, manifold, start, capped in group.pieces(old, new):
                capped[...] = _halved_until_feasible(param, manifold, start, capped, tolerance).asnumpy()
        elif end is not new:
            new[...] = end


def _halved_until_feasible(
    param: Parameter, manifold: Manifold, old: np.ndarray, new: np.ndarray, tolerance: float
) -> NDArray:
    """The end of a step that the manifold has no cheap way to restore."""
    try:  # The weight may have been written to in place.
        start = restored(manifold, from_numpy(old, ctx=mx.cpu()), tolerance)
    except InfeasibleWeightError as error:
        raise InfeasibleWeightError(f"cannot keep {param.name} feasible: {error}", error.violation) from None
    if not np.isfinite(new).all():
        raise FloatingPointError(
            f"the optimizer's step makes the weight {param.name} infinite or NaN, so the constrained "
            "weights were put back. Training has diverged: resume from a checkpoint, at a lower learning rate"
        )
    step, cause = from_numpy(new - old, ctx=mx.cpu()), ""
    for _ in range(MAX_STEP_HALVINGS):
        try:
            point = restored(manifold, start + step, tolerance)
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
