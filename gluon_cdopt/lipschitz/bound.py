"""An upper bound on how much a network can stretch distances."""

from __future__ import annotations

from typing import Any

from mxnet.gluon import Block

from .. import _checks
from ._proof import prove
from ._weights import Placement, placement


def lipschitz_bound(net: Block, input_shape: Any) -> float:
    """An upper bound on ``||net(x) - net(y)|| / ||x - y||``, in the 2-norm and in inference mode.

    It is the product of a bound for each layer, from the effective weights as they are now. It holds for
    the network in exact arithmetic. For certified radii use `certify`, which also allows for rounding.

    Parameters
    ----------
    net : Block
        A layer, or layers nested in `Sequential`, `HybridSequential` and `Residual`. Dense, convolutional,
        pooling, activation, flatten, dropout and batch-norm layers are known, both Gluon's and ours. Any
        other block may state its own bound in an attribute ``lipschitz_constant``: a number, or a method
        that takes the input's shape.
    input_shape : tuple of int
        It includes the batch axis. The bound holds for inputs of this shape.

    Returns
    -------
    float

    Raises
    ------
    TypeError
        If a block is of an unknown class, replaces its class's forward pass, or has a forward hook.
    ValueError
        If a block has weights that are not finite, cannot take its input, or has changed since it was traced.

    Examples
    --------
    >>> from gluon_cdopt.lipschitz import GroupSort, OrthogonalConv2D
    >>> net = mx.gluon.nn.HybridSequential()
    >>> net.add(OrthogonalConv2D(4, 3, padding=1), GroupSort(), mx.gluon.nn.AvgPool2D())
    >>> net.initialize()
    >>> round(lipschitz_bound(net, (1, 3, 8, 8)), 3)
    0.5
    """
    dtype, contexts = placement(net, default=Placement("float32", [None]))
    proof = prove(net, _checks.shape("input_shape", input_shape), dtype, contexts[0])
    return proof.bound
