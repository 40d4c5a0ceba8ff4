"""Wrappers that let a manifold's methods be written for one kind of array, and called with any.

`Manifold.__init_subclass__` applies them to the methods of each subclass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

from .. import _arrays
from .._arrays import Tensor


def on_any_array(method: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Any], Any]:
    """Let `C`, `A` or `project`, written for legacy MXNet tensors, take any array of shape `var_shape`."""

    @functools.wraps(method)
    def with_legacy_result(self: Any, X: Tensor) -> Tensor:
        return _arrays.legacy(method(self, X))

    return _arrays.any_array(with_legacy_result, "var_shape")


def in_numpy(method: Callable[..., Any]) -> Any:
    """Mark a `cap_step` or `restore` as written for NumPy arrays, which is how the trainer holds them.

    Such a method may overwrite its last array (`new`, or `X`) and return it. It can still be called
    with MXNet arrays: it then works on NumPy copies, and the result is an MXNet array.

    Examples
    --------
    >>> import mxnet as mx
    >>> from gluon_cdopt.manifolds import Sphere
    >>> class Cautious(Sphere):
    ...     @in_numpy
    ...     def cap_step(self, old, new, fraction):
    ...         return np.clip(new, old - fraction, old + fraction, out=new)
    >>> Cautious((2,)).cap_step(mx.nd.array([1, 0]), mx.nd.array([1, 3]), 0.25).asnumpy().tolist()
    [1.0, 0.25]
    """

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is np.ndarray:  # The trainer's call, which must be quick.
            return method(self, *args, **kwargs)
        mxnet_arrays = [value for value in (*args, *kwargs.values()) if isinstance(value, NDArray)]
        if not mxnet_arrays:
            return method(self, *args, **kwargs)

        numpy_args = [_to_numpy(value) for value in args]
        numpy_kwargs = {name: _to_numpy(value) for name, value in kwargs.items()}
        with np.errstate(all="ignore"):
            result = method(self, *numpy_args, **numpy_kwargs)
        if result is None:
            return None
        point = mxnet_arrays[-1]
        if np.array_equal(result, point.asnumpy()):
            return point
        return _arrays.from_numpy(result, point.dtype, point.context)

    wrapper.accepts_numpy = True  # type: ignore[attr-defined]
    return wrapper


def in_mxnet(method: Callable[..., Any]) -> Any:
    """Let a `cap_step` or `restore` that is written for MXNet arrays take the trainer's NumPy arrays too."""

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args and isinstance(args[0], np.ndarray)):
            return method(self, *args, **kwargs)
        mxnet_args = [_to_mxnet(value) for value in args]
        return _to_numpy(method(self, *mxnet_args, **kwargs))

    wrapper.accepts_numpy = True  # type: ignore[attr-defined]
    return wrapper


def accepts_numpy(method: Callable[..., Any]) -> bool:
    """Whether `in_numpy` or `in_mxnet` has wrapped `method`."""
    return getattr(method, "accepts_numpy", False)


def _to_numpy(value: Any) -> Any:
    return value.asnumpy() if isinstance(value, NDArray) else value


def _to_mxnet(value: Any) -> Any:
    return _arrays.from_numpy(value) if isinstance(value, np.ndarray) else value
