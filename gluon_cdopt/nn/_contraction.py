"""The bilinear form ``y[n, k] = x1[n] @ W[k] @ x2[n]``, by whichever order of products is cheapest."""

from __future__ import annotations

import math

from .._checks import Shape
from .._ops import Tensor, linear, needs_gradient, operators

# Entries of the intermediate that one input row may hold at a time; wider layers work in pieces.
MAX_INTERMEDIATE_PER_ROW = 8192


def contract(x1: Tensor, x2: Tensor, weight: Tensor, shape: Shape, rows: int) -> Tensor:
    """Inputs ``(n, in1)`` and ``(n, in2)``, `weight` of `shape` ``(out, in1, in2)``; `n` is about `rows`."""
    out, in1, in2 = shape
    # All orders do the same large product. They differ in the entries that they move besides.
    costs = {_through_second: rows * out * in1, _through_first: rows * out * in2 + math.prod(shape)}
    if in1 * in2 <= max(MAX_INTERMEDIATE_PER_ROW, out):
        costs[_through_outer_product] = rows * in1 * in2
    return min(costs, key=costs.__getitem__)(x1, x2, weight, shape)


def _through_outer_product(x1: Tensor, x2: Tensor, weight: Tensor, shape: Shape) -> Tensor:
    out, in1, in2 = shape
    pairs = operators(x1).batch_dot(x1.reshape((-1, in1, 1)), x2.reshape((-1, 1, in2)))
    return linear(pairs.reshape((-1, in1 * in2)), weight.reshape((out, in1 * in2)), out)


def _through_first(x1: Tensor, x2: Tensor, weight: Tensor, shape: Shape) -> Tensor:
    out, in1, in2 = shape
    return _in_pieces(x2, x1, weight.transpose((0, 2, 1)), (out, in2, in1), kept_is_first=False)


def _through_second(x1: Tensor, x2: Tensor, weight: Tensor, shape: Shape) -> Tensor:
    return _in_pieces(x1, x2, weight, shape, kept_is_first=True)


def _in_pieces(kept: Tensor, contracted: Tensor, weight: Tensor, shape: Shape, kept_is_first: bool) -> Tensor:
    F = operators(weight)
    out, kept_width, contracted_width = shape
    step = max(1, MAX_INTERMEDIATE_PER_ROW // kept_width)
    results = []
    for begin in range(0, out, step):
        count = min(step, out - begin)
        piece = weight if count == out else F.slice_axis(weight, axis=0, begin=begin, end=begin + count)
        partial = linear(contracted, piece.reshape((-1, contracted_width)), count * kept_width)
        partial = partial.reshape((-1, count, kept_width))
        # The first input goes first, because ONNX export takes input shapes in the graph's order.
        if kept_is_first:
            result = F.batch_dot(kept.reshape((-1, 1, kept_width)), partial, transpose_b=True)
        else:
            result = F.batch_dot(partial, kept.reshape((-1, kept_width, 1)))
        results.append(result.reshape((-1, count)))
        if count < out and not needs_gradient(result):
            result.wait_to_read()  # Or the engine would start every piece at once.
    return results[0] if len(results) == 1 else F.concat(*results, dim=1)
