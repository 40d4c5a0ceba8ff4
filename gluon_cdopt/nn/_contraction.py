"""The bilinear form ``y[n, k] = x1[n] @ W[k] @ x2[n]``, by whichever order of products is cheapest.

There are three orders. Each does one large matrix product of the same size, and they differ in the
intermediate array that they make for each row of the inputs:

- "second" multiplies `W` by `x2`, which gives ``out * in1`` entries, and then by `x1`.
- "first" multiplies `W` by `x1`, which gives ``out * in2`` entries, and then by `x2`. It must transpose `W`.
- "pairs" takes the outer product of `x1` and `x2`, with ``in1 * in2`` entries, and multiplies that by `W`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import mxnet as mx

from .. import _kernels
from .._arrays import Tensor, needs_gradient, operators
from .._checks import Shape
from .._gluon.parameter import ManifoldParameter
from .._kernels import MAX_INTERMEDIATE_PER_ROW, TYPICAL_ROWS, linear, split_rows, trained_linear
from ..manifolds.base import Fold


def is_trained(weight: ManifoldParameter) -> bool:
    """Whether to choose the operators for a backward pass too.

    A graph is traced only once, perhaps outside `record()`. So a constrained weight always counts as
    trained, and a frozen copy's does not unless it is being recorded.
    """
    return weight.is_constrained or mx.autograd.is_recording()


@dataclass(frozen=True)
class BilinearForm:
    """The form for a weight of `shape` ``(out, in1, in2)``, and inputs ``(n, in1)`` and ``(n, in2)``.

    `rows` is about `n`, and `trains` is the result of `is_trained`. Both affect only the speed.
    """

    shape: Shape
    rows: int
    trains: bool

    def __call__(self, x1: Tensor, x2: Tensor, weight: Tensor) -> Tensor:
        out, in1, in2 = self.shape
        rows = self.rows
        if isinstance(x1, mx.sym.Symbol):
            # The graph will serve other batches too, and what suits a tiny one can be very slow on those.
            rows = max(rows, TYPICAL_ROWS)
        entries_moved = {"second": rows * out * in1, "first": rows * out * in2 + math.prod(self.shape)}
        if self._pairs_fit:
            entries_moved["pairs"] = rows * in1 * in2

        order = _kernels.cheapest(entries_moved)
        if order == "pairs":
            return self._pairs_times_weight(self._pairs(x1, x2), weight)
        if order == "first":
            return self._one_input_at_a_time(x1, x2, weight.transpose((0, 2, 1)), x1_is_early=True)
        return self._one_input_at_a_time(x2, x1, weight, x1_is_early=False)

    # Folding A into the inputs.
    #
    # Under the layout `row_major`, each row of the manifold's variable X is a *run* of `out` consecutive
    # entries of the weight. If A(X) = X M', the form can use the raw weight, and apply the factor M to the
    # runs of inputs that those entries multiply. They are runs of x2 if `out` divides its width, and
    # otherwise runs of the outer product.

    @property
    def input_runs(self) -> int:
        """How many runs `with_factor_on_inputs` would apply its factor to, or 0 if it cannot be used."""
        out, in1, in2 = self.shape
        if in2 % out == 0:
            return self.rows * in2 // out
        if in1 * in2 % out == 0 and self._pairs_fit:
            return self.rows * in1 * in2 // out
        return 0

    def with_factor_on_inputs(self, x1: Tensor, x2: Tensor, weight: Tensor, factor: Fold) -> Tensor:
        """The form of the effective weight, from the raw `weight` and the `factor` that `fold` returned."""
        out, in1, in2 = self.shape

        def apply_to_runs(x: Tensor, width: int) -> Tensor:
            return factor(x.reshape((-1, out))).reshape((-1, width))

        if in2 % out == 0:
            return self(x1, apply_to_runs(x2, in2), weight)
        return self._pairs_times_weight(apply_to_runs(self._pairs(x1, x2), in1 * in2), weight)

    # The order "pairs".

    @property
    def _pairs_fit(self) -> bool:
        """Whether the outer products are within the memory limit, or no larger than the output."""
        out, in1, in2 = self.shape
        return in1 * in2 <= max(MAX_INTERMEDIATE_PER_ROW, out)

    def _pairs(self, x1: Tensor, x2: Tensor) -> Tensor:
        """Each row's outer product, flattened: shape ``(n, in1 * in2)``."""
        _, in1, in2 = self.shape
        outer = _row_by_row(x1.reshape((-1, in1, 1)), x2.reshape((-1, 1, in2)))
        return outer.reshape((-1, in1 * in2))

    def _pairs_times_weight(self, pairs: Tensor, weight: Tensor) -> Tensor:
        out, in1, in2 = self.shape
        return self._linear(pairs, weight.reshape((out, in1 * in2)), (out, in1 * in2))

    # The orders "first" and "second".

    def _one_input_at_a_time(self, early: Tensor, late: Tensor, weight: Tensor, x1_is_early: bool) -> Tensor:
        """Multiply `weight`, of shape ``(out, late's width, early's width)``, by `early` and then by `late`.

        If the intermediate would be too large, the outputs are computed a piece at a time.
        """
        out, in1, in2 = self.shape
        early_width, late_width = (in1, in2) if x1_is_early else (in2, in1)
        piece_size = out
        if out * late_width > MAX_INTERMEDIATE_PER_ROW:
            # Each piece gets half of the limit, since a graph keeps two intermediates alive at a time.
            piece_size = max(1, MAX_INTERMEDIATE_PER_ROW // 2 // late_width)

        results = []
        for begin, piece in zip(range(0, out, piece_size), self._pieces(weight, piece_size)):
            outputs = min(piece_size, out - begin)
            matrix = piece.reshape((-1, early_width))
            intermediate = self._linear(early, matrix, (outputs * late_width, early_width))
            intermediate = intermediate.reshape((-1, outputs, late_width))
            # x1 must be on the left, because ONNX export takes the inputs' shapes in the graph's order.
            if x1_is_early:
                result = _row_by_row(intermediate, late.reshape((-1, late_width, 1)), begin)
            else:
                result = _row_by_row(late.reshape((-1, 1, late_width)), intermediate, begin, transpose_b=True)
            results.append(result.reshape((-1, outputs)))
            if outputs < out and not needs_gradient(result):
                result.wait_to_read()  # Otherwise the engine would allocate every piece at once.
        if len(results) == 1:
            return results[0]
        return operators(weight).concat(*results, dim=1)

    def _pieces(self, weight: Tensor, size: int) -> Iterator[Tensor]:
        """`weight` in pieces of `size` outputs."""
        out = self.shape[0]
        if size >= out:
            yield weight
        elif self.trains:  # With slices, each piece's gradient would be as large as the whole weight.
            yield from split_rows(weight, range(size, out, size))
        else:  # Unlike the split, slices convert to ONNX.
            for begin in range(0, out, size):
                yield operators(weight).slice_axis(weight, axis=0, begin=begin, end=min(begin + size, out))

    def _linear(self, x: Tensor, matrix: Tensor, shape: Shape) -> Tensor:
        """``x @ matrix.T``, for a `matrix` of `shape`."""
        if self.trains:
            return trained_linear(x, matrix, shape)
        return linear(x, matrix, shape[0])


def _row_by_row(a: Tensor, b: Tensor, piece: int = 0, transpose_b: bool = False) -> Tensor:
    """The matrix product ``a[n] @ b[n]`` for each `n`."""
    # If the two inputs have different numbers of rows, this operator fails, and MXNet's error shows its name.
    return operators(a).batch_dot(a, b, transpose_b=transpose_b, name=f"leading_axes_must_match_{piece}")
