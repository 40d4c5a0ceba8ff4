"""The bilinear form ``y[n, k] = x1[n] @ W[k] @ x2[n]``, by whichever order of products is cheapest."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import mxnet as mx

from .. import _kernels
from .._arrays import Tensor, needs_gradient, operators
from .._checks import Shape
from .._gluon.parameter import ManifoldParameter
from .._kernels import MAX_INTERMEDIATE_PER_ROW, TYPICAL_ROWS, linear, split_rows, trained_linear
from ..manifolds.base import Fold


def is_trained(weight: ManifoldParameter) -> bool:
    """Whether to plan for a backward pass. A graph is traced once, and a frozen one is for inference."""
    return weight.is_constrained or mx.autograd.is_recording()


@dataclass(frozen=True)
class BilinearForm:
    """For a weight ``(out, in1, in2)``, and inputs ``(n, in1)`` and ``(n, in2)`` with `n` near `rows`."""

    shape: Shape
    rows: int
    trains: bool

    def __call__(self, x1: Tensor, x2: Tensor, weight: Tensor) -> Tensor:
        out, in1, in2 = self.shape
        # All orders do the same large product. They differ in the entries that they move besides.
        # A graph goes on to serve other batches, and what suits a tiny one can be very slow on those.
        rows = max(self.rows, TYPICAL_ROWS) if isinstance(x1, mx.sym.Symbol) else self.rows
        costs = {"second": rows * out * in1, "first": rows * out * in2 + math.prod(self.shape)}
        if self._pairs_fit:
            costs["pairs"] = rows * in1 * in2
        order = _kernels.cheapest(costs)
        if order == "pairs":
            return self._from_pairs(self._pairs(x1, x2), weight)
        if order == "first":
            return self._in_pieces(x2, x1, weight.transpose((0, 2, 1)), kept_axis=2)
        return self._in_pieces(x1, x2, weight, kept_axis=1)

    @property
    def runs(self) -> int:
        """How many runs of `out` inputs `with_mapped_runs` would map; 0 if it does not apply."""
        out, in1, in2 = self.shape
        if in2 % out == 0:
            return self.rows * in2 // out
        return self.rows * in1 * in2 // out if in1 * in2 % out == 0 and self._pairs_fit else 0

    def with_mapped_runs(self, x1: Tensor, x2: Tensor, weight: Tensor, mapping: Fold) -> Tensor:
        """The form, with `mapping` applied to the inputs that meet each run of `out` entries of `weight`."""
        out, in1, in2 = self.shape

        def mixed(x: Tensor, width: int) -> Tensor:
            return mapping(x.reshape((-1, out))).reshape((-1, width))

        if in2 % out == 0:
            return self(x1, mixed(x2, in2), weight)
        return self._from_pairs(mixed(self._pairs(x1, x2), in1 * in2), weight)

    @property
    def _pairs_fit(self) -> bool:
        out, in1, in2 = self.shape
        return in1 * in2 <= max(MAX_INTERMEDIATE_PER_ROW, out)

    def _linear(self, x: Tensor, weight: Tensor, shape: Shape) -> Tensor:
        return trained_linear(x, weight, shape) if self.trains else linear(x, weight, shape[0])

    def _pairs(self, x1: Tensor, x2: Tensor) -> Tensor:
        _, in1, in2 = self.shape
        return _row_by_row(x1.reshape((-1, in1, 1)), x2.reshape((-1, 1, in2))).reshape((-1, in1 * in2))

    def _from_pairs(self, pairs: Tensor, weight: Tensor) -> Tensor:
        matrix_shape = (self.shape[0], math.prod(self.shape[1:]))
        return self._linear(pairs, weight.reshape(matrix_shape), matrix_shape)

    def _pieces(self, weight: Tensor, step: int) -> Iterable[Tensor]:
        F, out = operators(weight), self.shape[0]
        if step >= out:
            return [weight]
        if self.trains:  # Each slice's gradient would be as large as the weight.
            return split_rows(weight, range(step, out, step))
        # Unlike the split, slices convert to ONNX.
        return (F.slice_axis(weight, axis=0, begin=i, end=min(i + step, out)) for i in range(0, out, step))

    def _in_pieces(self, kept: Tensor, contracted: Tensor, weight: Tensor, kept_axis: int) -> Tensor:
        F = operators(weight)
        out, kept_width, width = self.shape[0], self.shape[kept_axis], self.shape[3 - kept_axis]
        # A graph keeps two pieces' intermediates alive at a time.
        fits = out * kept_width <= MAX_INTERMEDIATE_PER_ROW
        step = out if fits else max(1, MAX_INTERMEDIATE_PER_ROW // 2 // kept_width)
        results = []
        for begin, piece in zip(range(0, out, step), self._pieces(weight, step)):
            count = min(step, out - begin)
            partial = self._linear(contracted, piece.reshape((-1, width)), (count * kept_width, width))
            partial = partial.reshape((-1, count, kept_width))
            # The first input goes first, because ONNX export takes input shapes in the graph's order.
            if kept_axis == 1:
                result = _row_by_row(kept.reshape((-1, 1, kept_width)), partial, begin, transpose_b=True)
            else:
                result = _row_by_row(partial, kept.reshape((-1, kept_width, 1)), begin)
            results.append(result.reshape((-1, count)))
            if count < out and not needs_gradient(result):
                result.wait_to_read()  # Or the engine would start every piece at once.
        return results[0] if len(results) == 1 else F.concat(*results, dim=1)


def _row_by_row(a: Tensor, b: Tensor, piece: int = 0, transpose_b: bool = False) -> Tensor:
    # Inputs of unequal length meet here first, and MXNet's error then shows this name.
    return operators(a).batch_dot(a, b, transpose_b=transpose_b, name=f"leading_axes_must_match_{piece}")
