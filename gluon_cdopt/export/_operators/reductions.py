"""Operators that combine or order the entries along axes."""

from __future__ import annotations

import numpy as np

from .._builder import Builder, Tensor
from .._graph import Node
from .registry import converts
from .reshaping import as_list, with_legacy_rank

# For each operator, the word that follows "Reduce" in ONNX.
_REDUCTIONS = {
    "sum": "Sum",
    "mean": "Mean",
    "max": "Max",
    "min": "Min",
    "prod": "Prod",
    "_np_sum": "Sum",
    "_npi_mean": "Mean",
    "_np_max": "Max",
    "_np_min": "Min",
    "_np_prod": "Prod",
}


def _reduced_axes(node: Node) -> list[int]:
    rank = node.inputs[0].rank
    given = node.option("axis")
    # An empty tuple means every axis to a legacy operator, and none to one of mx.np.
    if given is None or (given == () and not node.op.startswith("_np")):
        return list(range(rank))
    axes = {axis % rank for axis in as_list(given)}
    return sorted(set(range(rank)) - axes if node.option("exclude") else axes)


def _reduced(builder: Builder, node: Node, kind: str, x: Tensor) -> Tensor:
    """`x` reduced as the options `axis`, `exclude` and `keepdims` of `node` say."""
    axes = _reduced_axes(node)
    if node.option("keepdims"):
        return builder.reduce(kind, x, axes)
    result = builder.reduce(kind, x, axes, keepdims=False)
    return with_legacy_rank(builder, node, result, node.inputs[0].rank - len(axes))


@converts(*_REDUCTIONS)
def _reduce(builder: Builder, node: Node, x: Tensor) -> Tensor:
    if node.option("initial") is not None:
        raise NotImplementedError("an initial value does not convert")
    dtype = node.outputs[0].dtype
    return _reduced(builder, node, _REDUCTIONS[node.op], x.astype(np.int32 if dtype.kind == "b" else dtype))


@converts("_np_any", "_np_all")
def _any_or_all(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return _reduced(builder, node, "Max" if node.op == "_np_any" else "Min", x.astype(bool).astype(np.int32))


@converts("norm")
def _norm(builder: Builder, node: Node, x: Tensor) -> Tensor:
    if node.option("ord", 2) == 1:
        return _reduced(builder, node, "Sum", builder.add("Abs", x))
    x = x.astype(np.float64)  # MXNet's norm is right even where the squares leave float32's range.
    return builder.add("Sqrt", _reduced(builder, node, "Sum", x * x))


@converts("_npi_norm")
def _numpy_norm(builder: Builder, node: Node, x: Tensor) -> Tensor:
    # MXNet's flag is 1 for the Frobenius norm, and -2 if neither an order nor an axis was given.
    is_of_vectors = len(_reduced_axes(node)) == 1
    if node.option("flag") in (1, -2) or (is_of_vectors and node.option("ord", 2) in (1, 2)):
        return _norm(builder, node, x)
    raise NotImplementedError("only the 1-norm and 2-norm of vectors, and the Frobenius norm, convert")


@converts("_npi_var", "_npi_std")
def _variance(builder: Builder, node: Node, x: Tensor) -> Tensor:
    x = x.astype(node.outputs[0].dtype)
    axes = _reduced_axes(node)
    centered = x - builder.reduce("Mean", x, axes)
    count = builder.add("ReduceProd", builder.add("Gather", builder.add("Shape", x), axes), keepdims=0)
    variance = _reduced(builder, node, "Sum", centered * centered) / (count - node.option("ddof", 0)).astype(
        x.dtype
    )
    return variance if node.op == "_npi_var" else builder.add("Sqrt", variance)


@converts("_np_cumsum")
def _cumulative_sum(builder: Builder, node: Node, x: Tensor) -> Tensor:
    if node.option("axis") is None:
        x = builder.reshape(x, [-1])
    return builder.add("CumSum", x.astype(node.outputs[0].dtype), builder.constant(node.option("axis", 0)))


@converts("argmax", "argmin", "_npi_argmax", "_npi_argmin")
def _position_of_extreme(builder: Builder, node: Node, x: Tensor) -> Tensor:
    op = "ArgMax" if node.op.endswith("max") else "ArgMin"
    if x.dtype.kind != "f":
        x = x.astype(np.float64)
    if node.option("axis") is None:
        return with_legacy_rank(builder, node, builder.add(op, builder.reshape(x, [-1]), keepdims=0), 0)
    keepdims = node.outputs[0].rank == node.inputs[0].rank
    return builder.add(op, x, axis=node.axis(), keepdims=int(keepdims))


@converts("sort", "argsort", "topk")
def _sort(builder: Builder, node: Node, x: Tensor) -> list[Tensor]:
    if node.attrs.get("axis") == "None":
        raise NotImplementedError("it converts only with an axis")
    axis = node.axis(-1)
    count = node.option("k", 1) if node.op == "topk" else 0
    is_ascending = node.option("is_ascend", node.op != "topk")
    inputs = [x, [count] if count > 0 else builder.length(x, axis)]
    values, indices = builder.add_many("TopK", inputs, 2, axis=axis, largest=int(not is_ascending))
    indices = Tensor(builder, indices.name, np.dtype(np.int64))
    wanted = "value" if node.op == "sort" else node.option("ret_typ", "indices")
    if wanted == "mask":
        zeros = builder.full_like(x, 0, x.dtype)
        return [
            builder.add("ScatterElements", zeros, indices, builder.full_like(values, 1, x.dtype), axis=axis)
        ]
    return {"value": [values], "indices": [indices], "both": [values, indices]}[wanted]


@converts("softmax", "softmin", "log_softmax")
def _softmax(builder: Builder, node: Node, x: Tensor, lengths: Tensor | None = None) -> Tensor:
    op = "LogSoftmax" if node.op == "log_softmax" else "Softmax"
    axis = node.axis(-1)
    x = x.astype(node.outputs[0].dtype)
    if node.op == "softmin":
        x = -x
    if node.option("temperature", 1) != 1:
        x = x / node.option("temperature")
    if lengths is None:
        return builder.add(op, x, axis=axis)
    lengths = lengths.astype(np.int64)
    is_valid = (lengths >= 0) & (lengths <= builder.length(x, axis))
    lengths = builder.require(lengths, is_valid, "a softmax's length must be from 0 to its axis's")
    positions = builder.along_axis(builder.positions(x, axis), axis, node.inputs[0].rank)
    is_inside = positions < builder.unsqueeze(lengths, [axis])
    result = builder.add(op, builder.where(is_inside, x, np.finfo(x.dtype).min), axis=axis)
    return builder.where(is_inside, result, 0)


@converts("SoftmaxActivation")
def _softmax_activation(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return builder.add("Softmax", x, axis=1 if node.option("mode") == "channel" else -1)
