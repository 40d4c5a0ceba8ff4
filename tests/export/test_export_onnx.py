"""Each file is run in ONNX Runtime at sizes that `export_onnx` has not seen."""

import stat
import sys

import gluon_cdopt as gc
from gluon_cdopt import lipschitz
from gluon_cdopt.export import _operators, _size
from gluon_cdopt.manifolds import Sphere, Stiefel
from tests.export.support import assert_exports
from tests.nn.cases import CASES, Parent, over
from tests.support import array, assert_close, assert_same_weights, normal, ready, sequential, snapshot

import mxnet as mx
import numpy as np
import onnx
import onnxruntime
import pytest
from mxnet.gluon import nn, rnn


@over(CASES)
def test_every_layer(case, mode, path):
    def inputs(batch):
        if case.cls is gc.ManifoldEmbedding:
            return [array(np.random.randint(7, size=(batch, 5)), "int32")]
        if case.cls in (gc.ManifoldRNN, gc.ManifoldGRU):
            return [normal(batch + 1, batch, 5)]
        return [normal(batch, *shape[1:]) for shape in case.input_shapes]

    assert_exports(Parent(case.build()), inputs, path)


def test_every_block_for_certified_networks(mode, path):
    layers = [
        lipschitz.OrthogonalConv2D(16, 3, 2, 1, padding_mode="circular"),
        lipschitz.GroupSort(),
        lipschitz.OrthogonalConv2D(8, 2, groups=2),
        lipschitz.GroupSort(4),
        gc.ManifoldDense(4, manifold_class=Stiefel),
        lipschitz.GroupSort(axis=-1),
    ]
    assert_exports(sequential(*layers), lambda batch: [normal(batch, 3, 6, 6)], path)


def test_an_orthogonal_convolution_of_sequences(mode, path):
    layer = lipschitz.OrthogonalConv1D(4, 3, padding=1, padding_mode="circular")
    assert_exports(layer, lambda batch: [normal(batch, 3, 6)], path)


@pytest.mark.parametrize("sizes", [(200, 3, 40), (3, 4, 50), (130, 140, 70)], ids=str)
def test_bilinear_in_every_order_of_contraction(sizes, path):
    layer = gc.ManifoldBilinear(*sizes, manifold_class=Sphere)
    assert_exports(layer, lambda batch: [normal(batch, sizes[0]), normal(batch, sizes[1])], path)


@pytest.mark.parametrize("example", [1, 4])
def test_stock_layers_beside_ours_in_a_plain_sequential(example, mode, path):
    net = nn.Sequential()
    net.add(nn.Embedding(9, 4), gc.ManifoldLSTM(4, layout="NTC", manifold_class=Stiefel), nn.LayerNorm())
    net.add(nn.Dropout(0.5), nn.Dense(3, flatten=False), gc.CenteredLayer(axis=-1))
    session = assert_exports(net, lambda n: [array(np.random.randint(9, size=(n, n + 1)))], path, example)
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("data", ["data_axis0", "data_axis1"])]
    assert [(y.name, y.shape) for y in session.get_outputs()] == [("output", ["data_axis0", "data_axis1", 3])]
    assert [entry.version for entry in onnx.load(str(path)).opset_import] == [13]
    onnx.checker.check_model(str(path), full_check=True)


def test_a_convolutional_network_keeps_its_other_axes_fixed(mode, path):
    net = sequential(gc.ManifoldConv1D(4, 3, manifold_class=Stiefel), nn.BatchNorm(), nn.Activation("relu"))
    net.add(nn.MaxPool1D(), nn.Flatten(), nn.Dense(3))
    session = assert_exports(net, lambda batch: [normal(batch, 3, 9)], path)
    assert session.get_inputs()[0].shape == ["data_axis0", 3, 9]


@pytest.mark.parametrize("layer_class", [gc.ManifoldRNN, gc.ManifoldLSTM, gc.ManifoldGRU])
def test_deep_bidirectional_layers_take_and_return_states(layer_class, mode, path):
    layer = layer_class(4, num_layers=3, bidirectional=True, layout="NTC", manifold_class=Stiefel)
    states = len(layer.state_info())
    assert_exports(layer, lambda n: [normal(n, 3, 5), [normal(6, n, 4) for _ in range(states)]], path)


def test_a_stock_recurrent_layer_makes_its_own_states(mode, path):
    assert_exports(rnn.LSTM(4), lambda n: [normal(n, n + 1, 5)], path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Parent(rnn.GRUCell(4)),
        nn.InstanceNorm,
        lambda: nn.HybridLambda(lambda F, x: 2 / (3 - F.erf(F.L2Normalization(F.SequenceLast(x))))),
        lambda: nn.HybridLambda(
            lambda F, x: F.L2Normalization(x, mode="spatial").slice((0, -1), (None, 0), (1, -1))
        ),
    ],
)
def test_stock_operators_that_mxnet_converts_wrongly_or_not_at_all(make, path):
    assert_exports(make(), lambda batch: [normal(batch, 3, 5)], path)


def test_a_cell_with_modrelu_takes_one_step(mode, path):
    cell = gc.ManifoldRNNCell(4, activation=gc.ModReLU(), manifold_class=Stiefel)
    assert_exports(cell, lambda batch: [normal(batch, 5), [normal(batch, 4)]], path)


def test_a_block_written_with_mx_np(path):
    def attention(F, x):
        scores = F.npx.softmax(F.npx.batch_dot(x, x.transpose(0, 2, 1)) / 2, axis=-1)
        mixed = F.np.concatenate([F.np.matmul(scores, x), 1 - F.np.tanh(x) * x], axis=-1)
        return (
            mixed.mean(axis=1) + 2 / (1 + mixed**2).sum(axis=1),
            F.npx.reshape(x, (-5, -2)),
            x[:, -1],
            x.argmax(axis=1),
        )

    mx.npx.set_np()
    assert_exports(nn.HybridLambda(attention), lambda n: [normal(n, n + 2, 4)], path)


@pytest.mark.parametrize("given", [np.asarray, np.ndarray.tolist])
def test_inputs_from_numpy_or_lists_take_the_dtype_of_the_network(given, dtype, path):
    layer = ready(gc.ManifoldDense(2, in_units=3, dtype=dtype, manifold_class=Stiefel), ctx=mx.cpu(1))
    before, x = snapshot(layer), np.random.standard_normal((4, 3))
    gc.export_onnx(layer, str(path), given(x))
    (y,) = onnxruntime.InferenceSession(str(path)).run(None, {"data": x.astype(dtype)})
    assert_close(y, x @ before["weight"].T)
    assert_same_weights(snapshot(layer), before)


class Imperative(nn.Block):
    def forward(self, x):
        return x.reshape((x.shape[0], -1))


def eigenvalues(F, x):
    return F.linalg.syevd(F.linalg.syrk(x))[1]


def in_float64(layer):
    layer.cast("float64")
    return layer


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.HybridLambda("gammaln"), ValueError, "operator gammaln of HybridLambda at '1'"),
        (lambda: nn.HybridLambda(lambda F, x: x + F.random.uniform_like(x)), ValueError, "_random_uniform"),
        (lambda: nn.HybridLambda(lambda F, x: x + 1 if F is mx.nd else x + 2), ValueError, "differs by 1 "),
        (lambda: nn.HybridLambda(eigenvalues), ValueError, "HybridLambda at '1'.*no eigendecomposition"),
        (lambda: nn.HybridLambda(lambda F, x: F.log(-1 - x * x)), ValueError, "computes NaN"),
        (lambda: nn.Dense(2), ValueError, "run one batch"),
        (lambda: in_float64(nn.Conv1D(2, 2, in_channels=3)), ValueError, "only in float32"),
        (Imperative, TypeError, "can be hybridized"),
    ],
)
def test_a_refusal_says_why_and_keeps_the_old_file(make, error, message, path):
    net = nn.Sequential()
    net.add(nn.Activation("tanh"), make())
    net.initialize()
    path.write_text("old")
    with pytest.raises(error, match=message):
        gc.export_onnx(net, path, np.random.standard_normal((2, 3, 4)))
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_a_file_that_is_right_only_for_the_example_is_refused(path, monkeypatch):
    def first_rows(builder, node, x):
        return builder.add("Slice", x, [0], [2])

    monkeypatch.setitem(_operators.CONVERTERS, "Dropout", first_rows)
    with pytest.raises(ValueError, match=r"inputs of shape \(3, 3\), output 0 has shape \(2, 3\)"):
        gc.export_onnx(nn.Dropout(0.5), path, normal(2, 3))


def test_a_replaced_file_keeps_its_mode(path):
    path.write_text("old")
    path.chmod(0o600)
    gc.export_onnx(gc.CenteredLayer(), path, normal(2, 3))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    onnx.checker.check_model(str(path))


def test_a_network_past_2_gb_is_refused_before_its_weights_are_read(path):
    table = nn.Embedding(2**20, 768)  # It is not initialized, so reading it would raise another error.
    with pytest.raises(ValueError, match="takes 3.00 GB, and an ONNX file holds at most 2 GB"):
        gc.export_onnx(table, path, array([1]))


def test_constants_that_the_network_computes_count_toward_the_limit(path, monkeypatch):
    monkeypatch.setattr(_size, "MAX_BYTES", 10_000)
    net = nn.HybridLambda(lambda F, x: F.dot(x, F.eye(64)))
    with pytest.raises(ValueError, match="at most 2 GB"):
        gc.export_onnx(net, path, normal(2, 64))


def test_without_the_extra_the_error_says_what_to_install(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "gluon_cdopt.export._check", raising=False)
    with pytest.raises(ImportError, match=r"pip install .*\[onnx\]"):
        gc.export_onnx(gc.CenteredLayer(), path, normal(2, 3))
