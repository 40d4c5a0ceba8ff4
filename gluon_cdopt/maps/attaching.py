"""Putting maps on a network's weights, and taking them off."""

from __future__ import annotations

from mxnet.gluon import Block, HybridBlock, ParameterDict

from .._gluon import blocks, deconvolution
from .._gluon.attaching import require_traceable
from .._gluon.lookup import Names, find_parameters
from .._gluon.parameter import ManifoldParameter, raw_array, require_data, upkeep
from ..network import make_plain
from . import applying, statistics


def parametrize(block: Block, name: Names, weight_map: HybridBlock) -> ParameterDict:
    """Make parameters read as ``weight_map(weight)`` in a forward pass, after `A` if they are constrained.

    The new parameters are in ``block.collect_params()`` and in checkpoints, beside the original keys. They
    are initialized at once if the weight has values, and otherwise by the first batch. While they alone are
    trained, `BatchNorm` layers use their running statistics, and leave them as they are.

    Parameters
    ----------
    block : Block
    name : str or list of str
        As in `constrain`. All the matches are mapped, or none. Patterns skip the maps' own parameters.
    weight_map : HybridBlock
        From `gluon_cdopt.maps`, or any block that keeps the shape of a matrix with one row for each output.
        Each match gets its own copy, after any maps that it has.

    Returns
    -------
    ParameterDict
        The new parameters. Its ``save(filename)`` and ``load(filename)`` work across processes.

    Examples
    --------
    >>> from gluon_cdopt.maps import LowRank
    >>> net = mx.gluon.nn.HybridSequential()
    >>> net.add(mx.gluon.nn.Dense(6, in_units=8))
    >>> net.initialize()
    >>> trainer = mx.gluon.Trainer(parametrize(net, "0.weight", LowRank(2)), "adam")
    >>> print(net[0])
    Dense(8 -> 6, linear) [weight through LowRank(2)]
    """
    if not isinstance(weight_map, HybridBlock):
        raise TypeError(f"weight_map must be a HybridBlock, such as maps.LowRank(4); got {weight_map!r}")
    deconvolution.wait_until_readable()
    prepared = {}
    new: dict[str, ManifoldParameter] = {}
    for path, (owner, param) in find_parameters(block, name).items():
        require_traceable(owner, param)
        key = blocks.map_key(path, len(ManifoldParameter.adopt(param).maps))
        prepared[param] = own = applying.WeightMap(weight_map, owner, param, f"{owner.prefix}{key}.")
        if raw_array(param) is not None:
            own.fit(param)
        new.update((f"{key}.{attribute}", added) for attribute, added in own.parameters.items())
    statistics.set_trainers_aside(block)
    holders = list(blocks.named_parameters(block).values())
    for param, own in prepared.items():
        applying.attach([owner for owner, held in holders if held is param], param, own)
    statistics.watch()
    statistics.hold(block)
    return applying.Adapter(new)


def unparametrize(block: Block, name: Names, merge: bool = True) -> None:
    """Remove the maps of parameters, in place.

    Parameters
    ----------
    block : Block
    name : str or list of str
        As in `constrain`. A pattern passes over the parameters that have no map.
    merge : bool
        Whether the weight becomes what the maps make of it in inference, and is then unconstrained.
        Otherwise it and its constraint stay as they are.

    Examples
    --------
    >>> from gluon_cdopt.maps import Scale
    >>> layer = mx.gluon.nn.Dense(1, in_units=2, weight_initializer="ones")
    >>> layer.initialize()
    >>> _ = parametrize(layer, "weight", Scale(3))
    >>> unparametrize(layer, "weight")
    >>> layer.weight.data().asnumpy()
    array([[3., 3.]], dtype=float32)
    """
    found = find_parameters(block, name).items()
    if not (matches := {path: param for path, (_, param) in found if getattr(param, "maps", ())}):
        raise ValueError(f"{name} has no map; parametrize adds one")
    if merge:
        for param in matches.values():
            require_data(param)
            upkeep.require_accepted(param)
        make_plain(matches, float("inf"))
    for param in matches.values():
        param.drop_maps()
    statistics.hold(block)
