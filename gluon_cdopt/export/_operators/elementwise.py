"""Operators that work entry by entry: functions, arithmetic, comparisons and activations."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .._builder import Builder, Tensor
from .._graph import Node, varies
from . import functions
from .registry import converts

Formula = Callable[..., Tensor]


def _onnx(op: str) -> Formula:
    """The formula that is just one ONNX operator."""
    return lambda builder, *operands: builder.add(op, *operands)


def _on_truth_values(op: str) -> Formula:
    return lambda builder, *operands: builder.add(op, *(x.astype(bool) for x in operands))


# Functions of one array, by their legacy names.
_FUNCTIONS: dict[str, Formula] = {
    "abs": _onnx("Abs"),
    "arccos": _onnx("Acos"),
    "arccosh": functions.arccosh,
    "arcsin": _onnx("Asin"),
    "arcsinh": functions.arcsinh,
    "arctan": _onnx("Atan"),
    "arctanh": functions.arctanh,
    "cbrt": functions.cube_root,
    "cos": _onnx("Cos"),
    "cosh": functions.cosh,
    "degrees": lambda builder, x: x * (180 / math.pi),
    "erf": _onnx("Erf"),
    "exp": _onnx("Exp"),
    "expm1": functions.expm1,
    "log": _onnx("Log"),
    "log10": lambda builder, x: builder.add("Log", x) / math.log(10),
    "log1p": functions.log1p,
    "log2": lambda builder, x: builder.add("Log", x) / math.log(2),
    "negative": _onnx("Neg"),
    "radians": lambda builder, x: x * (math.pi / 180),
    "reciprocal": _onnx("Reciprocal"),
    "relu": functions.relu,
    "rsqrt": lambda builder, x: 1 / builder.add("Sqrt", x),
    "sigmoid": functions.sigmoid,
    "sign": _onnx("Sign"),
    "sin": _onnx("Sin"),
    "sinh": functions.sinh,
    "softsign": lambda builder, x: x / (1 + builder.add("Abs", x)),
    "sqrt": _onnx("Sqrt"),
    "square": lambda builder, x: x * x,
    "tan": _onnx("Tan"),
    "tanh": _onnx("Tanh"),
}
_ROUNDINGS: dict[str, Formula] = {
    "ceil": _onnx("Ceil"),
    "fix": functions.truncate,
    "floor": _onnx("Floor"),
    "rint": functions.round_half_down,
    "round": functions.round_half_away_from_zero,
    "trunc": functions.truncate,
}


def _legacy_name(op: str) -> str:
    return "abs" if op == "_npi_absolute" else op.removeprefix("_npi_").removeprefix("_npx_")


@converts(*_FUNCTIONS, *(f"_npi_{name}" for name in _FUNCTIONS), "_npi_absolute", "_npx_relu", "_npx_sigmoid")
def _function(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return _FUNCTIONS[_legacy_name(node.op)](builder, x.astype(node.outputs[0].dtype))


@converts(*_ROUNDINGS, *(f"_npi_{name}" for name in _ROUNDINGS))
def _round(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return _ROUNDINGS[_legacy_name(node.op)](builder, x) if x.dtype.kind == "f" else x


@converts("logical_not", "_npi_logical_not")
def _not(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return ~x.astype(bool)


@converts("_npi_bitwise_not")
def _invert(builder: Builder, node: Node, x: Tensor) -> Tensor:
    if x.dtype.kind != "b":
        raise NotImplementedError("it converts only for booleans")
    return ~x


@converts("_npi_isnan")
def _is_nan(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return ~x.equals(x)


@converts("_npi_isinf", "_npi_isfinite")
def _is_infinite_or_finite(builder: Builder, node: Node, x: Tensor) -> Tensor:
    size = builder.add("Abs", x.astype(np.float64))
    return size.equals(math.inf) if node.op == "_npi_isinf" else size < math.inf


@converts(
    "_copy",
    "_np_copy",
    "BlockGrad",
    "MakeLoss",
    "make_loss",
    "_contrib_gradientmultiplier",
    "Cast",
    "amp_cast",
)
def _identity(builder: Builder, node: Node, x: Tensor) -> Tensor:
    """This serves casts too, since every result is cast to its dtype in MXNet."""
    return x


@converts("amp_multicast")
def _cast_all(builder: Builder, node: Node, *arrays: Tensor) -> list[Tensor]:
    return list(arrays)


@converts("Dropout")
def _dropout(builder: Builder, node: Node, x: Tensor) -> Tensor:
    if node.option("mode") == "always":
        raise NotImplementedError("with mode='always' it is random in inference")
    return x


def _divide(builder: Builder, x: Tensor, y: Tensor) -> Tensor:
    if y.dtype.kind != "f":
        y = builder.require(y, ~y.equals(0), "an integer cannot be divided by zero")
    return x / y


def _remainder(builder: Builder, x: Tensor, y: Tensor) -> Tensor:
    """MXNet's remainder has the sign of the divisor, and is 0 if the divisor is."""
    if x.dtype.kind != "f":  # MXNet takes it in float64, which rounds an integer past 2^53.
        x = x.astype(np.float64)
        y = y.astype(np.float64)
    divisor = builder.where(y.equals(0), 1, y)
    rest = builder.add("Mod", x, divisor, fmod=1)  # This has the sign of x.
    rest = builder.where(builder.add("Sign", rest) * divisor < 0, rest + divisor, rest)
    return builder.where(y.equals(0), 0, rest)


# Functions of two operands. Each has its name beside a scalar, its name after "broadcast_", and its name in
# mx.np. A scalar that stands on the left puts an "r" before the name, as in "_rminus_scalar".
_BINARY_FUNCTIONS: list[tuple[str, str, str, Formula]] = [
    ("plus", "add", "add", _onnx("Add")),
    ("minus", "sub", "subtract", _onnx("Sub")),
    ("mul", "mul", "multiply", _onnx("Mul")),
    ("div", "div", "true_divide", _divide),
    ("mod", "mod", "mod", _remainder),
    ("power", "power", "power", _onnx("Pow")),
    ("maximum", "maximum", "maximum", _onnx("Max")),
    ("minimum", "minimum", "minimum", _onnx("Min")),
    ("hypot", "hypot", "hypot", lambda builder, x, y: builder.add("Sqrt", x * x + y * y)),
    ("equal", "equal", "equal", _onnx("Equal")),
    ("not_equal", "not_equal", "not_equal", lambda builder, x, y: ~x.equals(y)),
    ("greater", "greater", "greater", _onnx("Greater")),
    ("greater_equal", "greater_equal", "greater_equal", _onnx("GreaterOrEqual")),
    ("lesser", "lesser", "less", _onnx("Less")),
    ("lesser_equal", "lesser_equal", "less_equal", _onnx("LessOrEqual")),
    ("logical_and", "logical_and", "logical_and", _on_truth_values("And")),
    ("logical_or", "logical_or", "logical_or", _on_truth_values("Or")),
    ("logical_xor", "logical_xor", "logical_xor", _on_truth_values("Xor")),
]


def _working_dtype(node: Node) -> np.dtype:
    """The dtype in which the operands meet. That is the result's, unless the result is boolean."""
    if node.outputs[0].dtype.kind != "b":
        return node.outputs[0].dtype
    float_dtypes = [x.dtype for x in node.inputs if x.dtype.kind == "f"]
    if float_dtypes:
        return np.result_type(*float_dtypes)
    return np.dtype(np.int64 if float(node.option("scalar", 0)).is_integer() else np.float64)


def require_same_shape(builder: Builder, node: Node, x: Tensor, y: Tensor) -> Tensor:
    """`x`, for an operator that does not broadcast in MXNet. In ONNX it would.

    The test is added only where different inputs of the network meet, such as two with unequal batch sizes.
    After every residual sum it would keep ONNX Runtime from fusing operators.
    """
    sources = {value.sources for value in node.inputs if value.sources}
    if len(sources) < 2 or not any(map(varies, node.outputs[0].axes)):
        return x
    is_same = builder.add("Shape", x).equals(builder.add("Shape", y))
    return builder.require(x, is_same, f"the operands of {node.name} must have the same shape")


def _register_binary(scalar_name: str, broadcast_name: str, numpy_name: str, formula: Formula) -> None:
    @converts(f"broadcast_{broadcast_name}", f"_npi_{numpy_name}")
    def broadcasting(builder: Builder, node: Node, x: Tensor, y: Tensor) -> Tensor:
        dtype = _working_dtype(node)
        return formula(builder, x.astype(dtype), y.astype(dtype))

    @converts(f"elemwise_{broadcast_name}", f"_{broadcast_name}")
    def of_one_shape(builder: Builder, node: Node, x: Tensor, y: Tensor) -> Tensor:
        return broadcasting(builder, node, require_same_shape(builder, node, x, y), y)

    @converts(f"_{scalar_name}_scalar", f"_npi_{numpy_name}_scalar")
    def scalar_on_the_right(builder: Builder, node: Node, x: Tensor) -> Tensor:
        return broadcasting(builder, node, x, builder.constant(node.option("scalar"), _working_dtype(node)))

    @converts(f"_r{scalar_name}_scalar", f"_npi_r{numpy_name}_scalar")
    def scalar_on_the_left(builder: Builder, node: Node, x: Tensor) -> Tensor:
        return broadcasting(builder, node, builder.constant(node.option("scalar"), _working_dtype(node)), x)


for _function_of_two in _BINARY_FUNCTIONS:
    _register_binary(*_function_of_two)


@converts("_npi_bitwise_and", "_npi_bitwise_or", "_npi_bitwise_xor")
def _combine_masks(builder: Builder, node: Node, x: Tensor, y: Tensor) -> Tensor:
    if node.outputs[0].dtype.kind != "b":
        raise NotImplementedError("it converts only for booleans")
    return builder.add(node.op.removeprefix("_npi_bitwise_").title(), x, y)


@converts("add_n")
def _add_all(builder: Builder, node: Node, total: Tensor, *terms: Tensor) -> Tensor:
    for term in terms:
        total = require_same_shape(builder, node, total, term) + term
    return total


@converts("clip")
def _clip(builder: Builder, node: Node, x: Tensor) -> Tensor:
    low = node.option("a_min")
    high = node.option("a_max")
    if x.dtype.kind == "f":
        return builder.add("Clip", x, low, high)
    return builder.add("Clip", x.astype(np.float64), low, high)  # A bound may be infinite, or fractional.


@converts("where")
def _legacy_where(builder: Builder, node: Node, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    rank = node.outputs[0].rank
    if node.inputs[0].rank < rank:  # A vector chooses whole rows.
        condition = builder.along_axis(condition, 0, rank)
    return builder.where(condition.astype(bool), require_same_shape(builder, node, x, y), y)


@converts("_npi_where", "_npi_where_lscalar", "_npi_where_rscalar", "_npi_where_scalar2")
def _numpy_where(builder: Builder, node: Node, condition: Tensor, *arrays: Tensor) -> Tensor:
    if node.op == "_npi_where_lscalar":
        choices = [node.option("scalar"), *arrays]
    elif node.op == "_npi_where_rscalar":
        choices = [*arrays, node.option("scalar")]
    elif node.op == "_npi_where_scalar2":
        choices = [builder.constant(node.option(name), node.outputs[0].dtype) for name in ("x", "y")]
    else:
        choices = list(arrays)
    return builder.where(condition.astype(bool), *choices)


@converts("Activation")
def _activation(builder: Builder, node: Node, x: Tensor) -> Tensor:
    kind = node.option("act_type")
    if kind == "softrelu":
        return builder.add("Relu", x) + functions.log1p(builder, builder.add("Exp", -builder.add("Abs", x)))
    return _FUNCTIONS[kind](builder, x)


@converts("LeakyReLU")
def _leaky_relu(builder: Builder, node: Node, x: Tensor, slopes: Tensor | None = None) -> Tensor:
    kind = node.option("act_type", "leaky")
    slope = float(node.option("slope", 0.25))
    if kind == "leaky":
        return builder.add("LeakyRelu", x, alpha=slope)
    if kind == "elu":
        return builder.add("Elu", x, alpha=slope)
    if kind == "selu":
        return builder.add("Selu", x)
    if kind == "gelu":
        return x * (builder.add("Erf", x / math.sqrt(2)) + 1) * 0.5
    if slopes is None:
        raise NotImplementedError(f"act_type={kind!r} is random")
    rank = node.inputs[0].rank
    if node.inputs[1].rank == 1 and rank > 1:  # There is one slope for each channel.
        slopes = builder.along_axis(slopes, 1, rank)
    return builder.add("PRelu", x, slopes)


@converts("hard_sigmoid")
def _hard_sigmoid(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return builder.add("Clip", x * node.option("alpha", 0.2) + node.option("beta", 0.5), 0, 1)


@converts("smooth_l1")
def _smooth_l1(builder: Builder, node: Node, x: Tensor) -> Tensor:
    curvature = node.option("scalar", 1) ** 2
    size = builder.add("Abs", x)
    return builder.where(size > 1 / curvature, size - 0.5 / curvature, x * x * (curvature / 2))


@converts("_contrib_div_sqrt_dim")
def _divide_by_root_of_width(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return x / builder.add("Sqrt", builder.length(x, -1).astype(x.dtype))
