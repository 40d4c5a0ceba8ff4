"""Argument checks, each returning the value in its canonical form."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

Shape = tuple[int, ...]


def size(name: str, value: Any, minimum: int = 1) -> int:
    wanted = "a positive integer" if minimum else "a positive integer, or 0 to infer it"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be {wanted}, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
    return int(value)


def shape(name: str, value: Any) -> Shape:
    sizes = (value,) if np.ndim(value) == 0 else tuple(value)
    if not sizes:
        raise ValueError(f"{name} needs at least one axis, got {value!r}")
    return tuple(size(f"each entry of {name} {value!r}", entry) for entry in sizes)


def number(name: str, value: Any, allow_zero: bool = False) -> float:
    wanted = "a finite number, 0 or more" if allow_zero else "a finite number above 0"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be {wanted}, got {value!r}")
    result = float(value)
    if not math.isfinite(result) or result < 0 or (result == 0 and not allow_zero):
        raise ValueError(f"{name} must be {wanted}, got {value!r}")
    return result


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def float_dtype(name: str, value: Any) -> str:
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
        array = np.asarray(value.asnumpy() if hasattr(value, "asnumpy") else value)
        return array.astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a list or an array of real numbers, got {value!r}") from None
