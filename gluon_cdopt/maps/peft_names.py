"""What PEFT calls its files, and PyTorch the layers and parameters of a Gluon network."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Optional

from mxnet.gluon import Block, Parameter, nn

from .._gluon import blocks
from . import paths

Rename = Callable[[str], Optional[str]]

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."
CONVOLUTIONS = (nn.Conv1D, nn.Conv2D, nn.Conv3D)
_TORCH_ATTRIBUTES = {"gamma": "weight", "beta": "bias"}


class Module(NamedTuple):
    """A layer of the network, with its dotted path here and its name in PyTorch."""

    path: str
    name: str | None
    layer: Block
    # Its parameters, by their names in PyTorch.
    locations: dict[str, paths.Location]
    # Those of them that another layer uses too.
    tied: set[Parameter]


def modules(net: Block, rename: Rename | None) -> list[Module]:
    """Each layer that has parameters, once."""
    if rename is not None and not callable(rename):
        raise TypeError(f"rename must be a function of a dotted path, such as a dict's get; got {rename!r}")
    found: dict[Block, Module] = {}
    users: dict[Parameter, set[Block]] = {}
    for location in paths.locations(net):
        if location.layer not in found:
            name = _renamed(location.layer_path, rename)
            found[location.layer] = Module(location.layer_path, name, location.layer, {}, set())
        attribute = location.attribute
        if isinstance(location.layer, (nn.BatchNorm, nn.LayerNorm, nn.InstanceNorm, nn.GroupNorm)):
            attribute = _TORCH_ATTRIBUTES.get(attribute, attribute)
        found[location.layer].locations.setdefault(attribute, location)
        users.setdefault(location.param, set()).add(location.layer)
    for param, layers in users.items():
        if len(layers) > 1:
            for layer in layers:
                found[layer].tied.add(param)
    _require_distinct_names(list(found.values()))
    return list(found.values())


def _renamed(path: str, rename: Rename | None) -> str | None:
    if rename is None:
        return path
    try:
        name = rename(path)
    except LookupError as error:
        raise ValueError(
            f"rename has no name for the layer {path!r}. It is asked about every layer that has parameters, "
            "and may return None for those that the adapter leaves alone, as a dict's get does"
        ) from error
    if name is not None and not isinstance(name, str):
        raise TypeError(f"rename must return a module's name or None, but for {path!r} it gave {name!r}")
    return name


def _require_distinct_names(found: list[Module]) -> None:
    paths_by_name: dict[str, str] = {}
    for module in found:
        if module.name is not None and paths_by_name.setdefault(module.name, module.path) != module.path:
            raise ValueError(
                f"rename gives both {paths_by_name[module.name]} and {module.path} the name {module.name!r}"
            )


def why_not_lora(module: Module) -> str | None:
    """Why PEFT's LoRA on this layer is not `LowRank` on its weight; None if it is."""
    if not isinstance(module.layer, (nn.Dense, nn.Embedding, *CONVOLUTIONS)):
        kind = type(module.layer).__name__
        return f"it is a {kind}, and only Dense, Embedding and Conv1D to Conv3D have LoRA in both libraries"
    if module.layer.weight in module.tied:
        return "its weight is shared with another layer, and PEFT adapts one layer where a map adapts both"
    if isinstance(module.layer, CONVOLUTIONS) and blocks.operator_options(module.layer)["num_group"] > 1:
        return "it has groups, which PEFT's LoRA mixes and a map on the weight cannot"
    return why_not_whole(module, "weight")


def why_not_whole(module: Module, attribute: str) -> str | None:
    """Why this parameter's values mean something else in PyTorch; None if they do not."""
    if module.locations[attribute].param in module.tied:
        return f"its {attribute} is shared with another layer, and PEFT would give this layer its own copy"
    is_kernel = attribute == "weight" and isinstance(module.layer, blocks.Convolution)
    if is_kernel and blocks.operator_options(module.layer)["layout"][1] != "C":
        return "its layout has the channels last, and PyTorch's has them first"
    return None


def ignores_gamma(layer: Block) -> bool:
    """Whether it is a `BatchNorm` with ``scale=False``, which multiplies by one whatever `gamma` holds."""
    return isinstance(layer, nn.BatchNorm) and blocks.operator_options(layer)["fix_gamma"]
