"""Comparing an ONNX model, run by ONNX Runtime, with the network that it was made from."""

from __future__ import annotations

import numpy as np
import onnxruntime

from ._batches import batches
from ._builder import REFUSAL
from ._graph import Batch, Graph, evaluate
from ._rounding import effect_of_rounding, largest_gap
from ._tracing import FrozenNetwork

# The file may differ from the network by this share of an output's largest entry, and by rounding near zero.
RELATIVE_TOLERANCE = 1e-3
ABSOLUTE_TOLERANCE = 1e-6
_ONLY_FATAL_ERRORS = 4


def check_model(model: bytes, graph: Graph, network: FrozenNetwork) -> None:
    """Raise `ValueError` unless `model` computes what `network` does."""
    session = _load(model, network)
    has_compared = False
    refusal = None
    for description, batch in batches(graph, network.example):
        subject = f"for {description} of shape {', '.join(str(x.shape) for x in batch.values())}"
        # The file goes first. It refuses a sequence length out of range, with which MXNet could crash.
        try:
            actual = session.run(None, batch)
        except Exception as error:  # ONNX Runtime's errors share no other base class.
            message = f"{subject}, ONNX Runtime refuses the converted network: {error}"
            if REFUSAL not in str(error):
                raise ValueError(message) from error
            if batch is network.example:
                refusal = message
            continue
        if all(batch[name].shape == x.shape for name, x in network.example.items()):
            refusal = None  # Only the example's values were refused, such as sequence lengths of zero.
        expected = network.run(batch)
        difference = _difference(actual, expected, graph, batch)
        if difference and not _meets_nan(graph, batch):
            raise ValueError(f"{subject}, {difference}")
        if not difference and not any(np.isnan(output).all() for output in expected):
            has_compared = True
    if refusal:
        raise ValueError(refusal)
    if not has_compared:
        raise ValueError(
            "the network computes NaN for the example and for random data, so no file can be checked"
        )


def _load(model: bytes, network: FrozenNetwork) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_ERRORS  # It would print each error besides raising it.
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        dtypes = [network.dtype, *(x.dtype for x in network.example.values())]
        has_other_floats = any(dtype.kind == "f" and dtype != np.float32 for dtype in dtypes)
        advice = ". It has many operators only in float32" if has_other_floats else ""
        raise ValueError(f"ONNX Runtime refuses the converted network: {error}{advice}") from error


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
        gap = largest_gap(in_file, in_network)
        if gap > tolerance and gap > tolerance + effect_of_rounding(graph, batch, index):
            return (
                f"output {index} differs by {gap:.3g} between ONNX Runtime and MXNet, where its entries "
                f"reach {scale:.3g}. Does the network act otherwise when it is hybridized?"
            )
    return None


def _meets_nan(graph: Graph, batch: Batch) -> bool:
    """Whether NaN arises anywhere in the network, as when random inputs are not on its manifold.

    Such a batch says nothing about the file. The output may not show it: a maximum can drop NaN.
    """
    values = evaluate(graph.symbol.get_internals(), {**graph.weights, **batch})
    return any(np.isnan(value).any() for value in values)
