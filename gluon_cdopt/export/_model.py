"""Assembling an ONNX model, one MXNet operator at a time."""

from __future__ import annotations

import onnx
from mxnet.gluon import Block
from onnx import helper, numpy_helper

from .._gluon import blocks
from ._builder import Builder, Tensor
from ._graph import Graph, Lengths, Node, Value, numbered, varies
from ._operators import CONVERTERS
from ._size import require_fits

# The operators that we write, and the version of the file format that came with them.
OPSET = 13
IR_VERSION = 7


def to_onnx(graph: Graph, net: Block) -> onnx.ModelProto:
    """The model for `graph`, which was traced from `net`."""
    builder = Builder()
    for x in graph.inputs:
        builder.define(x, _input_tensor(builder, x))
    for name, array in graph.constants.items():
        builder.tensors[name] = builder.constant(array, array.dtype, name)
    for node in graph.nodes:
        try:
            _convert(builder, node)
        except NotImplementedError as error:
            block = _describe_block(node, net)
            raise ValueError(f"cannot export the operator {node.op} of {block} to ONNX: {error}") from error
    outputs = dict(zip(numbered("output", len(graph.outputs)), graph.outputs))
    for name, y in outputs.items():
        builder.nodes.append(helper.make_node("Identity", [builder.tensors[y.name].name], [name]))

    nodes, read = _needed(builder.nodes, set(outputs))
    constants = {name: array for name, array in builder.constants.items() if name in read}
    # Constants that are computed from the weights can be larger than the weights.
    require_fits(sum(array.nbytes for array in constants.values()))
    labels = _labels_of_free_axes(graph)
    onnx_graph = helper.make_graph(
        nodes,
        type(net).__name__,
        [_declaration(x.name, x, labels) for x in graph.inputs],
        [_declaration(name, y, labels) for name, y in outputs.items()],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(
        onnx_graph, ir_version=IR_VERSION, opset_imports=opsets, producer_name="gluon_cdopt"
    )


def _input_tensor(builder: Builder, x: Value) -> Tensor:
    """An input of the file. ONNX Runtime does not check that axes with one label are equally long."""
    tensor = Tensor(builder, x.name, x.dtype)
    for axis, lengths in enumerate(x.axes):
        first = x.axes.index(lengths)
        if varies(lengths) and first != axis:
            are_equal = builder.length(tensor, first).equals(builder.length(tensor, axis))
            rule = f"axes {first} and {axis} of {x.name} must be equally long"
            tensor = builder.require(tensor, are_equal, rule)
    return tensor


def _convert(builder: Builder, node: Node) -> None:
    if node.op not in CONVERTERS:
        raise NotImplementedError("it has no conversion")
    inputs = [builder.tensors[x.name] for x in node.inputs]
    results = CONVERTERS[node.op](builder, node, *inputs)
    if isinstance(results, Tensor):
        results = [results]
    if len(results) < len(node.outputs):
        raise NotImplementedError("only its first output converts")
    for value, result in zip(node.outputs, results):
        builder.define(value, result.astype(value.dtype))


def _needed(nodes: list[onnx.NodeProto], outputs: set[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that lead to `outputs`, and the names of all that those nodes read."""
    kept, read = [], set(outputs)
    for node in reversed(nodes):
        if read.intersection(node.output):
            kept.append(node)
            read.update(node.input)
    return kept[::-1], read


def _describe_block(node: Node, net: Block) -> str:
    """The class and path of the block that made `node`, whose name starts with that block's prefix."""
    path, maker = "", net
    longest = 0
    for block_path, block in blocks.walk(net):
        if node.name.startswith(block.prefix) and len(block.prefix) > longest:
            path, maker = block_path.removesuffix("."), block
            longest = len(block.prefix)
    return f"{type(maker).__name__} at {path!r}" if path else type(maker).__name__


def _labels_of_free_axes(graph: Graph) -> dict[Lengths, str]:
    """Axes that vary together share the label of the first."""
    labels: dict[Lengths, str] = {}
    for x in graph.inputs:
        for axis, lengths in enumerate(x.axes):
            labels.setdefault(lengths, f"{x.name}_axis{axis}")
    return labels


def _declaration(name: str, value: Value, labels: dict[Lengths, str]) -> onnx.ValueInfoProto:
    shape = [labels.get(lengths) if varies(lengths) else lengths[0] for lengths in value.axes]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
