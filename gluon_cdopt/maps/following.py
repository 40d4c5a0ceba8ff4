"""Whether a `WeightNorm` should take its lengths from its weight again.

It starts with the lengths of the weight's rows, so that it changes nothing. If the base is loaded or
assigned afterwards, those are the wrong lengths. But once training has begun, new ones would undo it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from .._gluon import blocks
from .._gluon.parameter import raw_array
from .._write_count import write_count
from .blocks import WeightNorm


def norms_in(block: Block) -> list[WeightNorm]:
    return [inner for _, inner in blocks.walk(block) if isinstance(inner, WeightNorm)]


class Start:
    """A weight and its maps, as they were when a `WeightNorm` among them took its lengths."""

    def __init__(self, weight: Parameter, maps: Sequence[Block]) -> None:
        self._norms = [norm for block in maps for norm in norms_in(block)]
        lengths = {norm.length for norm in self._norms}
        others = {param for block in maps for param in block.collect_params().values()} - lengths
        self._values = [(param, raw_array(param).asnumpy()) for param in others]
        self._write_count: int | None = None
        # The weight's gradient on each context, and its write count at the last recorded pass.
        self._gradients: list[tuple[NDArray, int]] = []
        self._had_gradient = False
        self.note_values(weight)

    def note_values(self, weight: Parameter) -> None:
        """The lengths now fit the weight's values."""
        self._write_count = write_count(raw_array(weight))

    def may_be_stale(self, weight: Parameter) -> bool:
        return write_count(raw_array(weight)) != self._write_count

    def maps_are_untrained(self) -> bool:
        """Whether no parameter of the maps has been trained or loaded."""
        if not all(norm.is_at_start() for norm in self._norms):
            return False
        return all(_holds(param, values) for param, values in self._values)

    def note_recorded_pass(self, weight: Parameter) -> None:
        self._had_gradient = self.weight_may_have_trained()
        self._gradients = [(gradient, write_count(gradient)) for gradient in weight._grad or []]

    def weight_may_have_trained(self) -> bool:
        """Whether a backward pass has reached the weight. A write to it may then be a step of training."""
        return self._had_gradient or any(write_count(array) != count for array, count in self._gradients)

    def __getstate__(self) -> dict[str, Any]:
        # Write counts mean nothing for the arrays of a copy.
        had_gradient = self.weight_may_have_trained()
        return {**vars(self), "_write_count": None, "_gradients": [], "_had_gradient": had_gradient}


def _holds(param: Parameter, values: np.ndarray) -> bool:
    now = raw_array(param).asnumpy()
    return np.array_equal(now, values.astype(now.dtype))
