"""The adapter: all that a task trains in a network, and its file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, ParameterDict

from .._arrays import from_numpy, in_current_mode
from .._gluon import attaching, blocks, graphs
from .._gluon.parameter import ManifoldParameter, require_data
from ..errors import InfeasibleWeightError
from . import descriptions, files, paths, peft_writing, statistics
from .applying import WeightMap, is_initialized
from .peft_names import Rename


class Adapter(ParameterDict):
    """The parameters that a task trains in a network: those of some maps, and any that `update` has added.

    `parametrize` and `load_adapter` return one. A `Trainer` takes it as it takes any `ParameterDict`.

    Parameters
    ----------
    net : Block
        The network whose dotted paths name the parameters in a file. The adapter starts empty.

    Examples
    --------
    >>> from gluon_cdopt import parametrize
    >>> from gluon_cdopt.maps import LowRank
    >>> net = mx.gluon.nn.HybridSequential()
    >>> net.add(mx.gluon.nn.Dense(6, in_units=8), mx.gluon.nn.Dense(2, in_units=6))
    >>> net.initialize()
    >>> adapter = Adapter(net)
    >>> adapter.update(parametrize(net[0], "weight", LowRank(2)))
    >>> adapter.update(net[1].collect_params())
    >>> [param.shape for param in adapter.values()]
    [(6, 2), (8, 2), (2, 6), (2,)]
    """

    def __init__(self, net: Block) -> None:
        if not isinstance(net, Block):
            raise TypeError(f"net must be a Gluon Block, got {type(net).__name__}")
        super().__init__()
        self._net = net
        # For each map: its weight, and how many maps come before it there.
        self._maps: dict[WeightMap, tuple[ManifoldParameter, int]] = {}

    def update(self, other: Any) -> None:
        """Add parameters of the network, which are then trained whole and saved with the maps.

        Parameters
        ----------
        other : ParameterDict, Adapter, Parameter or list of Parameter
            Another adapter brings its maps with it, and so does any parameter of a map.
        """
        params = parameter_list(other)
        in_network = paths.first_paths(self._net)
        wanted_maps = other._maps if isinstance(other, Adapter) else {}
        for param in [*params, *(weight for weight, _ in wanted_maps.values())]:
            if param not in in_network:
                raise ValueError(
                    f"{param.name} is not in the {type(self._net).__name__} that was given to parametrize, "
                    "so it has no dotted path to be saved under. Give parametrize the whole network"
                )
        given = set(params)
        found = {}
        for weight in in_network:
            for place, weight_map in enumerate(getattr(weight, "maps", ())):
                if weight_map in wanted_maps or not given.isdisjoint(weight_map.parameters.values()):
                    found[weight_map] = weight, place
        self._add(found, params)
        self._adopt_layers()

    def _add(self, maps: Mapping[WeightMap, tuple[ManifoldParameter, int]], params: list[Parameter]) -> None:
        own = [param for weight_map in maps for param in weight_map.parameters.values()]
        by_name = dict(self.items())
        for param in [*own, *params]:
            if by_name.setdefault(param.name, param) is not param:
                raise ValueError(
                    f"the adapter has another parameter named {param.name}, and a trainer could not tell "
                    "the two apart. Give one of their blocks another prefix"
                )
        super().update(by_name)
        self._maps.update(maps)

    def _adopt_layers(self) -> None:
        """Mend the added parameters' layers: in stock Gluon, a bias that trains alone gets no gradient."""
        own = set(self.values())
        for location in paths.locations(self._net):
            if location.param in own:
                attaching.adopt_parameters(location.layer)

    def save(self, filename: Any) -> None:
        """Write one safetensors file: these parameters, the running statistics, and the maps' settings.

        If anything fails, or a value is NaN or infinite, a file that was there stays as it was.

        Parameters
        ----------
        filename : str or Path
        """
        self._require_savable()
        for weight_map, (weight, _) in self._maps.items():
            if weight_map in weight.maps:
                weight_map.catch_up(weight)
        to_save = self._paths_to_save()
        arrays = {path: _saved_values(path, param) for param, path in to_save.items()}
        records = self._records()
        unmoved = tuple(path for param, path in to_save.items() if statistics.is_unmoved(param, records))
        files.write(filename, files.Contents(arrays, self._described_maps(), unmoved))

    def load(self, filename: Any, ctx: Any = None) -> None:
        """Read what `save` wrote for the same maps, with the same settings, and the same added parameters.

        A file that does not fit raises `ValueError`, and changes nothing.

        Parameters
        ----------
        filename : str or Path
        ctx : Context or list of Context, optional
            Where to put parameters that are not initialized yet.
        """
        if Path(filename).is_dir():
            raise ValueError(f"{filename} is a folder. For one that PEFT saved, call load_adapter")
        self._require_attached("load")
        contents = files.read(filename)
        wanted = self._paths_to_save()
        if contents.maps is None:
            wanted = {param: path for param, path in wanted.items() if param in self.values()}
        else:
            self._require_same_maps(filename, contents.maps)
        # Release 0.3.0 saved an added parameter under its full name.
        known = {**{param.name: param for param in wanted}, **self._parameters_by_path()}
        arrays = {}
        for path, values in contents.arrays.items():
            if known.get(path) not in wanted:
                raise ValueError(
                    f"{filename} does not fit: only the file has {path}. If that is a parameter of the "
                    "network, add it with adapter.update first"
                )
            arrays[known[path]] = fitting_values(filename, path, values, known[path])
        for param, path in wanted.items():
            if param not in arrays:
                raise ValueError(f"{filename} does not fit: only this adapter has {path}")
            _require_contexts(param, ctx)
        # The maps go last, since a WeightNorm starts again when its weight is loaded.
        of_maps = self._parameters_of_maps()
        for param in sorted(arrays, key=of_maps.__contains__):
            store(param, arrays[param], ctx)
        for record in self._records():
            record.note_loaded(self._net, contents)

    def save_peft(self, folder: Any, rename: Rename | None = None) -> None:
        """Write the adapter as Hugging Face's PEFT writes LoRA. What PEFT cannot express is an error.

        Parameters
        ----------
        folder : str or Path
            It is made if need be, and gets ``adapter_config.json`` and ``adapter_model.safetensors``.
        rename : callable, optional
            From a layer's dotted path here to its module's name in PyTorch, or to None if it has none.
            By default the names are the same.
        """
        self._require_attached("save for PEFT")
        self._require_savable()
        for param, path in self._paths_to_save().items():
            _saved_values(path, param)
        of_maps = self._parameters_of_maps()
        running = statistics.of_network(self._net)
        added = [param for param in self.values() if param not in of_maps and param not in running]
        records = self._records()
        moved = [param for param in running if not statistics.is_unmoved(param, records)]
        peft_writing.write(folder, self._net, set(self._maps), [*added, *moved], rename)

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        """A context in which the weights read without this adapter's maps.

        Added parameters and running statistics stay as they are.
        """
        self._require_attached("disable")
        enabled = [weight_map for weight_map in self._maps if not weight_map.is_disabled]
        self._set_disabled(enabled, True)
        try:
            yield
        finally:
            self._set_disabled(enabled, False)

    def _set_disabled(self, maps: list[WeightMap], is_disabled: bool) -> None:
        for weight_map in maps:
            weight, _ = self._maps[weight_map]
            weight_map.is_disabled = is_disabled
            graphs.invalidate(weight)

    def _records(self) -> set[statistics.Record]:
        return {weight_map.record for weight_map in self._maps}

    def _parameters_of_maps(self) -> set[Parameter]:
        return {param for weight_map in self._maps for param in weight_map.parameters.values()}

    def _parameters_by_path(self) -> dict[str, Parameter]:
        return paths.by_path(self._net)

    def _paths_to_save(self) -> dict[Parameter, str]:
        """The adapter's parameters and the network's running statistics, each with its dotted path."""
        known = paths.first_paths(self._net)
        for weight_map, (weight, place) in self._maps.items():
            # A map that has been removed is no longer found from the network, and can still be saved.
            key = blocks.map_key(self._path_of(weight, known), place)
            known.update({param: f"{key}.{name}" for name, param in weight_map.parameters.items()})
        wanted = [*self.values(), *statistics.of_network(self._net)]
        return {param: self._path_of(param, known) for param in wanted}

    def _path_of(self, param: Parameter, known: Mapping[Parameter, str]) -> str:
        if param not in known:
            raise ValueError(
                f"{param.name} is no longer in the network. Build a new maps.Adapter(net), and update it "
                "with the parameters that are"
            )
        return known[param]

    def _described_maps(self) -> list[files.SavedMap] | None:
        known = paths.first_paths(self._net)
        return [
            descriptions.describe(weight_map.block, known[weight], place)
            for weight_map, (weight, place) in self._maps.items()
        ]

    def _require_same_maps(self, filename: Any, saved_maps: list[files.SavedMap]) -> None:
        named = self._parameters_by_path()
        ours = {(named[each.weight], each.place): each for each in self._described_maps() or []}
        for saved in saved_maps:
            own = ours.pop((named.get(saved.weight), saved.place), None)
            if own is None:
                key = blocks.map_key(saved.weight, saved.place)
                raise ValueError(f"{filename} does not fit: only the file has the map {key}")
            if (own.class_name, own.settings) != (saved.class_name, saved.settings):
                raise ValueError(
                    f"{filename} does not fit: it has {descriptions.as_text(saved)} on {saved.weight}, where "
                    f"this adapter has {descriptions.as_text(own)}. Give parametrize the file's settings, or "
                    "let load_adapter build the maps"
                )
        if ours:
            keys = ", ".join(blocks.map_key(own.weight, own.place) for own in ours.values())
            raise ValueError(f"{filename} does not fit: only this adapter has the map {keys}")

    def _require_attached(self, action: str) -> None:
        for weight_map, (weight, _) in self._maps.items():
            if weight_map not in weight.maps:
                raise ValueError(
                    f"cannot {action} this adapter: unparametrize has removed its map from {weight.name}. "
                    "Call load_adapter or parametrize for a new one"
                )

    def _require_savable(self) -> None:
        in_file = {param.name for param in statistics.of_network(self._net)}
        for weight_map, (weight, _) in self._maps.items():
            lacking = sorted(weight_map.record.trained_beside - in_file)
            if lacking:
                raise ValueError(
                    f"the maps were trained inside a larger block, whose running statistics the file would "
                    f"lack, such as {lacking[0]}. Give parametrize the whole network. To keep this training, "
                    "make whole = maps.Adapter(network), call whole.update(adapter), and save that"
                )
            if weight_map not in weight.maps and weight in self.values():
                raise ValueError(
                    f"cannot save this adapter: it holds both {weight.name} and a map that unparametrize has "
                    "removed from it, and may have merged into it. Use save_parameters"
                )


def parameter_list(given: Any) -> list[Parameter]:
    if isinstance(given, (ParameterDict, Mapping)):
        given = given.values()
    is_collection = isinstance(given, Iterable) and not isinstance(given, str)
    params = list(given) if is_collection else [given]
    for param in params:
        if not isinstance(param, Parameter):
            raise TypeError(
                "update takes parameters, such as net.head.collect_params(), or another adapter; "
                f"got {type(param).__name__}"
            )
    return params


def _saved_values(path: str, param: Parameter) -> np.ndarray:
    require_data(param)
    with mx.autograd.pause():
        values = param._reduce().asnumpy()
    if not np.isfinite(values).all():
        raise InfeasibleWeightError(
            f"{path} holds NaN or infinity, so nothing was saved. Go back to the last checkpoint"
        )
    return values


def fitting_values(source: Any, path: str, values: np.ndarray, param: Parameter) -> np.ndarray:
    """`values` in the dtype of `param`, if they are finite and have its shape, as far as that is known."""
    shape = tuple(param.shape or values.shape)
    fits = len(shape) == values.ndim and all(
        size <= 0 or size == given for size, given in zip(shape, values.shape)
    )
    if not fits or values.size == 0:
        raise ValueError(f"{source} does not fit: its {path} has shape {values.shape}, and not {shape}")
    with np.errstate(over="ignore"):
        values = values.astype(param.dtype)
    if not np.isfinite(values).all():
        raise ValueError(f"{source} cannot be loaded: its {path} holds NaN or infinity")
    return values


def _require_contexts(param: Parameter, ctx: Any) -> None:
    if ctx is None or not is_initialized(param):
        return
    contexts = [ctx] if isinstance(ctx, mx.Context) else ctx
    if set(contexts) != set(param.list_ctx()):
        raise ValueError(f"cannot load {param.name} onto {ctx}: it is on {param.list_ctx()}. Leave out ctx")


def store(param: Parameter, values: np.ndarray, ctx: Any) -> None:
    with mx.autograd.pause():
        param._load_init(in_current_mode(from_numpy(values, ctx=mx.cpu())), ctx)
