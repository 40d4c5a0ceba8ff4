"""The data on which a file is checked. Most of it is random, so that the user's example may be anything."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from .._checks import Shape
from ._graph import Batch, Graph, Node

# Operators that read the shape of their input, and none of its values.
_READ_ONLY_SHAPES = {"zeros_like", "ones_like", "_npi_full_like", "_contrib_arange_like", "shape_array"}


def batches(graph: Graph, example: Batch) -> Iterator[tuple[str, Batch]]:
    """Each batch, after words that describe it in an error."""
    yield "the example", example
    random = np.random.RandomState(0)
    for number, probe in enumerate(graph.probes):
        if not probe.is_run:
            continue
        largest_indices = _largest_indices(graph, number)
        batch = {}
        for name, shape in probe.inputs.items():
            if name in largest_indices:
                batch[name] = random.randint(largest_indices[name], size=shape) + 1
            else:
                batch[name] = random.standard_normal(shape)
        yield "random inputs", _with_dtypes_of(example, batch)
        if number > 0:
            # Only the example is sure to suit a network that needs, say, points of a manifold.
            batch = {name: _resampled(example[name], shape, random) for name, shape in probe.inputs.items()}
            yield "entries of the example", batch

    # As tokens, these are negative, fractional or past the end of a small table.
    batch = {name: 10 * random.standard_normal(x.shape) for name, x in example.items()}
    yield "large random inputs", _with_dtypes_of(example, batch)
    # These suit a logarithm, and each row lies inside the unit ball.
    batch = {
        name: random.uniform(size=x.shape) / math.sqrt(max(x.shape[-1:], default=1))
        for name, x in example.items()
    }
    yield "small positive inputs", _with_dtypes_of(example, batch)


def _with_dtypes_of(example: Batch, batch: Batch) -> Batch:
    converted = {}
    for name, values in batch.items():
        if example[name].dtype.kind == "b":
            values = values > np.median(values)
        converted[name] = np.asarray(values).astype(example[name].dtype)
    return converted


def _resampled(array: np.ndarray, shape: Shape, random: np.random.RandomState) -> np.ndarray:
    for axis, length in enumerate(shape):
        if length != array.shape[axis]:
            array = array.take(random.randint(array.shape[axis], size=length), axis)
    return array


def _largest_indices(graph: Graph, probe: int) -> dict[str, int]:
    """For each value that ends up as tokens or as sequence lengths, the largest number worth trying."""
    largest: dict[str, int] = {}
    for node in reversed(graph.nodes):
        if node.op in _READ_ONLY_SHAPES:
            continue
        limits = _index_inputs(node, probe)
        for y in node.outputs:
            if y.name in largest:
                limits += [(x.name, largest[y.name]) for x in node.inputs]
        for name, limit in limits:
            largest[name] = min(limit, largest.get(name, limit))
    return largest


def _index_inputs(node: Node, probe: int) -> list[tuple[str, int]]:
    """The input of `node` that counts along an axis, if it has one, and the length of that axis."""
    if node.op == "Embedding":
        indices, table = node.inputs
        return [(indices.name, table.axes[0][probe])]
    default_axes = {
        "take": 0,
        "pick": -1,
        "softmax": -1,
        "SequenceLast": 0,
        "SequenceMask": 0,
        "SequenceReverse": 0,
    }
    if node.op in default_axes and len(node.inputs) == 2:
        data, indices = node.inputs
        return [(indices.name, data.axes[node.axis(default_axes[node.op])][probe])]
    return []
