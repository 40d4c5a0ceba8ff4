"""Operators that select entries: slices, look-ups, sequences of given lengths, and parts of matrices."""

from __future__ import annotations

import numpy as np

from .._builder import Builder, Tensor
from .._graph import Node, varies
from .registry import converts
from .reshaping import as_list, require_length, with_legacy_rank

# A slice's bound that lies past the end of any axis.
FAR = 2**62


@converts("slice")
def _slice(builder: Builder, node: Node, x: Tensor) -> Tensor:
    begins, ends, steps = [], [], []
    given_begins, given_ends, given_steps = (_bounds(node, name) for name in ("begin", "end", "step"))
    for axis, (begin, end) in enumerate(zip(given_begins, given_ends)):
        step = (given_steps and given_steps[axis]) or 1
        first, last = (0, FAR) if step > 0 else (FAR, -FAR)
        # ONNX would move a start that lies before the first entry onto it.
        if step < 0 and begin is not None and begin < -1 and varies(node.inputs[0].axes[axis]):
            has_start = builder.length(x, axis) >= -begin
            x = builder.require(x, has_start, f"the slice that {node.name} takes is empty")
        begins.append(first if begin is None else begin)
        ends.append(last if end is None else end)
        steps.append(step)
    part = builder.add("Slice", x, begins, ends, list(range(len(steps))), steps)
    return _require_not_empty(builder, node, part)


def _require_not_empty(builder: Builder, node: Node, part: Tensor) -> Tensor:
    """`part`, which was cut from the input of `node`. Few of MXNet's operators take an empty array."""
    cuts_a_free_axis = any(
        varies(old) and old != new for old, new in zip(node.inputs[0].axes, node.outputs[0].axes)
    )
    if not cuts_a_free_axis:
        return part
    return builder.require(part, builder.add("Shape", part) > 0, f"the slice that {node.name} takes is empty")


def _bounds(node: Node, name: str) -> list[int | None]:
    return [None] if node.attrs.get(name) == "None" else [*as_list(node.option(name, ()))]


@converts("slice_axis")
def _slice_axis(builder: Builder, node: Node, x: Tensor) -> Tensor:
    axis = node.axis()
    begin = node.option("begin", 0)
    end = node.option("end")
    # ONNX would shorten a slice that does not fit, where this operator raises.
    x = require_length(builder, node, x, axis, max(abs(begin), abs(end or 0)))
    part = builder.add("Slice", x, [begin], [FAR if end is None else end], [axis])
    return _require_not_empty(builder, node, part)


@converts("slice_like")
def _slice_like(builder: Builder, node: Node, x: Tensor, like: Tensor) -> Tensor:
    rank = node.inputs[0].rank
    axes = [axis % rank for axis in as_list(node.option("axes", ())) or range(rank)]
    ends = builder.add("Gather", builder.add("Shape", like), axes)
    fits = ends <= builder.add("Gather", builder.add("Shape", x), axes)
    ends = builder.require(
        ends, fits, f"the input is longer than the array that {node.name} cuts to its length"
    )
    return builder.add("Slice", x, [0] * len(axes), ends, axes)


@converts("reverse", "_npi_flip")
def _flip(builder: Builder, node: Node, x: Tensor) -> Tensor:
    axes = as_list(node.option("axis", tuple(range(node.inputs[0].rank))))
    count = len(axes)
    return builder.add("Slice", x, [FAR] * count, [-FAR] * count, axes, [-1] * count)


@converts("_np_roll")
def _roll(builder: Builder, node: Node, x: Tensor) -> Tensor:
    if node.option("axis") is None:
        raise NotImplementedError("it converts only with an axis")
    for axis, shift in np.broadcast(node.option("axis"), node.option("shift")):
        indices = builder.add("Mod", builder.positions(x, axis) - shift, builder.length(x, axis))
        x = builder.add("Gather", x, indices, axis=int(axis))
    return x


def _as_integers(builder: Builder, indices: Tensor) -> Tensor:
    """`indices` without their fractions. MXNet casts them to 32 bits, in which a larger one overflows."""
    if indices.dtype == np.int32:
        return indices.astype(np.int64)
    exact = indices.astype(np.float64)
    fits = (exact >= -(2**31)) & (exact < 2**31)
    return builder.require(indices.astype(np.int64), fits, "an index must fit in 32 bits")


def _valid_indices(builder: Builder, indices: Tensor, length: Tensor, mode: str) -> Tensor:
    """Integers below `length`. MXNet clips or wraps an index out of range, where ONNX wraps or raises."""
    length = builder.reshape(length, [])
    if mode == "raise":
        is_valid = (indices >= 0) & (indices <= (length - 1).astype(indices.dtype))
        return builder.require(indices.astype(np.int64), is_valid, "an index is out of range")
    indices = _as_integers(builder, indices)
    if mode == "clip":
        return builder.add("Clip", indices, 0, length - 1)
    return builder.add("Mod", indices, length)


@converts("Embedding")
def _embedding(builder: Builder, node: Node, tokens: Tensor, table: Tensor) -> Tensor:
    rows = builder.constant(node.option("input_dim"))
    return builder.add("Gather", table, _valid_indices(builder, tokens, rows, "clip"))


@converts("take")
def _take(builder: Builder, node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.axis(0)
    indices = _valid_indices(builder, indices, builder.length(x, axis), node.option("mode", "clip"))
    return builder.add("Gather", x, indices, axis=axis)


@converts("pick")
def _pick(builder: Builder, node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.axis(-1)
    rank = node.inputs[0].rank
    indices = _valid_indices(builder, indices, builder.length(x, axis), node.option("mode", "clip"))
    shape = [1 if other == axis else builder.length(x, other) for other in range(rank)]
    picked = builder.add("GatherElements", x, builder.reshape(indices, shape), axis=axis)
    if node.outputs[0].rank == rank:
        return picked
    return builder.add("Squeeze", picked, [axis])


@converts("gather_nd")
def _gather_nd(builder: Builder, node: Node, x: Tensor, indices: Tensor) -> Tensor:
    # MXNet has the coordinates along the first axis, and ONNX along the last.
    rank = node.inputs[1].rank
    count = node.inputs[1].fixed_length(0)
    indices = builder.add("Transpose", indices, perm=[*range(1, rank), 0])
    lengths = builder.add("Gather", builder.add("Shape", x), list(range(count))).astype(indices.dtype)
    is_valid = (indices >= -lengths) & (indices <= lengths - 1)
    # MXNet adds the length before it drops a fraction, so -0.5 is the last entry.
    wrapped = builder.add("Mod", (indices + lengths).astype(np.int64), lengths.astype(np.int64))
    indices = builder.require(wrapped, is_valid, "an index is out of range")
    entries = builder.add("GatherND", x, indices)
    return with_legacy_rank(builder, node, entries, rank - 1 + node.inputs[0].rank - count)


@converts("one_hot")
def _one_hot(builder: Builder, node: Node, indices: Tensor) -> Tensor:
    # ONNX's OneHot wraps a negative index, for which MXNet gives a row that is all off.
    classes = builder.constant(np.arange(node.option("depth")))
    is_on = builder.unsqueeze(_as_integers(builder, indices), [-1]).equals(classes)
    on_value = builder.constant(node.option("on_value", 1), node.outputs[0].dtype)
    return builder.where(is_on, on_value, node.option("off_value", 0))


def _sequence_lengths(builder: Builder, lengths: Tensor, x: Tensor, axis: int, shortest: int) -> Tensor:
    """`lengths` as integers. Outside this range MXNet reads or writes past its arrays."""
    lengths = lengths.astype(np.int64)
    is_valid = (lengths >= shortest) & (lengths <= builder.length(x, axis))
    return builder.require(lengths, is_valid, f"a sequence's length must be from {shortest} to its axis's")


@converts("SequenceMask")
def _mask_sequences(builder: Builder, node: Node, x: Tensor, lengths: Tensor | None = None) -> Tensor:
    if lengths is None:
        return x
    time_axis = node.axis(0)
    rank = node.inputs[0].rank
    lengths = lengths.astype(np.int64)
    lengths = builder.require(lengths, lengths >= 0, "a sequence's length cannot be negative")
    steps = builder.along_axis(builder.positions(x, time_axis), time_axis, rank)
    is_inside = steps < builder.along_axis(lengths, 1 - time_axis, rank)
    return builder.where(is_inside, x, node.option("value", 0))


@converts("SequenceLast")
def _last_step(builder: Builder, node: Node, x: Tensor, lengths: Tensor | None = None) -> Tensor:
    time_axis = node.axis(0)
    if lengths is None:
        return builder.add("Gather", x, builder.constant(-1), axis=time_axis)
    steps = _sequence_lengths(builder, lengths, x, time_axis, shortest=1) - 1
    samples = builder.positions(x, 1 - time_axis)
    coordinates = [steps, samples] if time_axis == 0 else [samples, steps]
    pairs = builder.add("Concat", *(builder.unsqueeze(column, [1]) for column in coordinates), axis=1)
    return builder.add("GatherND", x, pairs)


@converts("SequenceReverse")
def _reverse_sequences(builder: Builder, node: Node, x: Tensor, lengths: Tensor | None = None) -> Tensor:
    if lengths is None:
        return builder.add("Slice", x, [FAR], [-FAR], [0], [-1])
    lengths = _sequence_lengths(builder, lengths, x, 0, shortest=1)
    return builder.add("ReverseSequence", x, lengths, time_axis=0, batch_axis=1)


def _diagonal_numbers(builder: Builder, matrices: Tensor) -> Tensor:
    """For each place in a matrix, its column minus its row."""
    return builder.positions(matrices, -1) - builder.unsqueeze(builder.positions(matrices, -2), [1])


@converts("_npi_tril")
def _lower_triangle(builder: Builder, node: Node, x: Tensor) -> Tensor:
    if node.inputs[0].rank == 1:  # NumPy takes a vector for every row of a square matrix.
        length = builder.length(x, 0)
        x = builder.add("Expand", x, builder.shape([length, length]))
    return builder.where(_diagonal_numbers(builder, x) <= node.option("k", 0), x, 0)


@converts("_linalg_extractdiag")
def _extract_diagonal(builder: Builder, node: Node, x: Tensor) -> Tensor:
    offset = node.option("offset", 0)
    only_diagonal = builder.where(_diagonal_numbers(builder, x).equals(offset), x, 0)
    row_sums = builder.reduce("Sum", only_diagonal, [node.inputs[0].rank - 1], keepdims=False)
    # The first or the last rows have no entry on a diagonal other than the main one.
    return builder.add("Slice", row_sums, [max(-offset, 0)], builder.length(x, -1) - offset, [-1])


@converts("_linalg_makediag")
def _make_diagonal(builder: Builder, node: Node, x: Tensor) -> Tensor:
    if node.option("offset", 0):
        raise NotImplementedError("only the main diagonal converts")
    positions = builder.positions(x, -1)
    is_diagonal = positions.equals(builder.unsqueeze(positions, [1]))
    return builder.where(is_diagonal, builder.unsqueeze(x, [-1]), 0)


@converts("_linalg_extracttrian")
def _extract_triangle(builder: Builder, node: Node, x: Tensor) -> Tensor:
    side = node.inputs[0].fixed_length(-1)
    offset = node.option("offset", 0)
    is_lower = node.option("lower", True) if offset == 0 else offset < 0
    rows, columns = np.tril_indices(side, -abs(offset))
    if not is_lower:  # MXNet reads an upper triangle column by column.
        rows, columns = columns, rows
    entries = builder.reshape(x, [0] * (node.inputs[0].rank - 2) + [side * side])
    return builder.add("Gather", entries, builder.constant(rows * side + columns), axis=-1)
