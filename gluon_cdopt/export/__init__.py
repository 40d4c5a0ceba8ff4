"""One call from a network to a checked ONNX file."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, HybridBlock, rnn
from mxnet.ndarray import NDArray

from .._arrays import from_numpy, in_current_mode
from .._gluon import blocks
from ..network import freeze
from ._graph import Graph

# The file may differ from the network by this much of an output's largest entry, and by rounding near zero.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-3, 1e-6


def _is_nested(value: Any) -> bool:
    """Whether `value` is a list of arrays, such as an LSTM's states, and not one array as a list."""
    return isinstance(value, (list, tuple)) and any(getattr(x, "ndim", 0) or _is_nested(x) for x in value)


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if _is_nested(value) else [value]


def _nested_like(template: Sequence[Any], leaves: Iterator[Any]) -> list[Any]:
    return [_nested_like(item, leaves) if _is_nested(item) else next(leaves) for item in template]


def _example(value: Any, float_dtype: Any) -> np.ndarray:
    array = value.asnumpy() if isinstance(value, NDArray) else np.asarray(value)
    if array.dtype.kind not in "biuf" or not array.size:
        raise TypeError(f"each input must be an array of numbers that is not empty, got {value!r}")
    keeps_dtype = isinstance(value, NDArray) or (isinstance(value, np.ndarray) and array.dtype.kind != "f")
    return array if keeps_dtype else array.astype(float_dtype)


class _Whole(HybridBlock):
    """Makes one graph of any block that takes symbols, such as a `Sequential` of hybrid layers."""

    def __init__(self, net: Block, inputs: Sequence[Any]) -> None:
        super().__init__(prefix="")
        self.run = lambda leaves: net(*_nested_like(inputs, iter(leaves)))
        self.params.update(net.collect_params())

    def hybrid_forward(self, F: ModuleType, *leaves: Any) -> Any:
        return self.run(leaves)


def _leave_the_batch_open(block: Block) -> None:
    """As symbols, Gluon's recurrent states have a batch of 0, which to mx.np is empty and not unknown."""
    if isinstance(block, (rnn.RNN, rnn.LSTM, rnn.GRU)) and mx.npx.is_np_shape():
        stock = block.begin_state
        block.begin_state = lambda batch_size=0, *args, **kwargs: stock(batch_size or -1, *args, **kwargs)


def _traced(whole: _Whole, arrays: list[NDArray]) -> tuple[mx.sym.Symbol, dict[str, NDArray]]:
    whole.hybridize()
    try:
        whole(*arrays)
    except (AssertionError, AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise TypeError(f"only a network that can be hybridized can be exported: {error}") from error
    with tempfile.TemporaryDirectory() as folder:
        whole.export(f"{folder}/net")
        saved = dict(mx.nd.load(f"{folder}/net-0000.params"))
        return mx.sym.load(f"{folder}/net-symbol.json"), {key.partition(":")[2]: saved[key] for key in saved}


def _require_same(index: int, actual: np.ndarray, expected: np.ndarray, batch: str) -> None:
    subject = f"for inputs of shape {batch}, output {index}"
    if np.isnan(expected).any():
        raise ValueError(f"{subject} of the network holds NaN, so no file can be checked against it")
    if actual.shape != expected.shape:
        raise ValueError(f"{subject} has shape {actual.shape} in ONNX Runtime, and {expected.shape} in MXNet")
    scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
    if not np.allclose(actual, expected, rtol=0, atol=RELATIVE_TOLERANCE * scale + ABSOLUTE_TOLERANCE):
        gap = np.abs(actual.astype(float) - expected).max()
        raise ValueError(
            f"{subject} differs by {gap:.3g} between ONNX Runtime and MXNet, where its entries reach "
            f"{scale:.3g}. Does the network draw random numbers, or act otherwise when it is hybridized?"
        )


def export_onnx(net: Block, path: str | os.PathLike[str], *inputs: Any) -> None:
    """Write a frozen copy of a network, in inference, as one ONNX file of opset 13.

    Of each input's first two axes, the file leaves free those that the network does: the batch, and the
    length of a sequence. It is run in ONNX Runtime, on `inputs` and at another length of each free axis,
    and replaces `path` only if it agrees with the network to 0.1%. It needs the ``onnx`` extra.

    Parameters
    ----------
    net : Block
        Initialized, and able to be hybridized. It is untouched.
    path : str or Path
    *inputs : arrays
        An example batch, as `net` takes it. In the file one input is called ``data``, and several are
        ``data0``, ``data1``, ...; likewise ``output``. Lists, such as an LSTM's states, are flattened.

    Raises
    ------
    ValueError
        If an operator has no conversion, or the file does not compute what the network does.

    Examples
    --------
    >>> import onnxruntime, tempfile
    >>> from gluon_cdopt import ManifoldDense
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> net = ManifoldDense(4, in_units=8, manifold_class=Stiefel)
    >>> net.initialize()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export_onnx(net, f"{folder}/net.onnx", mx.nd.random.normal(shape=(2, 8)))
    ...     session = onnxruntime.InferenceSession(f"{folder}/net.onnx")
    >>> session.run(None, {"data": np.ones((50, 8), "float32")})[0].shape
    (50, 4)
    """
    try:
        import onnxruntime

        from ._model import to_onnx
    except ImportError as error:
        raise ImportError(
            f'export_onnx needs the onnx extra: pip install "gluon-cdopt[onnx]" ({error})'
        ) from error
    if not isinstance(path, (str, os.PathLike)) or not inputs:
        raise TypeError("export_onnx takes a network, a path, and then an example of each of its inputs")

    frozen = freeze(net).apply(_leave_the_batch_open)
    params = list(frozen.collect_params().values())
    dtype = next((p.dtype for p in params if np.dtype(p.dtype).kind == "f"), "float32")
    ctx = params[0].list_ctx()[0] if params else mx.cpu()
    examples = [_example(leaf, dtype) for value in inputs for leaf in _leaves(value)]
    whole = _Whole(frozen, inputs)

    def on_context(arrays: list[np.ndarray]) -> list[NDArray]:
        return in_current_mode([from_numpy(array, ctx=ctx) for array in arrays])

    with mx.autograd.pause():
        whole.run(on_context(examples))  # So that a wrong input gets the network's own error.
        graph = Graph(*_traced(whole, on_context(examples)), examples)
        model = to_onnx(graph, list(blocks.walk(frozen))).SerializeToString()
        for batch in graph.batches:
            try:
                session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
                outputs = session.run(None, batch)
            except Exception as error:  # Its errors share no other base.
                remedy = "" if np.dtype(dtype) == np.float32 else ". It has most operators only in float32"
                raise ValueError(f"ONNX Runtime refuses the converted network: {error}{remedy}") from error
            shapes = ", ".join(str(array.shape) for array in batch.values())
            for index, expected in enumerate(_leaves(whole.run(on_context(list(batch.values()))))):
                _require_same(index, outputs[index], expected.asnumpy(), shapes)
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        Path(folder, target.name).write_bytes(model)
        Path(folder, target.name).replace(target)
