"""What a step needs to know about each optimizer. One that is not named here is taken as it is."""

from __future__ import annotations

import mxnet as mx
from mxnet import optimizer as stock
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from .._gluon.updater import ENTRYWISE, StackingUpdater
from ..manifolds import Manifold
from .muon import Muon

# These give each entry a rate of its own, for a momentum that is first in their state,
_SCALE_MOMENTUM = (stock.Adam, stock.Adamax, stock.Nadam, stock.LAMB, Muon)
# and these for the gradient.
_SCALE_GRADIENT = (stock.RMSProp, stock.AdaGrad, stock.AdaDelta, stock.FTML, stock.Ftrl, stock.Signum)


def moves_only_given_rows(optimizer: stock.Optimizer) -> bool:
    """Whether a sparse gradient leaves a table's other rows alone."""
    is_known = type(optimizer) in (stock.SGD, stock.Adam, stock.AdaGrad, Muon)
    return is_known and getattr(optimizer, "lazy_update", True)


def turns_steps(optimizer: stock.Optimizer, manifold: Manifold) -> bool:
    """Whether it would lead away from an optimum on this set."""
    if not manifold.one_rate_per_block or (isinstance(optimizer, Muon) and manifold.is_spectral):
        return False
    return isinstance(optimizer, (*_SCALE_MOMENTUM, *_SCALE_GRADIENT))


def needs_decay_added(optimizer: stock.Optimizer, manifold: Manifold) -> bool:
    """Whether its weight decay is part of the loss, or would not survive the rest of the step."""
    return type(optimizer) in ENTRYWISE or manifold.has_own_metric or turns_steps(optimizer, manifold)


def momentum(updater: StackingUpdater, params: list[Parameter]) -> NDArray | None:
    if not isinstance(updater.optimizer, _SCALE_MOMENTUM):
        return None
    states = [state[0] if isinstance(state, tuple) else state for state in map(updater.state_of, params)]
    return mx.nd.stack(*states) if len(states) > 1 else states[0]


def squares_in_own_dtype(optimizer: stock.Optimizer) -> bool:
    """Whether it keeps the square of a float16 gradient in float16."""
    return not (optimizer.multi_precision or isinstance(optimizer, (stock.SGD, stock.NAG, stock.Signum)))
