"""An adapter's file: arrays by dotted path in the safetensors format, with its maps in the metadata.

A file is data. Nothing in it is unpickled, evaluated or imported.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
import safetensors
import safetensors.numpy

from .._files import write_files

METADATA_KEY = "gluon_cdopt.adapter"
FORMAT_VERSION = 1
# Release 0.3.0 wrote its adapters with mx.nd.save. Such a file starts with these bytes, and its first
# array starts with the second ones if it was written after npx.set_np().
_MXNET_FILE = (0x112).to_bytes(8, "little") + bytes(8)
_MXNET_NUMPY_ARRAY = (0xF993FACA).to_bytes(4, "little")
_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "I64": "<i8",
    "I32": "<i4",
    "I8": "i1",
    "U8": "u1",
    "BOOL": "?",
}


class SavedMap(NamedTuple):
    """One map of the weight at a dotted path. `place` counts the maps that come before it on that weight."""

    weight: str
    place: int
    class_name: str
    settings: dict[str, Any]


class Contents(NamedTuple):
    """What a file holds. `maps` is None for a file of 0.3.0, which has neither settings nor statistics."""

    arrays: dict[str, np.ndarray]
    maps: list[SavedMap] | None
    # The paths of the running statistics that are still those of the base.
    unmoved: tuple[str, ...] = ()


def write(path: Any, contents: Contents) -> None:
    maps = None if contents.maps is None else [saved._asdict() for saved in contents.maps]
    description = json.dumps({"version": FORMAT_VERSION, "maps": maps, "unmoved": contents.unmoved})
    write_files({path: serialize(contents.arrays, {METADATA_KEY: description})})


def serialize(arrays: Mapping[str, np.ndarray], metadata: dict[str, str]) -> bytes:
    # The library writes an array's memory as it lies, whatever its strides.
    contiguous = {name: np.require(values, requirements="C") for name, values in arrays.items()}
    return safetensors.numpy.save(contiguous, metadata)


def read(path: Any) -> Contents:
    content = Path(path).read_bytes()
    if content.startswith(_MXNET_FILE):
        return Contents(_mxnet_arrays(path, content), maps=None)
    arrays = deserialize(path, content)
    # The library has checked the header, but gives its metadata only for a file that it opens again.
    header_length = int.from_bytes(content[:8], "little")
    metadata = json.loads(content[8 : 8 + header_length]).get("__metadata__") or {}
    if METADATA_KEY not in metadata:
        raise ValueError(
            f"{path} is a safetensors file, but adapter.save did not write it. "
            "For an adapter of PEFT's, give load_adapter the folder"
        )
    return _described(path, arrays, metadata[METADATA_KEY])


def deserialize(path: Any, content: bytes) -> dict[str, np.ndarray]:
    """The arrays of a safetensors file. `path` is for the errors."""
    try:
        tensors = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, or is not an adapter's file ({error})") from None
    arrays = {}
    for name, tensor in sorted(tensors, key=lambda named: named[0]):
        if tensor["dtype"] == "BF16":  # NumPy lacks this type, which is the upper half of a float32.
            halves = np.frombuffer(tensor["data"], "<u2")
            values = (halves.astype(np.uint32) << 16).view(np.float32)
        elif tensor["dtype"] in _DTYPES:
            values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
        else:
            raise ValueError(f"{path} stores {name} as {tensor['dtype']}, a type that MXNet lacks")
        arrays[name] = values.reshape(tensor["shape"])
    return arrays


def _described(path: Any, arrays: dict[str, np.ndarray], text: str) -> Contents:
    damaged = ValueError(f"{path} is damaged: its description of the maps cannot be read")
    try:
        description = json.loads(text)
        version = description["version"]
    except (ValueError, TypeError, KeyError):
        raise damaged from None
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} is in format {version}, which needs a later release of gluon_cdopt")
    try:
        if description["maps"] is None:
            return Contents(arrays, maps=None)
        maps = [SavedMap(**fields) for fields in description["maps"]]
        unmoved = tuple(description["unmoved"])
    except (TypeError, KeyError):
        raise damaged from None
    for saved in maps:
        if [type(field) for field in saved] != [str, int, str, dict]:
            raise damaged
    return Contents(arrays, maps, unmoved)


def _mxnet_arrays(path: Any, content: bytes) -> dict[str, np.ndarray]:
    # MXNet reads a file only in the array mode that wrote it.
    first_array = content[len(_MXNET_FILE) + 8 :]
    with mx.util.np_array(False):
        try:
            with mx.util.np_shape(first_array.startswith(_MXNET_NUMPY_ARRAY)):
                arrays = mx.nd.load_frombuffer(content)
        except mx.MXNetError:
            raise ValueError(f"{path} is cut short, or is not an adapter's file") from None
        if arrays and not isinstance(arrays, dict):
            raise ValueError(f"{path} is not an adapter's file: its arrays have no names")
        return {name: values.asnumpy() for name, values in dict(arrays).items()}
