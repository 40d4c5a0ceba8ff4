"""Which gradients are new, and which are left over from the last step, on several contexts or workers."""

from __future__ import annotations

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from .._arrays import legacy
from .._write_count import write_count


def had_backward_pass(param: Parameter) -> bool:
    """Whether one has run on any context since the last step."""
    return any(copy._fresh_grad for copy in param._data or param.list_data())


def mark_stale(param: Parameter) -> None:
    for copy in param._data:
        copy._fresh_grad = False


class Leftovers:
    """A kvstore writes the sum of a parameter's gradients into every context's array.

    A context that sits out the next batch would add that sum again. But a gradient that no backward pass
    wrote may also be one that the user wrote by hand, which Gluon steps on. The write count tells which.
    """

    def __init__(self) -> None:
        # The first context's array, which keeps the sum for the user to read, and its count after the step.
        self._sums: dict[Parameter, tuple[NDArray, int]] = {}

    def note(self, param: Parameter) -> None:
        """Call after a step has used the gradient, or refused it."""
        first, *others = param.list_grad()
        for gradient in others:
            _set_to_zero(gradient)
        self._sums[param] = first, write_count(first)

    def clear(self, param: Parameter) -> None:
        """Call before summing."""
        if self._is_left_over(param):
            _set_to_zero(param.list_grad()[0])

    def was_written_by_hand(self, param: Parameter) -> bool:
        """Of a parameter with no backward pass. The zeros that `zero_grad` writes ask for no step."""
        if self._is_left_over(param):
            return False
        gradient = param.list_grad()[0]
        values = gradient if gradient.stype == "default" else gradient.data
        return bool(values.size) and bool(values.asnumpy().any())

    def _is_left_over(self, param: Parameter) -> bool:
        gradient = param.list_grad()[0]
        if param._data[0]._fresh_grad or param not in self._sums:
            return False
        array, count = self._sums[param]
        return array is gradient and write_count(gradient) == count


def _set_to_zero(gradient: NDArray) -> None:
    mx.nd.zeros_like(legacy(gradient), out=legacy(gradient))
