"""Finding the *free* axes of a network's inputs: those whose length may differ from the example's.

MXNet has no symbolic lengths. So we *probe*: we change the length of an axis, and ask MXNet to infer every
shape in the graph. That computes nothing, so a probe may be far larger than memory.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.symbol import Symbol

from .._checks import Shape

# An input's name, and the number of one of its axes.
Axis = tuple[str, int]
# How many of each input's first axes may be free: the batch, and a sequence's length. A later axis is free
# only as a companion of one of those, as the last axis of an attention mask is.
LEADING_AXES = 2
# With many inputs there are too many sets of axes to try them all.
MAX_COMPANION_SETS = 64


class Probe(NamedTuple):
    """Shapes of the inputs that the graph accepts, and the shapes of all its values that follow."""

    inputs: dict[str, Shape]
    values: list[Shape]
    # Whether the network has run at these shapes. The finished file is then checked at them.
    is_run: bool = False
    # The axes whose lengths differ from the example's.
    changed: frozenset[Axis] = frozenset()


def with_fixed_length(probes: list[Probe], lengths: tuple[int, ...]) -> list[Probe]:
    """`probes` without those of any free axis that changes `lengths`, which has one entry for each probe."""
    causes = {probe.changed for probe, length in zip(probes, lengths) if length != lengths[0]}
    return [probe for probe in probes if probe.changed not in causes]


class Prober:
    """Finds the probes of one graph.

    Parameters
    ----------
    symbol : Symbol
    weights, example : dict
        The graph's weights and the example's inputs, by name.
    runs : callable
        Whether the network runs on inputs of given shapes. Some operators check a shape only as they run.
    """

    def __init__(
        self,
        symbol: Symbol,
        weights: dict[str, np.ndarray],
        example: dict[str, np.ndarray],
        runs: Callable[[dict[str, Shape]], bool],
    ) -> None:
        self._runs = runs
        self._internals = symbol.get_internals()  # Its outputs are all the values in the graph.
        self._pairs_of_equal_size = _pairs_of_equal_size(self._internals)
        self._weights = {name: array.shape for name, array in weights.items()}
        self._example = {name: array.shape for name, array in example.items()}
        self._example_values = self._infer_for_the_example()

    def _infer_for_the_example(self) -> list[Shape]:
        values = self._infer(self._internals, self._example)
        if values is not None and None not in values:
            return values
        for value in self._internals:
            shapes = self._infer(value, self._example)
            if shapes is None or None in shapes:
                op = json.loads(value.tojson())["nodes"][-1]["op"]
                raise ValueError(
                    f"cannot export the operator {op} to ONNX: MXNet cannot infer its shapes from those of "
                    "the network's inputs"
                )
        raise ValueError("cannot export this network to ONNX: MXNet cannot infer its shapes")

    def probes(self) -> list[Probe]:
        """The example's shapes, and then several other lengths of each free axis."""
        probes = [Probe(self._example, self._example_values, is_run=True)]
        axes = [(name, axis) for name, shape in self._example.items() for axis in range(len(shape))]
        leading = [(name, axis) for name, axis in axes if axis < LEADING_AXES]
        free: set[Axis] = set()
        for first in leading:
            if first in free:
                continue
            for companions in self._possible_companions(first, axes):
                found = self._vary([first, *companions])
                if found:
                    probes += found
                    free.update(companions)
                    break
        return probes

    def _length(self, axis: Axis) -> int:
        name, number = axis
        return self._example[name][number]

    def _possible_companions(self, first: Axis, axes: list[Axis]) -> Iterator[tuple[Axis, ...]]:
        """Sets of other axes that may have to change with `first`, as a mask's batch does."""
        candidates = [axis for axis in axes if axis != first and self._length(axis) == self._length(first)]
        smallest_first = (
            companions
            for count in range(len(candidates) + 1)
            for companions in itertools.combinations(candidates, count)
        )
        yield from itertools.islice(smallest_first, MAX_COMPANION_SETS)
        if 2 ** len(candidates) <= MAX_COMPANION_SETS:
            return
        by_input: dict[str, list[Axis]] = {}
        for name, number in candidates:
            if name != first[0] and number < LEADING_AXES:
                by_input.setdefault(name, []).append((name, number))
        one_of_every_input = itertools.product(*by_input.values())
        yield from itertools.islice(one_of_every_input, MAX_COMPANION_SETS)
        yield tuple(candidates)

    def _vary(self, axes: list[Axis]) -> list[Probe]:
        """The probes that the graph accepts when all of `axes` take another length together."""
        length = self._length(axes[0])
        # Divisors and multiples serve a network that cuts the axis into blocks.
        divisors = [n for n in range(1, length) if length % n == 0]
        shorter = sorted({*range(1, 9), *divisors, length - 1} & set(range(1, length)))
        nearest = self._first_that_runs(axes, [length + 1, length + 2, 2 * length, 3 * length])
        if nearest is None:
            # A length of 1 fits almost anywhere, by broadcasting, so it does not show that the axis is free.
            nearest = self._first_that_runs(axes, [n for n in reversed(shorter) if n > 1])
        if nearest is None:
            return []
        shortest = self._first_that_runs(axes, shorter)
        # Only a long probe shows that x[:, :512] is not always as long as x.
        longest = next(self._inferred(axes, [length * factor for factor in (4096, 512, 64, 8, 4, 2)]), None)
        return [probe for probe in (shortest, nearest, longest) if probe is not None]

    def _first_that_runs(self, axes: list[Axis], lengths: list[int]) -> Probe | None:
        for probe in self._inferred(axes, lengths):
            if self._runs(probe.inputs):
                return probe._replace(is_run=True)
        return None

    def _inferred(self, axes: list[Axis], lengths: list[int]) -> Iterator[Probe]:
        """A probe for each of `lengths` for which the graph's shapes fit together."""
        for length in lengths:
            inputs = {
                name: tuple(length if (name, axis) in axes else old for axis, old in enumerate(shape))
                for name, shape in self._example.items()
            }
            values = self._infer(self._internals, inputs)
            if values is None or not all(map(_is_like, values, self._example_values)):
                continue
            if all(math.prod(values[a]) == math.prod(values[b]) for a, b in self._pairs_of_equal_size):
                yield Probe(inputs, values, changed=frozenset(axes))

    def _infer(self, symbol: Symbol, inputs: dict[str, Shape]) -> list[Shape] | None:
        """The shape of each output of `symbol`, or None if it refuses these inputs."""
        shapes = {**self._weights, **inputs}
        given = {name: shapes[name] for name in symbol.list_arguments()}
        try:
            arguments, values, _ = symbol.infer_shape_partial(**given)
        except mx.MXNetError:
            return None
        # Some operators overrule the shape of a weight that does not fit, where others raise.
        return values if arguments == list(given.values()) else None


def _pairs_of_equal_size(internals: Symbol) -> list[tuple[int, int]]:
    """Positions of values that must have equally many entries, though MXNet's inference does not check it.

    They are the input and output of a reshape, and the inputs of a stack.
    """
    description = json.loads(internals.tojson())
    positions = {tuple(head[:2]): position for position, head in enumerate(description["heads"])}
    pairs = []
    for index, node in enumerate(description["nodes"]):
        inputs = [positions[tuple(entry[:2])] for entry in node["inputs"]]
        if "reshape" in node["op"].lower():
            pairs.append((inputs[0], positions[index, 0]))
        elif node["op"] in ("stack", "_npi_stack"):
            pairs += zip(inputs, inputs[1:])
    return pairs


def _is_like(shape: Shape | None, example: Shape) -> bool:
    """Whether `shape` has as many axes as `example`, and none of them has become empty or unknown."""
    if shape is None or len(shape) != len(example):
        return False
    return all(length > 0 or length == old for length, old in zip(shape, example))
