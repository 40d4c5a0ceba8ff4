"""A proof of how much a network can stretch distances: the product of a bound for each of its layers."""

from __future__ import annotations

from typing import Any

from mxnet.gluon import Block

from .. import _checks
from ._proof import prove
from ._weights import placement


def lipschitz_bound(net: Block, input_shape: Any) -> float:
    """An upper bound on ``||net(x) - net(y)|| / ||x - y||``, in the 2-norm and in inference mode.

    It is the product of a bound for each layer, from the weights that the forward pass uses now. It holds
    for the function in exact arithmetic. For radii, use `certify`, which also allows for rounding.

    Parameters
    ----------
    net : Block
        A layer, or nested `Sequential`s and `Residual`s of layers: dense, convolutional, pooling, activation,
        flatten, dropout and batch-norm ones, stock or from this package. Any other block may state its own
        bound in an attribute ``lipschitz_constant``: a number, or a method that takes the input's shape.
    input_shape : tuple of int
        With the batch axis. The bound holds for this shape; the layers run once, on one sample of it.

    Returns
    -------
    float

    Raises
    ------
    TypeError
        Naming a block of an unknown kind, or with a forward pass of its own, or with a forward hook.
    ValueError
        Naming a block whose weights are not finite, that cannot take its input, or whose graph is stale.

    Examples
    --------
    >>> from gluon_cdopt.lipschitz import GroupSort, OrthogonalConv2D
    >>> net = mx.gluon.nn.HybridSequential()
    >>> net.add(OrthogonalConv2D(4, 3, padding=1), GroupSort(), mx.gluon.nn.AvgPool2D())
    >>> net.initialize()
    >>> round(lipschitz_bound(net, (1, 3, 8, 8)), 3)
    0.5
    """
    dtype, contexts = placement(net) or ("float32", [None])
    return prove(net, _checks.shape("input_shape", input_shape), dtype, contexts[0]).slope
