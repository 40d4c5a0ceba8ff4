"""Writing an adapter as the folder in which PEFT saves LoRA."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, nn

from .._files import write_files
from .._gluon import blocks
from ..network import effective_weight
from . import files, peft_names
from .applying import WeightMap
from .blocks import LowRank, WeightNorm
from .peft_names import CONFIG_FILE, KEY_PREFIX, WEIGHTS_FILE, Module, Rename

# The layers whose parameters mean the same as those of a module in PyTorch.
_WHOLE_LAYERS = (nn.Dense, nn.Embedding, blocks.Convolution, nn.BatchNorm, nn.LayerNorm, nn.InstanceNorm)


def write(
    folder: Any, net: Block, maps: set[WeightMap], whole: list[Parameter], rename: Rename | None
) -> None:
    """Write `maps`, and the parameters in `whole` as they are."""
    modules = peft_names.modules(net, rename)
    targets: list[Module] = []
    to_save: list[Module] = []
    arrays = {}
    for module in modules:
        params = [location.param for location in module.locations.values()]
        is_target = any(not maps.isdisjoint(getattr(param, "maps", ())) for param in params)
        if not is_target and set(params).isdisjoint(whole):
            continue
        try:
            if not module.name:
                raise ValueError("it has no name in PyTorch. Pass a rename that gives it one")
            if is_target:
                own = {**_lora_arrays(module, maps), **_arrays_beside_lora(module, whole)}
                targets.append(module)
            else:
                own = _whole_arrays(module, modules)
                to_save.append(module)
        except ValueError as error:
            raise ValueError(f"PEFT cannot express {module.path or 'this layer'}: {error}") from None
        arrays.update({f"{KEY_PREFIX}{module.name}.{key}": values for key, values in own.items()})
    if not targets or sum(len(module.layer.weight.maps) for module in targets) != len(maps):
        raise ValueError("PEFT needs at least one LowRank on a layer's weight, and no map on another map")
    has_biases = any(key.endswith(".base_layer.bias") for key in arrays)
    config = _config(targets, to_save, has_biases)
    contents = {
        Path(folder, CONFIG_FILE): json.dumps(config, indent=2).encode(),
        Path(folder, WEIGHTS_FILE): files.serialize(arrays, {"format": "pt"}),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_files(contents)


def _config(targets: list[Module], to_save: list[Module], has_biases: bool) -> dict[str, Any]:
    with_dora = [module for module in targets if len(module.layer.weight.maps) == 2]
    without_dora = [module for module in targets if len(module.layer.weight.maps) == 1]
    if with_dora and without_dora:
        raise ValueError(
            f"PEFT's use_dora is for all layers or none, but {with_dora[0].path} has a WeightNorm "
            f"and {without_dora[0].path} has not"
        )
    # PEFT takes a plain name to mean every module whose name ends with it, so we give exact patterns.
    low_ranks = {re.escape(str(module.name)): module.layer.weight.maps[0].block for module in targets}
    first, *_ = low_ranks.values()
    return {
        "peft_type": "LORA",
        "target_modules": "|".join(low_ranks),
        "r": first.rank,
        "lora_alpha": first.alpha,
        "rank_pattern": {
            f"^{name}": each.rank for name, each in low_ranks.items() if each.rank != first.rank
        },
        "alpha_pattern": {
            f"^{name}": each.alpha for name, each in low_ranks.items() if each.alpha != first.alpha
        },
        "use_dora": bool(with_dora),
        "bias": "lora_only" if has_biases else "none",
        "modules_to_save": [module.name for module in to_save] or None,
    }


def _lora_arrays(module: Module, maps: set[WeightMap]) -> dict[str, np.ndarray]:
    obstacle = peft_names.why_not_lora(module)
    if obstacle is not None:
        raise ValueError(obstacle)
    for attribute, location in module.locations.items():
        if attribute != "weight" and blocks.named_maps(attribute, location.param):
            raise ValueError(f"its {attribute} has a map, and LoRA is for weights")
    weight = module.layer.weight
    if not maps.issuperset(weight.maps):
        raise ValueError("its weight also has another adapter's map")
    is_embedding = isinstance(module.layer, nn.Embedding)
    classes = [type(weight_map.block) for weight_map in weight.maps]
    is_dora = classes == [LowRank, WeightNorm] and not is_embedding
    if classes != [LowRank] and not is_dora:
        raise ValueError(
            f"its weight goes through {' and '.join(map(str, weight.maps))}. PEFT's LoRA is one LowRank, "
            "and its DoRA adds a WeightNorm on a dense layer or a convolution"
        )
    low_rank = weight.maps[0].block
    u, v = _values(low_rank.u), _values(low_rank.v)
    if "s" in weight.maps[0].parameters:
        u = u @ _values(low_rank.s)
    if is_embedding:
        return {"lora_embedding_A": u.T, "lora_embedding_B": v}
    ones = (1,) * (len(weight.shape) - 2)
    arrays = {
        "lora_A.weight": v.T.reshape(-1, *weight.shape[1:]),
        "lora_B.weight": u.reshape(*u.shape, *ones),
    }
    if is_dora:
        lengths = _values(weight.maps[1].block.length)
        arrays["lora_magnitude_vector"] = lengths.reshape(1, -1, *ones) if ones else lengths
    return arrays


def _arrays_beside_lora(module: Module, whole: list[Parameter]) -> dict[str, np.ndarray]:
    """A module with LoRA cannot be in `modules_to_save`. PEFT still saves its bias, or its table."""
    arrays = {}
    for attribute, location in module.locations.items():
        param = location.param
        if param not in whole:
            continue
        if attribute != "bias" and not isinstance(module.layer, nn.Embedding):
            raise ValueError(f"its {attribute} is trained whole, and has a map too")
        obstacle = peft_names.why_not_whole(module, attribute)
        if obstacle is not None:
            raise ValueError(obstacle)
        with mx.autograd.pause():
            arrays[f"base_layer.{attribute}"] = param.constraint.A(param.preview()).asnumpy()
    return arrays


def _whole_arrays(module: Module, modules: list[Module]) -> dict[str, np.ndarray]:
    """All the arrays of a module, which PEFT requires of one in `modules_to_save`."""
    if not isinstance(module.layer, _WHOLE_LAYERS):
        raise ValueError(f"the parameters of a {type(module.layer).__name__} have no like in PyTorch")
    for other in modules:
        if other is not module and f".{module.name}." in f".{other.name}.":
            raise ValueError(f"in modules_to_save, its name {module.name!r} would also match {other.name!r}")
    arrays = {}
    for attribute, location in module.locations.items():
        obstacle = peft_names.why_not_whole(module, attribute)
        if obstacle is not None:
            raise ValueError(obstacle)
        if getattr(location.param, "maps", ()):
            raise ValueError(f"its {attribute} has another adapter's map")
        arrays[attribute] = _values(location.param)
    if isinstance(module.layer, nn.BatchNorm):
        arrays["num_batches_tracked"] = np.array(0, np.int64)
    if peft_names.ignores_gamma(module.layer):
        arrays["weight"] = np.ones_like(arrays["weight"])
    return arrays


def _values(param: Parameter) -> np.ndarray:
    with mx.autograd.pause():
        return effective_weight(param, param.list_ctx()[0]).asnumpy()
