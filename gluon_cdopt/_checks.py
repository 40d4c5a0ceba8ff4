"""Checks of the arguments that users pass.

Each takes the argument's `name`, for its error message, and returns the `value` as a plain Python or NumPy
object. A value of the wrong type raises `TypeError`, and one that is out of range raises `ValueError`.
"""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
from mxnet.ndarray import NDArray

Shape = tuple[int, ...]


def size(name: str, value: Any, minimum: int = 1) -> int:
    """A positive integer. With ``minimum=0`` it may be 0, which asks Gluon to infer the size."""
    wanted = "a positive integer" if minimum else "a positive integer, or 0 to infer it"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be {wanted}, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
    return int(value)


def shape(name: str, value: Any) -> Shape:
    """A tuple of one or more positive integers. A single integer gives a tuple of one."""
    sizes = (value,) if np.ndim(value) == 0 else tuple(value)
    if not sizes:
        raise ValueError(f"{name} needs at least one axis, got {value!r}")
    return tuple(size(f"each entry of {name} {value!r}", entry) for entry in sizes)


def number(name: str, value: Any, allow_zero: bool = False) -> float:
    """A finite positive float, or with `allow_zero` a nonnegative one."""
    wanted = "a finite number, 0 or more" if allow_zero else "a finite number above 0"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be {wanted}, got {value!r}")
    result = float(value)
    if not math.isfinite(result) or result < 0 or (result == 0 and not allow_zero):
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
    return result


def flag(name: str, value: Any) -> bool:
    """True or False. Other values, such as 1 or "no", are refused."""
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def float_dtype(name: str, value: Any) -> str:
    """The name "float32" or "float64", from any way to write that dtype. None means float32."""
    try:
        dtype = np.dtype("float32" if value is None else value).name
    except TypeError:
        raise TypeError(f"{name} must be float32 or float64, got {value!r}") from None
    if dtype not in ("float32", "float64"):
        reason = ": MXNet has no float16 matrix product on a CPU" if dtype == "float16" else ""
        raise ValueError(f"{name} must be float32 or float64, got {dtype}{reason}")
    return dtype


def real_array(name: str, value: Any) -> np.ndarray:
    """A float64 copy of a list, a NumPy array or an MXNet array."""
    try:
        values = value.asnumpy() if isinstance(value, NDArray) else value
        return np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a list or an array of real numbers, got {value!r}") from None
