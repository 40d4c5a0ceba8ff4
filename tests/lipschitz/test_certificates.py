"""certify, against exact distances, against a search, and against each slip that could fool it."""

import gluon_cdopt as gc
from gluon_cdopt.lipschitz import (
    BatchCentering,
    GroupSort,
    MarginLoss,
    OrthogonalConv2D,
    Residual,
    certificates,
    certified_radius,
    certify,
    lipschitz_bound,
)
from gluon_cdopt.manifolds import Stiefel
from tests.lipschitz.attacks import flips
from tests.support import array, assert_close, assert_current_kind, count_calls, numpy, ready, sequential

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn
from mxnet.gluon.contrib.nn import Identity
from sklearn.datasets import load_digits


def dense(weight, bias=0, dtype="float32", **options):
    weight = np.asarray(weight)
    layer = nn.Dense(len(weight), in_units=weight.shape[1], dtype=dtype, weight_initializer="zeros")
    ready(layer, **options).weight.set_data(array(weight, dtype))
    layer.bias.set_data(array(np.broadcast_to(bias, len(weight)), dtype))
    return layer


def nearest_boundary(weight, bias, inputs):
    """For a linear classifier: its predictions, their distances from a change, and the way there."""
    logits = inputs @ weight.T + bias
    labels = logits.argmax(axis=1)
    normals = weight - weight[labels, None]
    lengths = np.linalg.norm(normals, axis=2)
    distances = np.where(lengths > 0, logits.max(axis=1, keepdims=True) - logits, np.inf) / (lengths + 1e-300)
    nearest = np.arange(len(inputs)), distances.argmin(axis=1)
    return labels, distances[nearest], normals[nearest] / lengths[nearest][:, None]


def test_it_is_exact_on_a_linear_classifier(mode, hybrid, dtype):
    weight, bias, inputs = (np.random.standard_normal(shape) for shape in [(4, 6), 4, (20, 6)])
    labels, distances, _ = nearest_boundary(weight, bias, inputs)
    labels[0], distances[0] = (labels[0] + 1) % 4, 0
    net = sequential(nn.Flatten(), sequential(dense(weight, bias, dtype)), nn.Dropout(0.5), Identity())
    net.hybridize(hybrid)
    radii = certify(net, array(inputs.reshape(20, 2, 3), dtype), array(labels))
    assert_current_kind(radii)
    assert np.dtype(radii.dtype) == dtype and (numpy(radii) <= distances).all()
    assert_close(radii, distances, 1e-4 if dtype == "float32" else 1e-12)


def test_after_an_activation_the_whole_bound_counts():
    inputs = [[3, 1], [1, 2]]
    assert_close(certify(nn.LeakyReLU(2), inputs, [0, 1]), np.array([2, 1]) / np.sqrt(8), 1e-4)
    squashed = ready(nn.Dense(2, "tanh", weight_initializer=mx.init.Constant([[1, 0], [1, 0.1]]), in_units=2))
    formula = certified_radius(squashed(array([[0, 5]])), [1], lipschitz_bound(squashed, (1, 2)))
    assert_close(certify(squashed, [[0, 5]], [1]), formula, 1e-4)


def test_one_logit_means_its_sign(mode):
    net = sequential(dense([[3, 4]]))
    assert_close(certify(net, [[3, 4], [-3, 0], [3, 4], [0, 0]], [1, 0, 0, 0]), [5, 1.8, 0, 0], 1e-4)
    net.add(nn.Activation("sigmoid"), nn.Flatten())
    with pytest.raises(ValueError, match="sigmoid"):
        certify(net, [[-3, 0]], [1])


def test_it_works_in_batches_with_one_bound(mode, monkeypatch):
    net, inputs = dense(np.eye(2)), np.random.randint(-9, 9, (7, 2))
    labels, whole = inputs.argmax(axis=1), np.ptp(inputs, axis=1) / np.sqrt(2)
    monkeypatch.setattr(certificates, "BATCH_ENTRIES", 6)
    proofs = count_calls(monkeypatch, certificates, "prove")
    for given in inputs, inputs.tolist(), array(inputs, "int32"), array(inputs, "float64", mx.cpu(1)):
        radii = certify(net, given, labels[:, None])
        assert_close(radii, whole, 1e-4)
    assert len(proofs) == 4 and radii.ctx == mx.cpu(1)


@pytest.mark.parametrize("pixel", [np.nan, np.inf, 3e38, 1e300])
def test_a_pixel_that_is_no_number_gets_no_radius_and_spoils_no_other(pixel):
    net = ready(sequential(nn.Conv2D(2, 3, padding=1), nn.MaxPool2D(), nn.Activation("tanh"), nn.Dense(2)))
    inputs = np.random.standard_normal((1, 1, 4, 4)).repeat(4, axis=0)
    inputs[:2, 0, 1, 1] = pixel
    radii = numpy(certify(net, inputs, [0, 1, 0, 1]))
    assert not radii[:2].any() and 0 < radii[2:].max() < np.inf


ROUNDED = ["large logits", "large hidden values", "large inputs", "equal terms", "underflow"]


@pytest.mark.parametrize("case", ROUNDED)
def test_rounding_flips_no_prediction_inside_a_radius(case):
    size = 1000 if case == "equal terms" else 16
    weight = np.linalg.qr(np.random.standard_normal((size, 3)))[0].T.astype("float32").astype(float)
    inputs = np.random.standard_normal((1000, size)) * np.geomspace(1e-4, 1, 1000)[:, None]
    bias, centre = 0, 0
    if case in ("large inputs", "equal terms"):
        weight, centre = np.abs(weight) if size == 16 else np.kron(np.eye(2), np.full(500, 0.03125)) * 1.1, 30
        inputs = inputs if size == 16 else inputs[:, :2].repeat(500, axis=1)
        bias = -centre * weight.sum(axis=1)
    net = {
        "large logits": lambda: dense(weight, 1e3),
        "large hidden values": lambda: sequential(dense(weight, 1e3), dense(np.eye(3), -1e3)),
        "underflow": lambda: sequential(
            dense(1e-22 * weight), dense(1e-20 * np.eye(3)), dense(1e30 * np.eye(3))
        ),
    }.get(case, lambda: dense(weight, bias))()
    inputs = inputs * (1e12 if case == "underflow" else 1) ** np.random.rand(1000, 1)
    inputs = (inputs + centre).astype("float32")
    labels, distances, ways = nearest_boundary(weight, bias, inputs)

    def changed(radii):
        moved = (inputs + radii[:, None] * ways).astype("float32")
        is_inside = (np.linalg.norm(moved - inputs, axis=1) <= radii) & (radii > 0)
        return (numpy(net(array(moved))).argmax(axis=1) != labels)[is_inside]

    radii = numpy(certify(net, inputs, labels))
    assert changed(distances).any()  # Exact arithmetic would not do.
    assert changed(radii).size > 20 and not changed(radii).any()


def test_no_radius_reaches_an_overflow():
    net = sequential(dense([[1e30]]), dense([[0], [0]], [1, 0]))
    assert 0 < numpy(certify(net, [[1]], [0])) < 3e8


def test_training_mode_changes_nothing(hybrid):
    net, inputs = sequential(nn.Dropout(0.5), BatchCentering(), nn.Dense(2)), np.random.rand(8, 4) + 1
    expected = certify(ready(net, hybrid), inputs, [0, 1] * 4)
    with mx.autograd.record():
        assert_close(certify(net, inputs, [0, 1] * 4), expected, 0)


def test_the_bound_is_for_the_size_of_the_inputs():
    net = sequential(nn.MaxPool2D(3, 1), nn.GlobalAvgPool2D())
    inputs = np.stack([np.zeros((8, 8)), np.ones((8, 8))])[None]
    assert_close(certify(net, inputs, [1]), [1 / (np.sqrt(2) * 3 / 6)], 1e-3)


def stated(function):
    block = nn.HybridLambda(function)
    block.lipschitz_constant = 2
    return block


MIXERS = {
    "centring all": gc.CenteredLayer,
    "centring the batch": lambda: gc.CenteredLayer(axis=0),
    "counted from the end": lambda: gc.CenteredLayer(axis=(-1, -2)),
    "sorting the batch": lambda: GroupSort(axis=0),
    "a gain for each place": lambda: nn.BatchNorm(axis=0, in_channels=2),
    "inside a residual": lambda: Residual(gc.CenteredLayer(axis=0)),
    "stated, faintly": lambda: stated(lambda F, x: x + 1e-3 * x.mean(axis=0)),
    "stated, reversing": lambda: stated(lambda F, x: x.flip(axis=0)),
    "stated, random": lambda: stated(lambda F, x: F.Dropout(x, 0.5, mode="always")),
}


@pytest.mark.parametrize("name", MIXERS)
def test_a_layer_that_mixes_samples_is_refused(name):
    net = ready(sequential(nn.Dense(8), MIXERS[name](), nn.Dense(2)))
    assert lipschitz_bound(net, (2, 4)) > 0
    with pytest.raises(ValueError, match=r"net\[1\].*rest of the batch"):
        certify(net, np.ones((2, 4)), [0, 1])


def test_a_stated_constant_that_keeps_samples_apart_is_used():
    assert_close(certify(stated(lambda F, x: 2 * x), [[1, 0]], [0]), [1 / np.sqrt(2)], 1e-4)


def test_a_radius_holds_on_every_context():
    net = ready(BatchCentering(in_channels=2), ctx=[mx.cpu(0), mx.cpu(1)])
    net.running_mean.data(mx.cpu(1))[0] = 2
    assert_close(certify(net, [[3, 0], [1, 0]], [0, 0]), [1 / np.sqrt(2), 0], 1e-4)


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        ([1, 2], [0], "inputs need the shape"),
        (np.ones((0, 2)), [], "at least one entry"),
        ([[1, 2]], [2], "from 0 to 1, got 2"),
        ([[1, 2]], [0, 1], "labels must be class indices"),
        (np.ones((1, 2, 2)), [0], r"logits of shape \(samples, classes\)"),
    ],
)
def test_bad_arguments_are_refused(inputs, labels, message):
    with pytest.raises(ValueError, match=message):
        certify(Identity(), inputs, labels)


def test_a_trained_network_has_large_and_nearly_tight_radii():
    images, labels = load_digits(return_X_y=True)
    images = images.reshape(-1, 1, 8, 8) / 16
    net = sequential(OrthogonalConv2D(16, 3, 2, 1), BatchCentering(), GroupSort())
    net.add(Residual(sequential(OrthogonalConv2D(16, 1), GroupSort())))
    net.add(gc.ManifoldDense(10, manifold_class=Stiefel))
    trainer = gc.ManifoldTrainer(ready(net, hybrid=True).collect_params(), "adam", {"learning_rate": 0.01})
    for rows in np.random.randint(1600, size=(80, 64)):
        with mx.autograd.record():
            loss = MarginLoss(0.5, 0.25)(net(array(images[rows])), array(labels[rows]))
        loss.backward()
        trainer.step(64)
    images, labels = images[1700:], labels[1700:]
    radii = numpy(certify(net, images, labels))
    assert np.mean(radii > 0.25) > 0.6
    images, labels, radii = (x[radii > 0] for x in (images, labels, radii))
    assert not flips(net, images, labels, radii).any()
    assert flips(net, images, labels, 2 * radii).mean() > 0.9
