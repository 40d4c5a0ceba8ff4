"""Arrays that refuse every write, for effective weights, where a write would be lost."""

from __future__ import annotations

from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray, register

from .patches import Method, replaces


def _refuse_write(*_: Any) -> None:
    raise ValueError(
        "in a forward pass or under autograd.record(), a constrained parameter's data() is the effective "
        "weight A(W), a temporary array, so this write would be lost. Write to gluon_cdopt.raw_weight(param)"
    )


class _ReadOnly:
    __slots__ = ()
    __setitem__ = _sync_copyfrom = _refuse_write


class _ReadOnlyLegacy(_ReadOnly, NDArray):
    __slots__ = ()


class _ReadOnlyNumpy(_ReadOnly, mx.np.ndarray):
    pass


@replaces(register, "_imperative_invoke")
def _invoke(stock: Method, handle: Any, inputs: Any, keys: Any, values: Any, out: Any, *rest: Any) -> Any:
    if out is not None:
        for target in out if type(out) is list else (out,):
            if isinstance(target, _ReadOnly):
                _refuse_write()
    return stock(handle, inputs, keys, values, out, *rest)


def read_only(array: NDArray) -> NDArray:
    """A view of `array` in the current mode. Its own views are read-only too."""
    view = array.as_np_ndarray()  # Converting makes a new Python object, whose class we can change.
    if mx.npx.is_np_array():
        view.__class__ = _ReadOnlyNumpy
    else:
        view = view.as_nd_ndarray()
        view.__class__ = _ReadOnlyLegacy
    return view
