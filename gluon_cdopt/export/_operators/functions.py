"""Functions of one number that ONNX lacks, or that ONNX Runtime has only in float32 or too roughly."""

from __future__ import annotations

import math

import numpy as np

from .._builder import Builder, Tensor


def log1p(builder: Builder, x: Tensor) -> Tensor:
    """Kahan's formula: the quotient makes up for the digits of a small `x` that 1 + x loses."""
    shifted = 1 + x
    logarithm = builder.add("Log", shifted)
    near_zero = builder.where(shifted.equals(1), x, logarithm * (x / (shifted - 1)))
    return builder.where(x < 1, near_zero, logarithm)


def expm1(builder: Builder, x: Tensor) -> Tensor:
    """Kahan's formula, as for `log1p`."""
    power = builder.add("Exp", x)
    near_zero = builder.where(power.equals(1), x, (power - 1) * (x / builder.add("Log", power)))
    return builder.where(builder.add("Abs", x) < 1, near_zero, power - 1)


def sigmoid(builder: Builder, x: Tensor) -> Tensor:
    """ONNX Runtime's own Sigmoid is twice too large at -17 and zero at -20, which a logarithm would show."""
    return 1 / (1 + builder.add("Exp", -x))


def sinh(builder: Builder, x: Tensor) -> Tensor:
    if x.dtype == np.float32:
        return builder.add("Sinh", x)
    return (expm1(builder, x) - expm1(builder, -x)) / 2


def cosh(builder: Builder, x: Tensor) -> Tensor:
    if x.dtype == np.float32:
        return builder.add("Cosh", x)
    return (builder.add("Exp", x) + builder.add("Exp", -x)) / 2


def arcsinh(builder: Builder, x: Tensor) -> Tensor:
    if x.dtype == np.float32:
        return builder.add("Asinh", x)
    size = builder.add("Abs", x)
    usual = log1p(builder, size + x * x / (1 + builder.add("Sqrt", 1 + x * x)))
    huge = builder.add("Log", size) + math.log(2)  # Here the square could overflow.
    return builder.add("Sign", x) * builder.where(size < 1e9, usual, huge)


def arccosh(builder: Builder, x: Tensor) -> Tensor:
    if x.dtype == np.float32:
        return builder.add("Acosh", x)
    return log1p(builder, x - 1 + builder.add("Sqrt", x - 1) * builder.add("Sqrt", x + 1))


def arctanh(builder: Builder, x: Tensor) -> Tensor:
    if x.dtype == np.float32:
        return builder.add("Atanh", x)
    return (log1p(builder, x) - log1p(builder, -x)) / 2


def cube_root(builder: Builder, x: Tensor) -> Tensor:
    return builder.add("Sign", x) * builder.add("Pow", builder.add("Abs", x), 1 / 3)


def truncate(builder: Builder, x: Tensor) -> Tensor:
    return builder.where(x < 0, builder.add("Ceil", x), builder.add("Floor", x))


def round_half_away_from_zero(builder: Builder, x: Tensor) -> Tensor:
    whole = truncate(builder, x)
    return builder.where(builder.add("Abs", x - whole) >= 0.5, whole + builder.add("Sign", x), whole)


def round_half_down(builder: Builder, x: Tensor) -> Tensor:
    below = builder.add("Floor", x)
    above = builder.add("Ceil", x)
    return builder.where(x - below <= above - x, below, above)


def relu(builder: Builder, x: Tensor) -> Tensor:
    return builder.add("Relu", x) if x.dtype.kind == "f" else builder.add("Max", x, 0)
