"""MXNet arrays as NumPy arrays, without a copy where they lie in the host's memory."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray


def is_on_host(array: NDArray) -> bool:
    return array.context.device_type != "gpu"


class View:
    """One dense array's values in NumPy. A view reuses its NumPy array while the address is the same."""

    def __init__(self, array: NDArray) -> None:
        self.array = array
        self.is_on_host = is_on_host(array)
        self._source = array  # Of an array on a GPU, this becomes a copy on the host.
        self._address = ctypes.c_void_p()
        self._values: tuple[int | None, np.ndarray] | None = None

    def read(self, may_have_readers: bool = True) -> np.ndarray:
        """Wait for the values. They are valid until the next operator that uses the array.

        This also takes the array out of any memory format of MKLDNN's. Pass ``may_have_readers=False`` if no
        operator has been asked to read it since it was written, which spares a wait.
        """
        if not self.is_on_host:
            self._source = self.array.copyto(mx.cpu())
        source = self._source
        if may_have_readers:  # A queued reader must not see a write, and may itself ask for MKLDNN's format.
            check_call(_LIB.MXNDArrayWaitToWrite(source.handle))
        source.wait_to_read()
        check_call(_LIB.MXNDArrayGetData(source.handle, ctypes.byref(self._address)))  # Undoes that format.
        if self._values is None or self._values[0] != self._address.value:
            data = (self._address.value or 1, False)  # An empty array has no address.
            interface = {"data": data, "shape": source.shape, "typestr": np.dtype(source.dtype).str}
            memory = SimpleNamespace(__array_interface__={**interface, "version": 3}, keeps_alive=source)
            self._values = self._address.value, np.asarray(memory)
        return self._values[1]

    def write_back(self) -> None:
        """Make what was written to the values count."""
        if not self.is_on_host:
            self._source.copyto(self.array)

    def sum_of_squares(self) -> float:
        """In float32 or wider. From a GPU, only the sum is fetched."""
        flat = self.read(may_have_readers=False).ravel() if self.is_on_host else self.array.reshape((-1,))
        if flat.dtype == np.float16:
            flat = flat.astype("float32")
        if self.is_on_host:
            return float(np.dot(flat, flat))
        return float(mx.nd.dot(flat, flat).asscalar())


def on_host(arrays: Sequence[NDArray]) -> list[np.ndarray]:
    """What `View.read` gives for each. It is not to be written to."""
    return [View(array).read() for array in arrays]


@contextlib.contextmanager
def editing(array: NDArray) -> Iterator[np.ndarray]:
    """The values of an array that no operator is reading. What is written to them is in it afterwards."""
    view = View(array)
    yield view.read(may_have_readers=False)
    view.write_back()
