"""One call from a network to a checked ONNX file.

`_tracing` turns the network into an MXNet symbol. `_shapes` finds the axes of its inputs that may vary, and
`_graph` lists its operators. `_model` converts these one by one, with the functions in `_operators`.
`_check` then compares the model with the network, on the batches that `_batches` makes.
"""

from __future__ import annotations

import os
from typing import Any

import mxnet as mx
from mxnet.gluon import Block

from .._files import write_files
from ._graph import Graph, NeedsFixedLength
from ._shapes import Prober, with_fixed_length
from ._size import parameter_bytes, require_fits
from ._tracing import FrozenNetwork


def export_onnx(net: Block, path: str | os.PathLike[str], *inputs: Any) -> None:
    """Write a frozen copy of a network, in inference, as one ONNX file of opset 13.

    The first two axes of each input, usually the batch and a sequence's length, may have any length in the
    file if they may in the network. Before the file is written, ONNX Runtime runs it on `inputs` and on
    random data, at shorter and longer lengths too, and it must agree with the network to 0.1%.
    This function needs the ``onnx`` extra.

    Parameters
    ----------
    net : Block
        An initialized network that can be hybridized. It is left as it is.
    path : str or Path
    *inputs : arrays
        An example batch, as `net` takes it. In the file one input is called ``data``, and several are
        ``data0``, ``data1``, ...; likewise ``output``. Lists, such as an LSTM's states, are flattened.

    Raises
    ------
    ValueError
        If an operator has no conversion, the file would pass 2 GB, or it does not compute what the network
        does. An older file at `path` is then kept.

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
        from ._check import check_model
        from ._model import to_onnx
    except ImportError as error:
        raise ImportError(
            f'export_onnx needs the onnx extra: pip install "gluon-cdopt[onnx]" ({error})'
        ) from error
    if not isinstance(net, Block) or not isinstance(path, (str, os.PathLike)) or not inputs:
        raise TypeError("export_onnx takes a network, a path, and then an example of each of its inputs")
    require_fits(parameter_bytes(net))

    network = FrozenNetwork(net, inputs)
    with mx.autograd.pause():
        symbol, weights = network.trace()
        probes = Prober(symbol, weights, network.example, network.runs_at).probes()
        model = None
        while model is None:
            graph = Graph(symbol, weights, network.example, probes)
            try:
                model = to_onnx(graph, network.block).SerializeToString()
            except NeedsFixedLength as need:
                probes = with_fixed_length(probes, need.lengths)
        check_model(model, graph, network)
    write_files({path: model})
