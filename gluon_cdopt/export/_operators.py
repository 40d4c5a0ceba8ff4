"""Conversions of the operators that MXNet's own exporter lacks, or gets right only in special cases."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ._graph import FILLS, Node

if TYPE_CHECKING:
    from ._model import Builder

# Each adds the nodes for one operator, and returns the name of its result, or a list of them.
Converter = Callable[["Builder", Node], Any]
CONVERTERS: dict[str, Converter] = {}

# MXNet's own conversion guesses from a node's name on which side its scalar stands.
_ARITHMETIC = {
    name: op
    for op, legacy, numpy in [
        ("Add", "plus", "add"),
        ("Sub", "minus", "subtract"),
        ("Mul", "mul", "multiply"),
        ("Div", "div", "true_divide"),
        ("Pow", "power", "power"),
    ]
    for side in ("", "r")
    for name in (f"_{side}{legacy}_scalar", f"_npi_{side}{numpy}_scalar", f"_npi_{numpy}")
}
_UNARY = ("abs", "ceil", "cos", "exp", "floor", "log", "negative", "sin", "sqrt", "square", "tanh")
# Operators of mx.np that MXNet converts under their legacy names.
_LEGACY_NAMES = {
    **{f"_npi_{name}": name for name in _UNARY},
    "_npi_absolute": "abs",
    "_npx_relu": "relu",
    "_npx_sigmoid": "sigmoid",
    "_npi_stack": "stack",
    "_npi_argmax": "argmax",
    "_npi_concatenate": "Concat",
    "_np_copy": "identity",
}


def as_mxnet_converts(node: Node) -> tuple[str, dict[str, str]]:
    """The name and attributes under which MXNet's exporter takes `node`."""
    attrs = dict(node.attrs)
    if attrs.get("layout") == "NCW":  # It refuses this name, though its conversions suit any rank.
        attrs["layout"] = "NCHW"
    if node.op == "FullyConnected":  # It has the default wrong.
        attrs.setdefault("flatten", "True")
    if node.op == "_npi_concatenate":
        attrs["dim"] = attrs.get("dim", attrs.get("axis", "0"))
    return _LEGACY_NAMES.get(node.op, node.op), attrs


def _converts(*operators: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


def _option(node: Node, name: str, default: Any = None) -> Any:
    text = node.attrs.get(name)
    return default if text is None else ast.literal_eval({"true": "True", "false": "False"}.get(text, text))


@_converts("Reshape", "reshape_like", "Flatten", "expand_dims", "squeeze")
@_converts("_np_reshape", "_npx_reshape", "_np_squeeze")
def _reshape(builder: Builder, node: Node) -> str:
    return builder.reshape(node.inputs[0].name, node.outputs[0], node.inputs)


@_converts("broadcast_axis", "broadcast_to", "broadcast_like", "_np_broadcast_to", "_npi_broadcast_to")
def _broadcast(builder: Builder, node: Node) -> str:
    return builder.add("Expand", node.inputs[0].name, builder.shape(node.outputs[0], node.inputs, False))


@_converts(*FILLS)
def _fill(builder: Builder, node: Node) -> str:
    (y,) = node.outputs
    return builder.add("Expand", builder.constant(FILLS[node.op], y.dtype), builder.shape(y, [], False))


@_converts("Dropout")
def _dropout(builder: Builder, node: Node) -> str:
    if node.attrs.get("mode") == "always":
        raise NotImplementedError("with mode='always' it is random in inference")
    return node.inputs[0].name


@_converts("sign", "_npi_sign", "erf", "rsqrt")
def _unary(builder: Builder, node: Node) -> str:
    if node.op == "rsqrt":
        return builder.add("Reciprocal", builder.add("Sqrt", node.inputs[0].name))
    return builder.add(node.op.removeprefix("_npi_").title(), node.inputs[0].name)


@_converts("L2Normalization")
def _normalize(builder: Builder, node: Node) -> str:
    (x,), mode = node.inputs, node.attrs.get("mode", "instance")
    axes = [1] if mode == "channel" else range(1 if mode == "instance" else 2, len(x.axes))
    eps = builder.constant(_option(node, "eps", 1e-10), x.dtype)
    squares = builder.add("Add", builder.add("ReduceSumSquare", x.name, axes=list(axes)), eps)
    return builder.add("Div", x.name, builder.add("Sqrt", squares))


@_converts("slice")
def _slice(builder: Builder, node: Node) -> str:
    begins, ends, far = _option(node, "begin"), _option(node, "end"), 2**62
    steps = [step or 1 for step in _option(node, "step") or [1] * len(begins)]
    begins = [(0 if step > 0 else far) if begin is None else begin for begin, step in zip(begins, steps)]
    ends = [(far if step > 0 else -far) if end is None else end for end, step in zip(ends, steps)]
    return builder.add(
        "Slice", node.inputs[0].name, *map(builder.constant, (begins, ends, range(len(ends)), steps))
    )


@_converts("SequenceLast")
def _last_step(builder: Builder, node: Node) -> str:
    if _option(node, "use_sequence_length"):
        raise NotImplementedError("sequence lengths do not convert")
    return builder.add("Gather", node.inputs[0].name, builder.constant(-1), axis=_option(node, "axis", 0))


@_converts(*_ARITHMETIC)
def _arithmetic(builder: Builder, node: Node) -> str:
    dtype = node.outputs[0].dtype
    operands = [builder.cast(x.name, x.dtype, dtype) for x in node.inputs]
    if len(operands) == 1:
        is_reversed = node.op.startswith(("_r", "_npi_r"))
        operands.insert(0 if is_reversed else 1, builder.constant(float(node.attrs["scalar"]), dtype))
    return builder.add(_ARITHMETIC[node.op], *operands)


@_converts("sum", "mean", "max", "min", "_np_sum", "_npi_mean", "_np_max", "_np_min")
def _reduce(builder: Builder, node: Node) -> str:
    (x,), (y,), kind = node.inputs, node.outputs, node.op.rpartition("_")[2].title()
    every, axis = set(range(len(x.axes))), _option(node, "axis")
    axes = every if axis in (None, ()) else {int(k) % len(x.axes) for k in np.atleast_1d(axis)}
    axes = every - axes if _option(node, "exclude") and axis not in (None, ()) else axes
    name = builder.cast(x.name, x.dtype, y.dtype)
    if axes and kind == "Sum":
        name = builder.add("ReduceSum", name, builder.constant(sorted(axes)))
    elif axes:
        name = builder.add(f"Reduce{kind}", name, axes=sorted(axes))
    return builder.reshape(name, y, [x])


@_converts("transpose", "_np_transpose")
def _transpose(builder: Builder, node: Node) -> str:
    rank = len(node.inputs[0].axes)
    order = _option(node, "axes") or range(rank)[::-1]
    return builder.add("Transpose", node.inputs[0].name, perm=[axis % rank for axis in order])


@_converts("batch_dot", "_linalg_gemm2", "_npi_matmul", "dot", "_np_dot")
def _product(builder: Builder, node: Node) -> str:
    ranks, names = [len(x.axes) for x in node.inputs], [x.name for x in node.inputs]
    flips = [_option(node, "transpose_a"), _option(node, "transpose_b")]
    is_tensordot = node.op in ("dot", "_np_dot") and (ranks[1] > 2 or (flips[0] and ranks[0] > 2))
    if is_tensordot or _option(node, "axis", -2) != -2:
        raise NotImplementedError("only a product over the last two axes converts")
    for side, rank in enumerate(ranks):
        if flips[side] and rank > 1:
            names[side] = builder.add("Transpose", names[side], perm=[*range(rank - 2), rank - 1, rank - 2])
    y, alpha = builder.add("MatMul", *names), _option(node, "alpha", 1)
    y = y if alpha == 1 else builder.add("Mul", y, builder.constant(alpha, node.outputs[0].dtype))
    return builder.reshape(y, node.outputs[0], []) if ranks == [1, 1] else y


@_converts("SliceChannel", "_split_v2")
def _split(builder: Builder, node: Node) -> list[str]:
    (x,), axis = node.inputs, _option(node, "axis", 1)
    starts = _option(node, "indices") if not _option(node, "sections") else None
    sizes = [builder.constant([y.axes[axis][0] for y in node.outputs])] if starts else []
    parts = builder.add_many("Split", [x.name, *sizes], len(node.outputs), axis=axis)
    squeezes = _option(node, "squeeze_axis")
    return [builder.add("Squeeze", part, builder.constant([axis])) for part in parts] if squeezes else parts


@_converts("sort")
def _sort(builder: Builder, node: Node) -> str:
    (x,), axis = node.inputs, _option(node, "axis", -1)
    length = builder.add("Gather", builder.add("Shape", x.name), builder.constant([axis]))
    largest = int(not _option(node, "is_ascend", True))
    return builder.add_many("TopK", [x.name, length], 2, axis=axis, largest=largest)[0]


# For each mode, ONNX's operator, and its gates by their places in MXNet.
_RECURRENCES = {
    "rnn_tanh": ("RNN", [0]),
    "rnn_relu": ("RNN", [0]),
    "lstm": ("LSTM", [0, 3, 1, 2]),
    "gru": ("GRU", [1, 0, 2]),
}


@_converts("RNN")
def _recurrent(builder: Builder, node: Node) -> list[str]:
    if any(_option(node, name) for name in ("projection_size", "use_sequence_length", "lstm_state_clip_max")):
        raise NotImplementedError("projections, sequence lengths and clipped states do not convert")
    (x, packed, *states), mode = node.inputs, node.attrs["mode"]
    (op, gates), hidden, depth = _RECURRENCES[mode], _option(node, "state_size"), _option(node, "num_layers")
    directions = 2 if _option(node, "bidirectional") else 1
    options = {"hidden_size": hidden, "direction": "bidirectional" if directions == 2 else "forward"}
    if mode == "gru":
        options["linear_before_reset"] = 1
    elif mode == "rnn_relu":
        options["activations"] = ["Relu"] * directions

    # The vector holds each layer's and direction's two weights, and then all the biases in that order.
    rows, widths = len(gates) * hidden, [x.axes[-1][0]] + [directions * hidden] * (depth - 1)
    ends = np.cumsum([directions * rows * (width + hidden) for width in widths])
    *weights, biases = np.split(builder.graph.constants[packed.name], ends)
    biases = biases.reshape(depth, directions, 2, len(gates), hidden)[:, :, :, gates]

    sequence, finals = x.name, []
    for layer, width in enumerate(widths):
        parts = np.split(weights[layer].reshape(directions, -1), [rows * width], axis=1)
        matrices = [
            w.reshape(directions, len(gates), -1)[:, gates].reshape(directions, rows, -1) for w in parts
        ]
        arrays = [builder.constant(w, x.dtype) for w in (*matrices, biases[layer].reshape(directions, -1))]
        own = builder.constant(layer * directions + np.arange(directions))
        initial = [builder.add("Gather", state.name, own) for state in states]
        steps, *final = builder.add_many(op, [sequence, *arrays, "", *initial], 1 + len(states), **options)
        by_sample = builder.add("Transpose", steps, perm=[0, 2, 1, 3])
        sequence = builder.add("Reshape", by_sample, builder.constant([0, 0, -1]))
        finals.append(final)
    return [sequence, *(builder.add("Concat", *layers, axis=0) for layers in zip(*finals))]
