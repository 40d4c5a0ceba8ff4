"""A traced symbol as a list of operators, with the shape and dtype of every value."""

from __future__ import annotations

import ast
import json
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.symbol import Symbol

from .._arrays import from_numpy
from ._shapes import Probe

# An array for each input, by name.
Batch = dict[str, np.ndarray]
# The length of one axis in each of `Graph.probes`, the example's first.
Lengths = tuple[int, ...]
# Operators that fill an array with one number. They may leave a length for the rest of the graph to decide,
# as a recurrent layer's initial state does with the batch size, so they cannot be computed on their own.
FILLS = {"_zeros": 0, "_npi_zeros": 0, "_ones": 1, "_npi_ones": 1}


def numbered(name: str, count: int) -> list[str]:
    """Gluon's names for inputs: ``data`` if there is one, otherwise ``data0``, ``data1``, ..."""
    return [name] if count == 1 else [f"{name}{index}" for index in range(count)]


def varies(lengths: Lengths) -> bool:
    return len(set(lengths)) > 1


class NeedsFixedLength(Exception):
    """A conversion cannot follow an axis that has these `lengths` in the probes."""

    def __init__(self, lengths: Lengths) -> None:
        super().__init__()
        self.lengths = lengths


class Value(NamedTuple):
    """An input, a weight, or one output of an operator."""

    name: str
    axes: tuple[Lengths, ...]
    dtype: np.dtype
    # The names of the network's inputs from which it is computed.
    sources: frozenset[str]

    @property
    def rank(self) -> int:
        return len(self.axes)

    def fixed_length(self, axis: int) -> int:
        """The length of `axis`, for a conversion that cannot follow a length that varies."""
        if varies(self.axes[axis]):
            raise NeedsFixedLength(self.axes[axis])
        return self.axes[axis][0]


class Node(NamedTuple):
    """One use of an MXNet operator."""

    op: str
    name: str
    # MXNet keeps every option as text, and leaves out those that were not given.
    attrs: dict[str, str]
    inputs: list[Value]
    outputs: list[Value]

    def option(self, name: str, default: Any = None) -> Any:
        """An option as a Python value. `default` serves if it is absent or None."""
        text = self.attrs.get(name, "None")
        if text == "None":
            return default
        if text in ("true", "false"):
            return text == "true"
        if text in ("inf", "-inf", "nan"):
            return float(text)
        try:
            return ast.literal_eval(text)
        except (SyntaxError, ValueError):  # It is a word, such as "relu".
            return text

    def axis(self, default: int | None = None, name: str = "axis") -> int:
        """An option that names an axis of the first input, counted from the front."""
        return self.option(name, default) % self.inputs[0].rank


class Graph:
    """The operators that lead from a network's inputs to its outputs.

    Attributes
    ----------
    inputs, outputs : list of Value
    nodes : list of Node
        In the order of computing. What depends on the weights alone is left out, and is in `constants`.
    constants : dict
        The arrays that the nodes read, by name.
    weights : dict
        The network's own weights, from which the constants were computed.
    probes : list of Probe
        The shapes of the inputs for which `Value.axes` gives the lengths.
    """

    def __init__(
        self, symbol: Symbol, weights: dict[str, np.ndarray], example: Batch, probes: list[Probe]
    ) -> None:
        self.symbol = symbol
        self.weights = weights
        self.probes = probes
        internals = symbol.get_internals()
        self.inputs = [
            Value(
                name, tuple(zip(*(probe.inputs[name] for probe in self.probes))), x.dtype, frozenset([name])
            )
            for name, x in example.items()
        ]
        values, every_node = self._read(internals, example)
        self.outputs = [values[index, output] for index, output, *_ in json.loads(symbol.tojson())["heads"]]

        self.nodes = []
        computed_in_file = set(example)
        for node in every_node:
            if node.op in FILLS or any(x.name in computed_in_file for x in node.inputs):
                self.nodes.append(node)
                computed_in_file.update(y.name for y in node.outputs)

        needed = {x.name for node in self.nodes for x in node.inputs} | {y.name for y in self.outputs}
        self.constants = {}
        for position, value in enumerate(values.values()):
            if value.name in weights and value.name in needed:
                self.constants[value.name] = weights[value.name]
            elif value.name in needed and value.name not in computed_in_file:
                (self.constants[value.name],) = evaluate(internals[position], weights)

    def _read(self, internals: Symbol, example: Batch) -> tuple[dict[tuple[int, int], Value], list[Node]]:
        """Every value, by the numbers of its node and output in MXNet's JSON, and every node."""
        arrays = {**self.weights, **example}
        dtypes = internals.infer_type(**{name: arrays[name].dtype for name in internals.list_arguments()})[1]
        description = json.loads(internals.tojson())
        values: dict[tuple[int, int], Value] = {}
        nodes: dict[int, Node] = {}
        for position, (index, output, *_) in enumerate(description["heads"]):
            entry = description["nodes"][index]
            inputs = [values[source, number] for source, number, *_ in entry["inputs"]]
            axes = tuple(zip(*(probe.values[position] for probe in self.probes)))
            dtype = np.dtype(dtypes[position])
            if entry["op"] == "null":  # An input or a weight.
                sources = frozenset(example.keys() & {entry["name"]})
                values[index, output] = Value(entry["name"], axes, dtype, sources)
                continue
            sources = frozenset(name for x in inputs for name in x.sources)
            # A block that is called twice gives two nodes the same name.
            values[index, output] = Value(f"{entry['name']}:{index}:{output}", axes, dtype, sources)
            if index not in nodes:
                nodes[index] = Node(entry["op"], entry["name"], entry.get("attrs", {}), inputs, [])
            nodes[index].outputs.append(values[index, output])
        return values, list(nodes.values())


def evaluate(symbol: Symbol, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
    """The outputs of `symbol`, whose variables take their values from `arrays`."""
    inputs = [from_numpy(arrays[name], ctx=mx.cpu()) for name in symbol.list_inputs()]
    outputs = mx.nd.CachedOp(symbol)(*inputs) if inputs else symbol.eval(mx.cpu())
    if not isinstance(outputs, list):
        outputs = [outputs]
    return [output.asnumpy() for output in outputs]
