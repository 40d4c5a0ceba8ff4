"""Frozen networks through `mx.onnx.export_model`, which the manual of 0.2.0 taught."""

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Sphere, Stiefel
from tests.nn.cases import CASES, Parent, over
from tests.support import array, assert_close, normal, ready, sequential

import mxnet as mx
import numpy as np
import onnxruntime
import pytest
from mxnet.gluon import nn

UNCONVERTIBLE = ("Centered", "ModReLU", "Conv1D", "RNN", "LSTM", "GRU")


def convert(net, inputs, folder):
    """A session for the frozen `net`, whose first axis may have any size."""
    frozen = gc.freeze(net)
    frozen(*inputs)
    frozen.export(str(folder / "net"))
    shapes = [x.shape for x in inputs]
    files = [str(folder / name) for name in ("net-symbol.json", "net-0000.params", "net.onnx")]
    any_batch = [(None, *shape[1:]) for shape in shapes]
    types = [np.float32] * len(shapes)
    mx.onnx.export_model(*files[:2], shapes, types, files[2], dynamic=True, dynamic_input_shapes=any_batch)
    return onnxruntime.InferenceSession(files[2])


def assert_converts(net, make_inputs, folder):
    ready(net, hybrid=True)(*make_inputs(4))
    session = convert(net, make_inputs(4), folder)
    for batch in 4, 7, 1:
        inputs = make_inputs(batch)
        names = ["data"] if len(inputs) == 1 else ["data0", "data1"]
        (output,) = session.run(None, {name: x.asnumpy() for name, x in zip(names, inputs)})
        assert_close(output, net(*inputs), 1e-5)


@pytest.mark.parametrize(
    "sizes", [(20, 30, 40), (200, 3, 40), (3, 4, 50), (130, 140, 70), (32, 32, 2100)], ids=str
)
def test_bilinear_in_every_order_of_contraction(sizes, mode, tmp_path):
    net = Parent(gc.ManifoldBilinear(*sizes, manifold_class=Sphere))
    assert_converts(net, lambda batch: [normal(batch, sizes[0]), normal(batch, sizes[1])], tmp_path)


@pytest.mark.parametrize("n", [1050, 1031])
def test_a_long_fourier_transform(n, tmp_path):
    net = sequential(gc.HalfFourier(n))
    assert_converts(net, lambda batch: [normal(batch, n) / n**0.5], tmp_path)


def test_a_convolutional_network(mode, tmp_path):
    net = sequential(
        gc.ManifoldConv2D(6, 3, activation="relu", manifold_class=Stiefel),
        nn.MaxPool2D(),
        gc.ManifoldDense(12, "tanh", manifold_class=Stiefel),
        gc.ManifoldDense(3, manifold_class=Sphere),
    )
    assert_converts(net, lambda batch: [normal(batch, 1, 8, 8)], tmp_path)


@over([case for case in CASES if not any(name in case.cls.__name__ for name in UNCONVERTIBLE)])
def test_the_other_layers_that_the_docs_list(case, tmp_path):
    def inputs(batch):
        if case.cls is gc.ManifoldEmbedding:
            return [array(np.random.randint(7, size=(batch, 5)))]
        return [normal(batch, *shape[1:]) for shape in case.input_shapes]

    assert_converts(Parent(case.build()), inputs, tmp_path)
