"""How often an array has been written, which tells whether a weight has changed without reading it."""

from __future__ import annotations

import ctypes
import functools

import mxnet as mx
from mxnet.base import _LIB, check_call
from mxnet.ndarray import NDArray

_WORD = ctypes.sizeof(ctypes.c_void_p)
_word_at = ctypes.c_size_t.from_address


def write_count(array: NDArray) -> int:
    """The number of operators that have written to the memory of `array`, through any of its views.

    MXNet's engine keeps this number as ``NDArray::version()``, but its C API does not export it. So we
    read it from memory. The layout is that of `ndarray.h` and `engine.h` in the pinned release:

        NDArray  { Chunk* chunk; ... }
        Chunk    { void* data; size_t size; ...; Var* var; ... }
        Var      { vtable; size_t version; ... }

    A write that bypasses the engine is not counted: one from another process, or through DLPack.
    """
    array.wait_to_read()  # A write is counted when it has finished.
    return _version(array, _offset_of_var())


def _version(array: NDArray, offset_of_var: int) -> int:
    chunk = _word_at(array.handle.value).value
    var = _word_at(chunk + offset_of_var).value
    return _word_at(var + _WORD).value


@functools.cache
def _offset_of_var() -> int:
    """Where a `Chunk` holds its `Var`. The first call tries it on a scratch array."""
    offset = 72 if mx.runtime.Features().is_enabled("MKLDNN") else 56
    if mx.__version__ != "1.9.1" or not _layout_holds(offset):
        raise RuntimeError(
            f"gluon_cdopt cannot see writes to weights in this build of MXNet {mx.__version__}, whose "
            "arrays have another layout than those of the 1.9.1 wheels. Install one of those wheels"
        )
    return offset


def _layout_holds(offset_of_var: int) -> bool:
    with mx.autograd.pause():
        scratch = mx.nd.zeros(3, mx.cpu(), "float32")
        scratch.wait_to_read()
        data = ctypes.c_void_p()
        check_call(_LIB.MXNDArrayGetData(scratch.handle, ctypes.byref(data)))
        chunk = _word_at(scratch.handle.value).value
        if _word_at(chunk).value != data.value or _word_at(chunk + _WORD).value != 3 * 4:
            return False
        before = _version(scratch, offset_of_var)
        scratch += 1
        scratch.wait_to_read()
        return _version(scratch, offset_of_var) == before + 1
