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
    if out is not None and any(isinstance(x, _ReadOnly) for x in (out if type(out) is list else [out])):
        _refuse_write()
    return stock(handle, inputs, keys, values, out, *rest)


def read_only(array: NDArray) -> NDArray:
    """A view of `array` in the current mode. Its own views are read-only too."""
    if mx.npx.is_np_array():
        view, cls = array.as_np_ndarray(), _ReadOnlyNumpy
    else:
        view, cls = array.as_np_ndarray().as_nd_ndarray(), _ReadOnlyLegacy
    view.__class__ = cls
    return view
