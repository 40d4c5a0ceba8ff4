"""Comparing an ONNX model, run by ONNX Runtime, with the network that it was made from."""

from __future__ import annotations

import numpy as np
import onnxruntime

from ._batches import other_batches
from ._builder import REFUSAL
from ._graph import Batch, Graph, evaluate
from ._tracing import FrozenNetwork

# The file may differ from the network by this share of an output's largest entry, and by rounding near zero.
RELATIVE_TOLERANCE = 1e-3
ABSOLUTE_TOLERANCE = 1e-6
# To see what rounding can do to the network, its weights and inputs are moved by this many rounding errors.
ROUNDING_ERRORS = 16
_ONLY_FATAL_ERRORS = 4


def check_model(model: bytes, graph: Graph, network: FrozenNetwork) -> None:
    """Raise `ValueError` unless `model` computes what `network` does, on its example and on other batches."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_ERRORS  # It would print each error besides raising it.
    try:
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        actual = session.run(None, network.example)
    except Exception as error:  # ONNX Runtime's errors share no other base class.
        advice = "" if network.dtype == np.float32 else ". It has most operators only in float32"
        raise ValueError(f"ONNX Runtime refuses the converted network: {error}{advice}") from error
    expected = network.run(network.example)
    for index, output in enumerate(expected):
        if np.isnan(output).any():
            raise ValueError(
                f"output {index} of the network holds NaN for the example, so no file can be checked"
            )
    difference = _difference(actual, expected, graph, network.example)
    if difference:
        raise ValueError(f"for the example, {difference}")

    for description, batch in other_batches(graph, network.example):
        subject = f"for {description} of shape {', '.join(str(x.shape) for x in batch.values())}"
        # The file goes first. It refuses a sequence length out of range, with which MXNet could crash.
        try:
            actual = session.run(None, batch)
        except Exception as error:
            if REFUSAL in str(error):
                continue
            raise ValueError(f"{subject}, ONNX Runtime refuses the converted network: {error}") from error
        difference = _difference(actual, network.run(batch), graph, batch)
        if difference and not _meets_nan(graph, batch):
            raise ValueError(f"{subject}, {difference}")


def _difference(
    actual: list[np.ndarray], expected: list[np.ndarray], graph: Graph, batch: Batch
) -> str | None:
    """Words for the first output in which the file and the network disagree, or None if they agree."""
    for index, (in_file, in_network) in enumerate(zip(actual, expected)):
        if in_file.shape != in_network.shape:
            return (
                f"output {index} has shape {in_file.shape} in ONNX Runtime, and {in_network.shape} in MXNet"
            )
        scale = np.abs(in_network[np.isfinite(in_network)].astype(float)).max(initial=0)
        tolerance = RELATIVE_TOLERANCE * scale + ABSOLUTE_TOLERANCE
        gap = _gap(in_file, in_network)
        if gap > tolerance and gap > tolerance + _effect_of_rounding(graph, batch, index):
            return (
                f"output {index} differs by {gap:.3g} between ONNX Runtime and MXNet, where its entries "
                f"reach {scale:.3g}. Does the network act otherwise when it is hybridized?"
            )
    return None


def _gap(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference between entries, apart from those for which NaN is expected."""
    differs = (actual != expected) & ~np.isnan(expected)
    gaps = np.abs(actual[differs].astype(float) - expected[differs])
    return np.where(np.isnan(gaps), np.inf, gaps).max(initial=0)


def _effect_of_rounding(graph: Graph, batch: Batch, index: int) -> float:
    """How far an output of the network moves when its weights and inputs move by a few rounding errors.

    No file can be nearer than that. It matters at a tie in an argmax, or on the rim of a Poincare ball.
    """
    arrays = {**graph.weights, **batch}
    output = evaluate(graph.symbol, arrays)[index]
    effect = 0.0
    for direction in 1, -1:
        random = np.random.RandomState(0)
        moved = {name: _moved(array, direction, random) for name, array in arrays.items()}
        effect = max(effect, _gap(evaluate(graph.symbol, moved)[index], output))
    return effect if np.isfinite(effect) else 0.0


def _moved(array: np.ndarray, direction: int, random: np.random.RandomState) -> np.ndarray:
    if array.dtype.kind != "f" or (array == np.round(array)).all():  # Tokens and masks are exact.
        return array
    noise = direction * ROUNDING_ERRORS * np.finfo(array.dtype).eps * random.standard_normal(array.shape)
    return np.asarray(array * (1 + noise), array.dtype)


def _meets_nan(graph: Graph, batch: Batch) -> bool:
    """Whether NaN arises anywhere in the network, as when random inputs are not on its manifold.

    Such a batch says nothing about the file. The output may not show it: to MXNet, relu(NaN) is 0.
    """
    values = evaluate(graph.symbol.get_internals(), {**graph.weights, **batch})
    return any(np.isnan(value).any() for value in values)
