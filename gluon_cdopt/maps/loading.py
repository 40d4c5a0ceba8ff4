"""Putting a saved adapter on a network that has no maps yet."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from mxnet.gluon import Block, Parameter

from .._gluon import blocks
from .._gluon.parameter import has_shape, raw_array
from . import descriptions, files, paths, peft_reading, statistics
from .adapter import Adapter, fitting_values, store
from .applying import WeightMap, is_initialized
from .attaching import attach_all, new_map
from .peft_names import Rename


def load_adapter(net: Block, path: Any, rename: Rename | None = None) -> Adapter:
    """Build a saved adapter's maps on a network, and load them with all else that was saved.

    The base must be loaded, and a new head in place, before the call. If it fails, `net` is as it was.
    Frozen `BatchNorm` layers are held, as by `parametrize`.

    Parameters
    ----------
    net : Block
        Built as the network that the adapter was trained on.
    path : str or Path
        A file from the adapter's `save`, or a folder in which Hugging Face's PEFT saved LoRA.
    rename : callable, optional
        For PEFT's folder: from a layer's dotted path here to its module's name in PyTorch, or to None if it
        has none. By default the names are the same.

    Returns
    -------
    maps.Adapter

    Examples
    --------
    >>> import tempfile
    >>> from gluon_cdopt import freeze, maps, parametrize
    >>> layer = mx.gluon.nn.Dense(6, in_units=8)
    >>> layer.initialize()
    >>> base = freeze(layer)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     parametrize(layer, "weight", maps.LowRank(2, alpha=16)).save(f"{folder}/task.safetensors")
    ...     adapter = load_adapter(base, f"{folder}/task.safetensors")
    >>> print(base)
    Dense(8 -> 6, linear) [weight through LowRank(2, alpha=16)]
    """
    adapter = Adapter(net)
    contents = _read(net, path, rename)
    arrays = dict(contents.arrays)
    located = {location.path: location for location in paths.locations(net)}

    # Take out the values of the network's own parameters. What is left belongs to the maps.
    whole: dict[Parameter, np.ndarray] = {}
    for name in [name for name in arrays if name in located]:
        param = located[name].param
        whole[param] = fitting_values(path, name, arrays.pop(name), param)

    saved_maps = sorted(contents.maps or [], key=lambda saved: saved.place)
    record = statistics.Record(len(saved_maps))
    maps: dict[WeightMap, tuple[Any, int]] = {}
    for saved in saved_maps:
        location = _location_of_weight(path, saved, located)
        weight = location.param
        if saved.place != sum(mapped is weight for mapped, _ in maps.values()):
            raise ValueError(
                f"{path} was trained on top of another adapter's map on {saved.weight}. Call parametrize for "
                "each in the same order, and then their load; or join them with update before saving"
            )
        if weight not in whole and raw_array(weight) is None:
            raise ValueError(f"{saved.weight} has no values yet: load the base before you call load_adapter")
        key = blocks.map_key(saved.weight, saved.place)
        weight_map = new_map(descriptions.build(path, saved), location.layer, weight, key, record)
        _load_map(path, weight_map, key, weight, whole, arrays)
        maps[weight_map] = weight, saved.place
    if arrays:
        raise ValueError(
            f"{path} does not fit: it has {min(arrays)}, and the network has no such parameter. "
            "A new head must be in place before you call load_adapter"
        )
    running = statistics.of_network(net)
    adapter._add(maps, [param for param in whole if param not in running])

    # Nothing can fail from here on.
    record.start(net)
    adapter._adopt_layers()
    contexts = _contexts(net)
    for param, values in whole.items():
        store(param, values, None if is_initialized(param) else contexts)
    record.note_loaded(net, contents)
    for weight_map, (weight, _) in maps.items():
        weight_map.move_to(weight)
    attach_all(net, maps)
    return adapter


def _read(net: Block, path: Any, rename: Rename | None) -> files.Contents:
    if Path(path).is_dir():
        return peft_reading.read(path, net, rename)
    contents = files.read(path)
    if rename is not None:
        raise ValueError(f"rename is for a folder that PEFT saved, and {path} is a file")
    if contents.maps is None:
        raise ValueError(
            f"{path} does not say which maps it is for, as no file of release 0.3.0 does. "
            "Call parametrize with the same maps and settings, and then the adapter's load"
        )
    first_paths = paths.first_paths(net)
    for statistic in statistics.of_network(net):
        if first_paths[statistic] not in contents.arrays:
            raise ValueError(f"{path} does not fit: only the network has {first_paths[statistic]}")
    return contents


def _location_of_weight(
    path: Any, saved: files.SavedMap, located: dict[str, paths.Location]
) -> paths.Location:
    if saved.weight not in located:
        raise ValueError(
            f"{path} does not fit: it has a map on {saved.weight}, and the network has no such parameter"
        )
    location = located[saved.weight]
    if getattr(location.param, "maps", ()):
        raise ValueError(
            f"{saved.weight} already has a map. Read the file with that adapter's load, or remove the map "
            "with unparametrize(net, name, merge=False)"
        )
    return location


def _load_map(
    path: Any,
    weight_map: WeightMap,
    key: str,
    weight: Parameter,
    whole: dict[Parameter, np.ndarray],
    arrays: dict[str, np.ndarray],
) -> None:
    """Move the map's values out of `arrays` and into its parameters."""
    weight_shape = tuple(weight.shape) if has_shape(weight) else whole[weight].shape
    try:
        weight_map.set_shapes(weight_shape)
    except ValueError as error:
        raise ValueError(f"{path} does not fit: for its {key}, {error}") from None
    for name, param in weight_map.parameters.items():
        if f"{key}.{name}" not in arrays:
            raise ValueError(f"{path} is damaged: it lacks {key}.{name}")
        store(param, fitting_values(path, f"{key}.{name}", arrays.pop(f"{key}.{name}"), param), None)


def _contexts(net: Block) -> Any:
    """Where the base is, for a head that has not been initialized."""
    for location in paths.locations(net):
        if is_initialized(location.param):
            return location.param.list_ctx()
    return None
