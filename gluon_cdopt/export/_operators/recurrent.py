"""The fused operator behind `rnn.RNN`, `rnn.LSTM` and `rnn.GRU`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._builder import Builder, Tensor
from .._graph import Node
from .registry import converts

# For each of MXNet's modes: ONNX's operator, and where MXNet keeps each of that operator's gates.
_MODES = {
    "rnn_tanh": ("RNN", [0]),
    "rnn_relu": ("RNN", [0]),
    "lstm": ("LSTM", [0, 3, 1, 2]),
    "gru": ("GRU", [1, 0, 2]),
}


@converts("RNN")
def _recurrent(
    builder: Builder, node: Node, sequence: Tensor, packed: Tensor, *states: Tensor
) -> list[Tensor]:
    is_clipped = node.option("lstm_state_clip_max") is not None
    if is_clipped or node.option("projection_size") or node.option("use_sequence_length"):
        raise NotImplementedError("projections, sequence lengths and clipped states do not convert")
    if packed.name not in builder.constants:
        raise NotImplementedError("its weights must not depend on the network's inputs")
    mode = node.option("mode")
    op, gate_order = _MODES[mode]
    directions = 2 if node.option("bidirectional") else 1
    attributes: dict[str, Any] = {
        "hidden_size": node.option("state_size"),
        "direction": "bidirectional" if directions == 2 else "forward",
    }
    if mode == "gru":
        attributes["linear_before_reset"] = 1
    if mode == "rnn_relu":
        attributes["activations"] = ["Relu"] * directions

    # An ONNX node is one layer, in both directions.
    final_states = []
    for layer, arrays in enumerate(_unpack(node, builder.constants[packed.name], gate_order, directions)):
        weights = [builder.constant(array, sequence.dtype) for array in arrays]
        own_rows = [layer * directions + direction for direction in range(directions)]
        initial = [builder.add("Gather", state, own_rows) for state in states]
        inputs = [sequence, *weights, None, *initial]
        steps, *final = builder.add_many(op, inputs, 1 + len(states), **attributes)
        final_states.append(final)
        # From (time, directions, batch, hidden) to (time, batch, directions * hidden).
        sequence = builder.reshape(builder.swap_axes(steps, 4, 1, 2), [0, 0, -1])
    return [
        sequence,
        *(builder.add("Concat", *of_each_layer, axis=0) for of_each_layer in zip(*final_states)),
    ]


def _unpack(
    node: Node, packed: np.ndarray, gate_order: list[int], directions: int
) -> Iterator[list[np.ndarray]]:
    """For each layer: the input weights, the recurrent weights and the biases, as ONNX arranges them.

    MXNet's vector holds the two weights of each layer and direction, and then all the biases in that order.
    """
    hidden = node.option("state_size")
    depth = node.option("num_layers")
    gates = len(gate_order)
    rows = gates * hidden
    input_widths = [node.inputs[0].fixed_length(-1)] + [directions * hidden] * (depth - 1)
    ends = np.cumsum([directions * rows * (width + hidden) for width in input_widths])
    *weights, biases = np.split(packed, ends)
    biases = biases.reshape(depth, directions, 2, gates, hidden)[:, :, :, gate_order]
    for layer, width in enumerate(input_widths):
        arrays = []
        for weight in np.split(weights[layer].reshape(directions, -1), [rows * width], axis=1):
            by_gate = weight.reshape(directions, gates, -1)[:, gate_order]
            arrays.append(by_gate.reshape(directions, rows, -1))
        yield [*arrays, biases[layer].reshape(directions, -1)]
