"""MXNet arrays as NumPy arrays, without a copy where they lie in the host's memory."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray


def is_on_host(array: NDArray) -> bool:
    return array.context.device_type != "gpu"


class _Memory:
    """What NumPy needs to view an array that no operator is using. It keeps the array alive."""

    def __init__(self, array: NDArray, is_read_only: bool) -> None:
        address = ctypes.c_void_p()
        check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))  # This undoes MKLDNN's layout.
        self.array = array
        self.__array_interface__ = {
            "data": (address.value or 1, is_read_only),  # An empty array has no address.
            "shape": array.shape,
            "typestr": np.dtype(array.dtype).str,
            "version": 3,
        }


def _views(arrays: Sequence[NDArray], is_shared: bool, is_read_only: bool) -> list[np.ndarray]:
    for array in arrays:
        if is_shared:  # A queued reader must not see a write, and may itself ask for MKLDNN's layout.
            check_call(_LIB.MXNDArrayWaitToWrite(array.handle))
        array.wait_to_read()
    return [np.asarray(_Memory(array, is_read_only)) for array in arrays]


def _in_host_memory(arrays: Sequence[NDArray]) -> list[NDArray]:
    return [array if is_on_host(array) else array.copyto(mx.cpu()) for array in arrays]


def on_host(arrays: Sequence[NDArray], is_shared: bool = True) -> list[np.ndarray]:
    """The values of dense arrays, read-only, and valid until the next operator that uses them.

    Afterwards none is in MKLDNN's layout, in which some take no write. Pass ``is_shared=False`` for
    arrays that no operator has been asked to read since they were written, which spares a wait.
    """
    return _views(_in_host_memory(arrays), is_shared, is_read_only=True)


@contextlib.contextmanager
def editing(arrays: Sequence[NDArray], is_shared: bool = True) -> Iterator[list[np.ndarray]]:
    """As `on_host`, but what is written to the NumPy arrays inside is in `arrays` afterwards."""
    sources = _in_host_memory(arrays)
    yield _views(sources, is_shared, is_read_only=False)
    for source, array in zip(sources, arrays):
        if source is not array:
            source.copyto(array)


def sums_of_squares(arrays: Sequence[NDArray]) -> list[float]:
    """Of each dense array, in float32 or wider. From a GPU, only the sums are fetched."""

    def total(flat: Any, library: Any) -> Any:
        wide = flat.astype("float32") if flat.dtype == np.float16 else flat
        return library.dot(wide, wide)

    with np.errstate(all="ignore"):
        if all(map(is_on_host, arrays[:1])):
            return [float(total(values.ravel(), np)) for values in on_host(arrays, is_shared=False)]
    totals = [total(array.reshape((-1,)), mx.nd) if array.size else None for array in arrays]
    return [0.0 if array is None else float(array.asscalar()) for array in totals]
