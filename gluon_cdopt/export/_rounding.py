"""How much of a difference between a file and its network is only rounding.

Some networks magnify the last digit: at a tie in an argmax, or on the rim of a Poincare ball. Two correct
programs then disagree, and the check must not blame the file.
"""

from __future__ import annotations

import json

import mxnet as mx
import numpy as np
from mxnet.symbol import Symbol

from ._graph import Batch, Graph, evaluate

# Values are moved by about this share of themselves: 16 rounding errors of float32.
NUDGE = 16 * float(np.finfo(np.float32).eps)
# Where these level off, no small move of their input changes their output, but its last digit still differs
# from one library to the next.
_SATURATING = {"tanh", "_npi_tanh", "sigmoid", "_npx_sigmoid", "erf", "softmax", "Activation"}
# The logarithm turns such a relative error into an absolute one, which shows where the result is near zero.
_LOGARITHMS_OF_SATURATING = {"log_softmax"}


def largest_gap(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference between entries, apart from those for which NaN is expected."""
    differs = (actual != expected) & ~np.isnan(expected)
    gaps = np.abs(actual[differs].astype(float) - expected[differs])
    return np.where(np.isnan(gaps), np.inf, gaps).max(initial=0)


def effect_of_rounding(graph: Graph, batch: Batch, index: int) -> float:
    """How far output `index` moves in MXNet when weights, inputs and saturating functions are nudged."""
    arrays = {**graph.weights, **batch}
    output = evaluate(graph.symbol, arrays)[index]
    effect = 0.0
    for nudge in NUDGE, -NUDGE:
        random = np.random.RandomState(0)
        nudged_arrays = {name: _nudged(array, nudge, random) for name, array in arrays.items()}
        nudged_output = evaluate(_with_nudged_functions(graph.symbol, nudge), nudged_arrays)[index]
        is_comparable = np.isfinite(output) & np.isfinite(nudged_output)
        effect = max(effect, largest_gap(nudged_output[is_comparable], output[is_comparable]))
    return effect


def _nudged(array: np.ndarray, nudge: float, random: np.random.RandomState) -> np.ndarray:
    if array.dtype.kind != "f" or (array == np.round(array)).all():  # Tokens and masks are exact.
        return array
    return np.asarray(array * (1 + nudge * random.standard_normal(array.shape)), array.dtype)


def _with_nudged_functions(symbol: Symbol, nudge: float) -> Symbol:
    """A copy of `symbol` in which each saturating function is multiplied by 1 + `nudge`."""
    description = json.loads(symbol.tojson())
    nodes: list[dict] = []
    new_numbers: list[int] = []
    for node in description["nodes"]:
        nodes.append({**node, "inputs": [[new_numbers[source], *rest] for source, *rest in node["inputs"]]})
        if node["op"] in _SATURATING:
            nodes.append(_applied_to_last(nodes, "_mul_scalar", 1 + nudge))
        elif node["op"] in _LOGARITHMS_OF_SATURATING:
            nodes.append(_applied_to_last(nodes, "_plus_scalar", nudge))
        new_numbers.append(len(nodes) - 1)
    nudged = {
        "nodes": nodes,
        "arg_nodes": [new_numbers[number] for number in description["arg_nodes"]],
        "heads": [[new_numbers[number], *rest] for number, *rest in description["heads"]],
        "attrs": description["attrs"],
    }
    return mx.sym.load_json(json.dumps(nudged))


def _applied_to_last(nodes: list[dict], op: str, scalar: float) -> dict:
    """A node that combines the last of `nodes` with `scalar`."""
    inputs = [[len(nodes) - 1, 0, 0]]
    return {"op": op, "name": f"nudge{len(nodes)}", "attrs": {"scalar": repr(scalar)}, "inputs": inputs}
