"""Opening the mapped networks and the adapters that release 0.3.0 pickled."""

from __future__ import annotations

from typing import Any, NoReturn

from mxnet.gluon import Parameter
from mxnet.gluon.nn.basic_layers import _BatchNorm

from . import adapter, applying, statistics

_NEEDS_NETWORK = (
    "this adapter was pickled by release 0.3.0, and does not know its network. "
    "Make new = maps.Adapter(net), call new.update(adapter), and use that"
)


class AdapterWithoutNetwork(adapter.Adapter):
    """An adapter of 0.3.0, which knew its parameters' paths, but neither its network nor its maps.

    It trains, saves and loads. For the rest, `update` a new `Adapter` on the network with it.
    """

    _paths: dict[str, str]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _maps={})

    def update(self, other: Any) -> None:
        self._add({}, adapter.parameter_list(other))

    def _parameters_by_path(self) -> dict[str, Parameter]:
        return {path: param for param, path in self._paths_to_save().items()}

    def _paths_to_save(self) -> dict[Parameter, str]:
        return {param: self._paths.get(name, name) for name, param in self.items()}

    def _require_same_maps(self, filename: Any, saved_maps: Any) -> NoReturn:
        raise ValueError(_NEEDS_NETWORK)

    def _described_maps(self) -> None:
        return None

    def _require_savable(self) -> None:
        pass

    def disabled(self) -> NoReturn:
        raise ValueError(_NEEDS_NETWORK)

    def save_peft(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(_NEEDS_NETWORK)


def find_name(name: str) -> Any:
    """What a pickle means by a name of the module `_gluon.mapping`."""
    if name == "Adapter":
        return AdapterWithoutNetwork
    if name == "WeightMap":
        # A held BatchNorm of this pickle comes later, and is a stock block with no other way to be updated.
        _BatchNorm.__setstate__ = _set_batch_norm_state
    if name not in ("WeightMap", "collect_params", "_collect_params_with_prefix"):
        raise AttributeError(name)
    return getattr(applying, name)


def _set_batch_norm_state(layer: _BatchNorm, state: dict[str, Any]) -> None:
    """That release overwrote `use_global_stats`, and kept the user's value beside the mapped weights."""
    vars(layer).update(state)
    if "_behind" not in state:
        return
    layer._kwargs["use_global_stats"], weights = vars(layer).pop("_behind")
    if statistics.is_frozen(layer):
        for weight in weights:
            for weight_map in weight.maps:
                weight_map.record.hold(layer)
