"""Reading a folder in which PEFT saved LoRA, as the contents of an adapter's file."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from mxnet.gluon import Block, nn

from .._gluon import blocks
from . import descriptions, files, peft_names
from .blocks import LowRank, WeightNorm
from .peft_names import CONFIG_FILE, KEY_PREFIX, WEIGHTS_FILE, Module, Rename

# Any other setting is refused unless it is off, so one that a later PEFT adds is never passed over.
KNOWN_SETTINGS = {
    # This file reads these.
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("fan_in_fan_out", "init_lora_weights"),
    # These choose what is saved, which the names of the arrays show.
    *(
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "modules_to_save",
        "bias",
    ),
    # These change no prediction.
    *("task_type", "base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "runtime_config"),
    # These always have a value, which counts only beside `megatron_config` and `use_qalora`.
    *("megatron_core", "qalora_group_size"),
}
# PEFT's other ways to initialize, such as PiSSA, also change the base's weights.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")


def read(folder: Any, net: Block, rename: Rename | None) -> files.Contents:
    config = _read_config(Path(folder))
    modules = {module.name: module for module in peft_names.modules(net, rename)}
    arrays: dict[str, np.ndarray] = {}
    maps: list[files.SavedMap] = []
    for name, saved in _arrays_by_module(Path(folder)).items():
        if name not in modules:
            examples = ", ".join(repr(known) for known in list(modules)[:3])
            raise ValueError(
                f"{folder} has the module {name!r}, and no layer of the network has that name; they have "
                f"{examples} and so on. Pass a rename that gives it to one. A new head must be in place first"
            )
        module = modules[name]
        try:
            if any(key.startswith("lora_") for key in saved):
                _take_lora(module, saved, config, arrays, maps)
            _take_whole(module, saved, config, arrays)
        except (ValueError, TypeError, re.error) as error:
            raise ValueError(f"cannot load {name} from {folder} onto {module.path}: {error}") from None
    if not maps:
        raise ValueError(f"{Path(folder, WEIGHTS_FILE)} holds no LoRA weights")
    return files.Contents(arrays, maps)


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG_FILE
    if not path.is_file():
        raise ValueError(f"{folder} is not a folder that PEFT saved: it has no {CONFIG_FILE}")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is cut short, or is not JSON ({error})") from None
    kind = config.get("peft_type") if isinstance(config, dict) else None
    if kind != "LORA":
        raise ValueError(f"{path} has peft_type={kind!r}, and load_adapter reads only 'LORA'")
    for name, value in config.items():
        if value and name not in KNOWN_SETTINGS:
            raise ValueError(
                f"{path} sets {name}={value!r}, which no map here follows. Merge that adapter in PEFT, "
                "and load the merged weights as the base"
            )
    init = config.get("init_lora_weights", True)
    if init not in _INITS_THAT_KEEP_THE_BASE:
        raise ValueError(
            f"{path} sets init_lora_weights={init!r}, which changes the base's weights too. Save it in PEFT "
            "with path_initial_model_for_weight_conversion, or merge it there"
        )
    return config


def _arrays_by_module(folder: Path) -> dict[str, dict[str, np.ndarray]]:
    """For each module's name, its arrays under keys such as "lora_A.weight" and "bias"."""
    path = folder / WEIGHTS_FILE
    if not path.is_file():
        raise ValueError(
            f"{folder} has no {WEIGHTS_FILE}. An adapter_model.bin is a pickle, which is not read: "
            "load it in PEFT and save it again"
        )
    grouped: dict[str, dict[str, np.ndarray]] = {}
    for key, values in files.deserialize(path, path.read_bytes()).items():
        # With bias="all", PEFT also writes the bias of a module in `modules_to_save` under these two names.
        if re.search(r"\.(original_module|modules_to_save)\.", key):
            continue
        # PEFT wraps a module that it adapts, and keeps the module itself in the wrapper as "base_layer".
        parts = re.fullmatch(r"(.*?)(?:\.base_layer)?\.(lora_[AB]\.\w+|[^.]+)", key.removeprefix(KEY_PREFIX))
        if parts is None or not key.startswith(KEY_PREFIX):
            raise ValueError(f"{path} holds {key}, which is not named as PEFT names a module's parameter")
        grouped.setdefault(parts[1], {})[parts[2]] = values
    return grouped


def _take_lora(
    module: Module,
    saved: dict[str, np.ndarray],
    config: dict[str, Any],
    arrays: dict[str, np.ndarray],
    maps: list[files.SavedMap],
) -> None:
    """Move a module's LoRA out of `saved`, and into `arrays` and `maps`."""
    obstacle = peft_names.why_not_lora(module)
    if obstacle is not None:
        raise ValueError(obstacle)
    is_embedding = isinstance(module.layer, nn.Embedding)
    if is_embedding:  # PEFT adds the transpose of B A to the table.
        u = _take(saved, "lora_embedding_A").T
        v = _take(saved, "lora_embedding_B")
    else:
        down, up = _take(saved, "lora_A.weight"), _take(saved, "lora_B.weight")
        _require_same_kernel(module, down)
        u = up.reshape(len(up), -1)
        v = down.reshape(len(down), -1).T
    rank = _setting_for(module, config, "rank_pattern", "r")
    alpha = _setting_for(module, config, "alpha_pattern", "lora_alpha")
    if config.get("use_rslora"):  # It scales by alpha / sqrt(rank), and LowRank by alpha / rank.
        alpha = alpha * math.sqrt(rank)
    weight = module.locations["weight"].path
    maps.append(descriptions.describe(LowRank(rank, alpha), weight, place=0))
    arrays[f"{blocks.map_key(weight, 0)}.u"] = u
    arrays[f"{blocks.map_key(weight, 0)}.v"] = v
    if config.get("use_dora"):
        if is_embedding:
            raise ValueError("use_dora=True normalizes the columns of a table, and WeightNorm its rows")
        maps.append(descriptions.describe(WeightNorm(), weight, place=1))
        arrays[f"{blocks.map_key(weight, 1)}.length"] = _take(saved, "lora_magnitude_vector").ravel()


def _take(saved: dict[str, np.ndarray], key: str) -> np.ndarray:
    if key not in saved:
        raise ValueError(f"the file lacks its {key}")
    return saved.pop(key)


def _require_same_kernel(module: Module, down: np.ndarray) -> None:
    """Kernels of other shapes can have as many entries, and would fit once they were flattened."""
    kernel = tuple(module.layer.weight.shape[2:])
    if down.shape[2:] != kernel:
        raise ValueError(f"its lora_A has shape {down.shape}, and the weight {module.layer.weight.shape}")


def _setting_for(module: Module, config: dict[str, Any], patterns: str, default: str) -> Any:
    """As in PEFT, the first pattern that matches the end of the module's name decides."""
    for pattern, value in dict(config.get(patterns) or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", str(module.name)):
            return value
    return config.get(default, 8)  # PEFT's default for both.


def _take_whole(
    module: Module, saved: dict[str, np.ndarray], config: dict[str, Any], arrays: dict[str, np.ndarray]
) -> None:
    """Put into `arrays` what PEFT saved of the module itself, by `modules_to_save` or `bias`."""
    saved.pop("num_batches_tracked", None)  # Gluon's BatchNorm does not count them.
    for attribute, values in saved.items():
        if attribute not in module.locations:
            raise ValueError(f"the file has its {attribute}, and the layer has no such parameter")
        obstacle = peft_names.why_not_whole(module, attribute)
        if obstacle is not None:
            raise ValueError(obstacle)
        if attribute == "weight" and peft_names.ignores_gamma(module.layer) and (values != 1).any():
            raise ValueError("the file has a scale for it, and the layer was built with scale=False")
        if attribute == "weight" and isinstance(module.layer, nn.Dense) and config.get("fan_in_fan_out"):
            values = _with_a_row_for_each_output(module.layer, values)
        arrays[module.locations[attribute].path] = values


def _with_a_row_for_each_output(layer: nn.Dense, values: np.ndarray) -> np.ndarray:
    """`fan_in_fan_out` says that some modules store a column for each output, but not which ones."""
    if values.ndim == 2 and values.shape[0] == values.shape[1]:
        raise ValueError("with fan_in_fan_out=True, a square weight may be stored either way round")
    return values if len(values) == layer.weight.shape[0] else values.T
