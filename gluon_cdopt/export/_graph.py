"""A traced graph with its constants folded, and how each of its shapes follows the inputs' free axes."""

from __future__ import annotations

import itertools
import json
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

# The length of an axis in each of `Graph.batches`.
Lengths = tuple[int, ...]
# Their shape may be left for the rest of the graph to fix, so they cannot be computed alone.
FILLS = {"_zeros": 0, "_npi_zeros": 0, "_ones": 1, "_npi_ones": 1}


class Value(NamedTuple):
    """An input, a weight, or one output of an operator."""

    name: str
    axes: tuple[Lengths, ...]
    dtype: np.dtype


class Node(NamedTuple):
    """An operator, under its names in MXNet."""

    op: str
    name: str
    attrs: dict[str, str]
    inputs: list[Value]
    outputs: list[Value]


def numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}{index}" for index in range(count)]


def is_free(lengths: Lengths) -> bool:
    return len(set(lengths)) > 1


class Graph:
    """The `nodes` that lead from `inputs` and `constants` to `outputs`.

    `batches` holds the example, and then one batch for each free axis, in which that axis is longer.
    """

    def __init__(self, symbol: Symbol, params: dict[str, NDArray], examples: list[np.ndarray]) -> None:
        self._internals, self._params = symbol.get_internals(), params
        example = dict(zip(numbered("data", len(examples)), examples))
        self.batches = [example, *self._longer_batches(example)]
        description = json.loads(self._internals.tojson())
        nodes, heads = description["nodes"], [tuple(head[:2]) for head in description["heads"]]
        dtypes = self._internals.infer_type(**self._known(example, "dtype"))[1]
        shapes = [self._shapes(self._known(batch, "shape")) for batch in self.batches]
        if not (dtypes and all(shapes)):
            raise ValueError("cannot export a network whose shapes depend on the values of its inputs")
        values, produced = {}, [[] for _ in nodes]  # type: ignore[var-annotated]
        for (index, output), dtype, *shape in zip(heads, dtypes, *shapes):
            name = nodes[index]["name"]
            unique = name if nodes[index]["op"] == "null" else f"{name}:{index}:{output}"
            values[index, output] = Value(unique, tuple(zip(*shape)), np.dtype(dtype))
            produced[index].append(values[index, output])

        self.inputs = [
            Value(name, tuple(zip(*(batch[name].shape for batch in self.batches))), array.dtype)
            for name, array in example.items()
        ]
        self.outputs = [values[tuple(head[:2])] for head in json.loads(symbol.tojson())["heads"]]
        self.nodes, varying = [], set(example)
        for node, outputs in zip(nodes, produced):
            inputs = [values[tuple(entry[:2])] for entry in node["inputs"]]
            if node["op"] in FILLS or any(value.name in varying for value in inputs):
                self.nodes.append(Node(node["op"], node["name"], node.get("attrs", {}), inputs, outputs))
                varying.update(value.name for value in outputs)
        read = {value.name for value in itertools.chain(self.outputs, *(node.inputs for node in self.nodes))}
        places = {values[head].name: place for place, head in enumerate(heads)}
        self.constants = {name: self._computed(places[name]) for name in sorted(read - varying)}

    def _computed(self, place: int) -> np.ndarray:
        symbol = self._internals[place]
        if symbol.name in self._params:
            return self._params[symbol.name].asnumpy()
        arrays = [self._params[name] for name in symbol.list_inputs()]
        return (mx.nd.CachedOp(symbol)(*arrays) if arrays else symbol.eval(mx.cpu())[0]).asnumpy()

    def _known(self, batch: dict[str, np.ndarray], attribute: str) -> dict[str, Any]:
        arrays = {**self._params, **batch}
        return {name: getattr(arrays[name], attribute) for name in self._internals.list_arguments()}

    def _shapes(self, known: dict[str, tuple[int, ...]]) -> Any:
        try:
            arguments, outputs, _ = self._internals.infer_shape_partial(**known)
        except mx.MXNetError:
            return None
        # Some operators overrule the shape of a weight, where others refuse.
        return outputs if arguments == list(known.values()) else None

    def _longer_batches(self, example: dict[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
        """Lengthen each leading axis that the graph lets grow, with the fewest axes of other inputs."""
        leading = [(name, axis) for name, array in example.items() for axis in range(min(array.ndim, 2))]
        batches, random = [], np.random.RandomState(0)
        while leading:
            name, axis = first = leading.pop(0)
            length = example[name].shape[axis]
            peers = [
                (other, k) for other, k in leading if other != name and example[other].shape[k] == length
            ]
            rows = random.randint(length, size=3 * length)
            for others in (group for n in range(len(example)) for group in itertools.combinations(peers, n)):
                batch = {**example, **{key: example[key].take(rows, k) for key, k in (first, *others)}}
                if self._shapes(self._known(batch, "shape")):
                    batches.append(batch)
                    leading = [entry for entry in leading if entry not in others]
                    break
        return batches
