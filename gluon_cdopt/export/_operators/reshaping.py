"""Operators that change an array's shape, join or split arrays, or make an array from a shape."""

from __future__ import annotations

from typing import Union

import numpy as np

from .._builder import Builder, Tensor
from .._graph import FILLS, Node, varies
from .registry import converts

Length = Union[int, Tensor]

# What the special numbers in a new shape stand for. Any other number is a length, and -1 is inferred.
_RESHAPE_CODES = {
    "Reshape": {0: "copy", -2: "copy the rest", -3: "merge", -4: "split"},
    "_npx_reshape": {-2: "copy", -3: "drop", -4: "copy the rest", -5: "merge", -6: "split"},
}


def as_list(option: int | tuple[int, ...]) -> list[int]:
    """An option that may be one integer or several."""
    return [option] if isinstance(option, int) else list(option)


def require_length(builder: Builder, node: Node, x: Tensor, axis: int, shortest: int) -> Tensor:
    """`x`, the first input of `node`, in a file that refuses it if `axis` is free and too short."""
    if shortest <= 1 or not varies(node.inputs[0].axes[axis]):
        return x
    fits = builder.length(x, axis) >= shortest
    return builder.require(x, fits, f"{node.name} needs a length of {shortest}")


def _lengths(builder: Builder, x: Tensor, rank: int) -> list[Tensor]:
    shape = builder.add("Shape", x)
    return [builder.add("Gather", shape, [axis]) for axis in range(rank)]


@converts(*_RESHAPE_CODES)
def _reshape_by_codes(builder: Builder, node: Node, x: Tensor) -> Tensor:
    codes = as_list(node.option("shape" if node.op == "Reshape" else "newshape", ()))
    if not codes and node.op == "Reshape":
        raise NotImplementedError("the deprecated target_shape does not convert; give shape")
    old = _lengths(builder, x, node.inputs[0].rank)
    if node.option("reverse"):
        new = _decode_shape(builder, codes[::-1], old[::-1], _RESHAPE_CODES[node.op])[::-1]
    else:
        new = _decode_shape(builder, codes, old, _RESHAPE_CODES[node.op])
    # ONNX writes a length that stays in its place as 0, and can then infer the shape.
    for axis, (old_length, new_length) in enumerate(zip(old, new)):
        if new_length is old_length:
            new[axis] = 0
    return builder.reshape(x, new)


def _decode_shape(
    builder: Builder, codes: list[int], old: list[Tensor], meanings: dict[int, str]
) -> list[Length]:
    """The new lengths. Each code uses up the old lengths that it speaks of, from the left."""
    codes, old = list(codes), list(old)
    new: list[Length] = []
    while codes:
        code = codes.pop(0)
        meaning = meanings.get(code)
        if meaning == "copy":
            new.append(old.pop(0))
        elif meaning == "copy the rest":
            new += old
            old = []
        elif meaning == "merge":
            new.append(old.pop(0) * old.pop(0))
        elif meaning == "split":
            whole = old.pop(0)
            first, second = codes.pop(0), codes.pop(0)
            new.append(whole / second if first == -1 else first)
            new.append(whole / first if second == -1 else second)
        elif meaning == "drop":
            old.pop(0)
        else:
            new.append(code)
            old = old[1:]
    return new


@converts("_np_reshape")
def _numpy_reshape(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return builder.reshape(x, as_list(node.option("newshape")))


@converts("reshape_like")
def _reshape_like(builder: Builder, node: Node, x: Tensor, like: Tensor) -> Tensor:
    new = _lengths(builder, x, node.inputs[0].rank)
    theirs = _lengths(builder, like, node.inputs[1].rank)
    replaced = slice(node.option("lhs_begin"), node.option("lhs_end"))
    new[replaced] = theirs[node.option("rhs_begin") : node.option("rhs_end")]
    return builder.reshape(x, new)


@converts("Flatten")
def _flatten(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return builder.add("Flatten", x, axis=1)


@converts("expand_dims")
def _expand_dims(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return builder.unsqueeze(x, [node.option("axis")])


@converts("squeeze", "_np_squeeze")
def _squeeze(builder: Builder, node: Node, x: Tensor) -> Tensor:
    (value,) = node.inputs
    if node.option("axis") is not None:
        axes = as_list(node.option("axis"))
    else:
        axes = [axis for axis, lengths in enumerate(value.axes) if set(lengths) == {1}]
        # MXNet would drop any other axis too when its length is 1, but a file's ranks cannot change.
        for axis, lengths in enumerate(value.axes):
            if varies(lengths) and axis not in axes and value.rank - len(axes) > 1:
                x = builder.require(x, builder.length(x, axis) > 1, "squeeze needs an axis for a length of 1")
    if axes:
        x = builder.add("Squeeze", x, axes)
    return with_legacy_rank(builder, node, x, value.rank - len(axes))


def with_legacy_rank(builder: Builder, node: Node, result: Tensor, rank: int) -> Tensor:
    """`result`, which has `rank` axes. Where it has none, a legacy operator gives it shape (1,)."""
    return builder.unsqueeze(result, range(node.outputs[0].rank - rank))


@converts("transpose", "_np_transpose")
def _transpose(builder: Builder, node: Node, x: Tensor) -> Tensor:
    rank = node.inputs[0].rank
    order = node.option("axes") or reversed(range(rank))
    return builder.add("Transpose", x, perm=[axis % rank for axis in order])


@converts("SwapAxis")
def _swap_axes(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return builder.swap_axes(x, node.inputs[0].rank, node.option("dim1", 0), node.option("dim2", 0))


@converts("_np_moveaxis")
def _move_axes(builder: Builder, node: Node, x: Tensor) -> Tensor:
    # Axis k of this empty array has length k, so its shape shows where NumPy moves each axis.
    labelled = np.empty(range(node.inputs[0].rank))
    order = np.moveaxis(labelled, node.option("source"), node.option("destination")).shape
    return builder.add("Transpose", x, perm=order)


@converts("depth_to_space", "space_to_depth")
def _move_blocks(builder: Builder, node: Node, x: Tensor) -> Tensor:
    op = "DepthToSpace" if node.op == "depth_to_space" else "SpaceToDepth"
    return builder.add(op, x, blocksize=node.option("block_size"))


@converts("broadcast_to", "_npi_broadcast_to")
def _broadcast_to(builder: Builder, node: Node, x: Tensor) -> Tensor:
    # A length of 0, or of -2 in mx.np, keeps the old one. To ONNX, a length of 1 does.
    return builder.add("Expand", x, [max(length, 1) for length in as_list(node.option("shape"))])


@converts("broadcast_axis")
def _broadcast_axis(builder: Builder, node: Node, x: Tensor) -> Tensor:
    shape = [1] * node.inputs[0].rank
    for axis, length in zip(as_list(node.option("axis", ())), as_list(node.option("size", ()))):
        shape[axis] = length
    return builder.add("Expand", x, shape)


@converts("broadcast_like")
def _broadcast_like(builder: Builder, node: Node, x: Tensor, like: Tensor) -> Tensor:
    if node.option("lhs_axes") is None:
        return builder.add("Expand", x, builder.add("Shape", like))
    shape: list[Length] = [1] * node.inputs[0].rank
    for axis, their_axis in zip(as_list(node.option("lhs_axes")), as_list(node.option("rhs_axes"))):
        shape[axis] = builder.length(like, their_axis)
    return builder.add("Expand", x, builder.shape(shape))


@converts("tile")
def _tile(builder: Builder, node: Node, x: Tensor) -> Tensor:
    rank = node.outputs[0].rank
    counts = as_list(node.option("reps"))
    x = builder.unsqueeze(x, range(rank - node.inputs[0].rank))
    return builder.add("Tile", x, [1] * (rank - len(counts)) + counts)


def repeat(builder: Builder, x: Tensor, axis: int, count: int) -> Tensor:
    """Each slice of `x` along `axis`, `count` times in a row."""
    length = builder.reshape(builder.length(x, axis) * count, [])
    return builder.add("Gather", x, builder.add("Range", 0, length, 1) / count, axis=axis)


@converts("repeat")
def _repeat(builder: Builder, node: Node, x: Tensor) -> Tensor:
    if node.option("axis") is None:
        x = builder.reshape(x, [-1])
    return repeat(builder, x, node.option("axis", 0), node.option("repeats"))


@converts("Concat", "_npi_concatenate")
def _concatenate(builder: Builder, node: Node, *parts: Tensor) -> Tensor:
    if node.op == "Concat":
        return builder.add("Concat", *parts, axis=node.option("dim", 1))
    return builder.add("Concat", *parts, axis=node.option("dim", node.option("axis", 0)))


@converts("stack", "_npi_stack")
def _stack(builder: Builder, node: Node, *parts: Tensor) -> Tensor:
    axis = node.option("axis", 0)
    return builder.add("Concat", *(builder.unsqueeze(part, [axis]) for part in parts), axis=axis)


@converts("SliceChannel", "_split_v2")
def _split(builder: Builder, node: Node, x: Tensor) -> list[Tensor]:
    axis = node.axis(1)
    if node.op == "SliceChannel" or node.option("sections"):
        parts = _sections(builder, node, x, axis)
    else:
        starts = node.option("indices")
        ends = [*starts[1:], builder.length(x, axis)]
        parts = [
            builder.add("Slice", x, [start], builder.shape([end]), [axis]) for start, end in zip(starts, ends)
        ]
    if node.option("squeeze_axis") and node.outputs[0].rank < node.inputs[0].rank:
        return [builder.add("Squeeze", part, [axis]) for part in parts]
    return parts


def _sections(builder: Builder, node: Node, x: Tensor, axis: int) -> list[Tensor]:
    """One part for each output. As in `array_split`, the first parts share out what is left over."""
    count = len(node.outputs)
    length = builder.length(x, axis)
    left_over = builder.add("Mod", length, count)
    if node.op != "SliceChannel":
        x = require_length(builder, node, x, axis, count)
    elif varies(node.inputs[0].axes[axis]):
        rule = f"{node.name} needs a length that splits into {count} equal parts"
        x = builder.require(x, left_over.equals(0), rule)
    is_longer = builder.constant(np.arange(count)) < left_over
    # Without sizes, ONNX Runtime takes two splits of one array for the same, whatever their counts.
    sizes = length / count + is_longer.astype(np.int64)
    return builder.add_many("Split", [x, sizes], count, axis=axis)


@converts("Pad", "_npi_pad")
def _pad(builder: Builder, node: Node, x: Tensor) -> Tensor:
    mode = node.option("mode", "constant")
    if mode not in ("constant", "edge", "reflect") or node.option("reflect_type", "even") != "even":
        raise NotImplementedError("only constant, edge and reflect padding convert")
    before, after = np.reshape(node.option("pad_width"), (-1, 2)).T.tolist()
    if mode == "reflect":
        for axis, width in enumerate(map(max, before, after)):
            x = require_length(builder, node, x, axis, width + 1)
    filling = node.option("constant_value", node.option("constant_values", 0))
    padded = builder.add("Pad", x, before + after, filling, mode=mode)
    # ONNX Runtime merges a Pad of zeros into a MaxPool that follows, which then ignores those zeros.
    return builder.add("Reshape", padded, builder.add("Shape", padded))


@converts(*FILLS)
def _fill(builder: Builder, node: Node) -> Tensor:
    (y,) = node.outputs
    shape = [builder.matching_length(lengths) if varies(lengths) else lengths[0] for lengths in y.axes]
    return builder.add("Expand", builder.constant(FILLS[node.op], y.dtype), builder.shape(shape))


@converts("zeros_like", "ones_like", "_npi_full_like")
def _fill_like(builder: Builder, node: Node, x: Tensor) -> Tensor:
    number = node.option("fill_value", 1 if node.op == "ones_like" else 0)
    return builder.full_like(x, number, node.outputs[0].dtype)


@converts("_contrib_arange_like")
def _arange_like(builder: Builder, node: Node, x: Tensor) -> Tensor:
    if node.option("axis") is None:
        counts = builder.add("Range", 0, builder.add("Size", x), 1)
        counts = builder.add("Reshape", counts, builder.add("Shape", x))
    else:
        counts = builder.positions(x, node.axis())
    steps = (counts / node.option("repeat", 1)).astype(node.outputs[0].dtype)
    return steps * node.option("step", 1) + node.option("start", 0)


@converts("shape_array")
def _shape(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return builder.add("Shape", x)


@converts("size_array")
def _size(builder: Builder, node: Node, x: Tensor) -> Tensor:
    return builder.unsqueeze(builder.add("Size", x), [0])
