"""Assembling an ONNX model, one MXNet operator at a time."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from mxnet.gluon import Block
from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph
from onnx import helper, numpy_helper

from ._graph import Graph, Lengths, Node, Value, is_free, numbered
from ._operators import CONVERTERS, as_mxnet_converts

# The newest that MXNet's converters write, and the version of the file format that came with it.
OPSET, IR_VERSION = 13, 7


class Builder:
    """Collects ONNX nodes. Each method takes and returns the names of tensors."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        name = f"constant:{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def add_many(self, op: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        outputs = [f"{op}:{len(self.nodes)}/{index}" for index in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.add_many(op, inputs, 1, **attributes)[0]

    def cast(self, name: str, dtype: Any, wanted: np.dtype) -> str:
        return name if dtype == wanted else self.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(wanted))

    def shape(self, value: Value, sources: Sequence[Value], may_infer: bool) -> str:
        """The shape of `value`. Each free length is read from a tensor that has it, or else inferred."""
        known: dict[Lengths, tuple[str, int]] = {}
        for source in (*self.graph.inputs, *sources):
            known.update({lengths: (source.name, axis) for axis, lengths in enumerate(source.axes)})
        free = [lengths for lengths in value.axes if is_free(lengths)]
        if not free or (may_infer and len(free) == 1):
            return self.constant([-1 if is_free(lengths) else lengths[0] for lengths in value.axes])
        if sum(lengths not in known for lengths in free) > may_infer:
            raise NotImplementedError("its shape does not follow simply from the batch size")

        def length(lengths: Lengths) -> str:
            if not (is_free(lengths) and lengths in known):
                return self.constant([-1 if is_free(lengths) else lengths[0]])
            name, axis = known[lengths]
            return self.add("Gather", self.add("Shape", name), self.constant([axis]))

        return self.add("Concat", *map(length, value.axes), axis=0)

    def reshape(self, name: str, like: Value, sources: Sequence[Value]) -> str:
        return self.add("Reshape", name, self.shape(like, sources, may_infer=True))


def _by_mxnet(builder: Builder, node: Node) -> list[str]:
    """Convert `node` with the function that MXNet has for it."""
    op, attrs = as_mxnet_converts(node)
    if not any(op in MXNetGraph.registry_[version] for version in (12, OPSET)):
        raise NotImplementedError("it has no conversion")
    name = f"{op}:{len(builder.nodes)}/"
    # These functions name their own tensors after their inputs, so each gets inputs of its own.
    inputs = [[SimpleNamespace(name=builder.add("Identity", x.name), dtype=x.dtype)] for x in node.inputs]
    made, dtypes = MXNetGraph.convert_layer(
        {"op": op, "name": name, "attrs": attrs, "inputs": [[index, 0] for index in range(len(inputs))]},
        outputs_lookup=inputs,
        initializer=builder.initializers,
        idx=len(builder.nodes),
        opset_version=OPSET,
    )
    builder.nodes += [item for item in made if isinstance(item, onnx.NodeProto)]
    results = numbered(name, len(node.outputs))
    dtypes = dtypes or [node.inputs[0].dtype] * len(results)
    return [builder.cast(x, np.dtype(dtype), y.dtype) for x, dtype, y in zip(results, dtypes, node.outputs)]


def _place(node: Node, blocks: list[tuple[str, Block]]) -> str:
    """Gluon starts each operator's name with the prefix of the block that made it."""
    makers = [entry for entry in blocks if node.name.startswith(entry[1].prefix)] or blocks[:1]
    path, block = max(makers, key=lambda entry: len(entry[1].prefix))
    return f"{type(block).__name__} at {path[:-1]!r}" if path else type(block).__name__


def _declared(name: str, value: Value, labels: dict[Lengths, str]) -> onnx.ValueInfoProto:
    shape = [labels.get(lengths) if is_free(lengths) else lengths[0] for lengths in value.axes]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def to_onnx(graph: Graph, blocks: list[tuple[str, Block]]) -> onnx.ModelProto:
    """The model for `graph`. `blocks` are its network's, by path, for an error to name."""
    builder, context = Builder(graph), onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = IR_VERSION, {"": OPSET}
    names: dict[str, str] = {}
    for node in graph.nodes:
        first = len(builder.nodes)
        node = node._replace(inputs=[x._replace(name=names.get(x.name, x.name)) for x in node.inputs])
        try:
            results = CONVERTERS.get(node.op, _by_mxnet)(builder, node)
            for made in builder.nodes[first:]:
                onnx.checker.check_node(made, context)
        except Exception as error:  # MXNet's converters refuse with errors of any class.
            place = _place(node, blocks)
            raise ValueError(f"cannot export the operator {node.op} of {place} to ONNX: {error}") from error
        names.update(zip((y.name for y in node.outputs), [results] if isinstance(results, str) else results))

    outputs = dict(zip(numbered("output", len(graph.outputs)), graph.outputs))
    builder.nodes += [
        helper.make_node("Identity", [names.get(y.name, y.name)], [n]) for n, y in outputs.items()
    ]
    read = {name for node in builder.nodes for name in node.input}
    weights = [
        numpy_helper.from_array(array, name) for name, array in graph.constants.items() if name in read
    ]
    labels = {lengths: f"{x.name}_axis{k}" for x in graph.inputs[::-1] for k, lengths in enumerate(x.axes)}
    proto = helper.make_graph(
        builder.nodes,
        type(blocks[0][1]).__name__,
        [_declared(x.name, x, labels) for x in graph.inputs],
        [_declared(name, y, labels) for name, y in outputs.items()],
        weights + [tensor for tensor in builder.initializers if tensor.name in read],
    )
    opset = helper.make_opsetid("", OPSET)
    return helper.make_model(proto, ir_version=IR_VERSION, opset_imports=[opset], producer_name="gluon_cdopt")
