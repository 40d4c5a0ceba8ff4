"""Each set at the job that people want it for, against an answer from elsewhere."""

from gluon_cdopt import ManifoldDense, ManifoldTrainer, Problem, constrain, freeze
from gluon_cdopt import manifolds as m
from tests.manifolds import tree
from tests.support import array, assert_close, normal, numpy, ready, sequential

import mxnet as mx
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from mxnet.gluon import nn
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier


def train(net, loss, steps, optimizer, **options):
    trainer = ManifoldTrainer(net.collect_params(), optimizer, options)
    for _ in range(steps):
        with mx.autograd.record():
            value = loss()
        value.backward()
        trainer.step(1)


def matrix_layer(cls, shape, **args):
    """A layer that is its matrix: it maps the identity to the transpose of the effective weight."""
    options = {"in_units": shape[1], "use_bias": False, "manifold_class": cls, "manifold_args": args}
    return ready(ManifoldDense(shape[0], **options), hybrid=True)


def test_gaussian_maximum_likelihood_is_the_sample_covariance():
    samples = np.random.standard_normal((200, 6)) @ np.random.standard_normal((6, 6))
    covariance = np.cov(samples.T, bias=True)
    centred = array(samples - samples.mean(axis=0), "float64")

    def objective(X):
        root = mx.nd.linalg.potrf(X)
        return 2 * mx.nd.linalg.sumlogdiag(root) + mx.nd.linalg.trsm(root, centred.T).square().sum() / 200

    result = Problem(m.PositiveDefinite((6, 6)), objective).solve()
    assert result.success and np.abs(result.x - covariance).max() <= 1e-5


def test_a_learned_metric_finds_better_neighbours_among_digits():
    images, labels = load_digits(return_X_y=True)
    images, known = images / 16, 600
    metric = matrix_layer(m.PositiveDefinite, (64, 64))
    metric.weight.set_data(array(np.eye(64)))
    x, same = array(images[:known]), array(labels[:known, None] == labels[:known])
    itself = array(1e4 * np.eye(known))

    def loss():  # Neighbourhood components analysis (Goldberger et al., 2004).
        products = mx.nd.dot(metric(x), x, transpose_b=True)
        closeness = 2 * products - mx.nd.diag(products).reshape((1, -1)) - itself
        return -mx.nd.log((mx.nd.softmax(closeness) * same).sum(axis=1) + 1e-9).mean()

    def accuracy(points):
        return (
            KNeighborsClassifier(1).fit(points[:known], labels[:known]).score(points[known:], labels[known:])
        )

    train(metric, loss, 40, "sgd", learning_rate=1)
    learned, plain = accuracy(images @ np.linalg.cholesky(numpy(metric.weight))), accuracy(images)
    print(learned, plain)
    assert learned > plain


@pytest.mark.parametrize("by", ["Problem", "ManifoldTrainer"])
def test_a_matrix_of_rank_three_is_completed(by):
    truth = np.random.standard_normal((100, 3)) @ np.random.standard_normal((3, 80))
    seen = np.random.uniform(size=truth.shape) < 0.3
    if by == "Problem":
        functions = (lambda X: np.sum((X - truth)[seen] ** 2) / 2), (lambda X: (X - truth) * seen)
        result = Problem(m.FixedRank((100, 80), 3), *functions).solve()
        assert result.success
        found = result.x
    else:
        layer, eye = matrix_layer(m.FixedRank, (100, 80), rank=3), array(np.eye(80))
        target, mask = array((truth * seen).T), array(seen.T)
        train(layer, lambda: (mask * (layer(eye) - target) ** 2).sum() / 2, 150, "sgd", learning_rate=1.8)
        found = numpy(layer.weight)
    assert np.linalg.norm((found - truth)[~seen]) <= 1e-3 * np.linalg.norm(truth[~seen])


@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.1), ("adam", 0.01)])
def test_spectral_normalization_of_stock_layers(optimizer, rate):
    net = sequential(
        nn.Conv2D(8, 3, in_channels=2, use_bias=False), nn.Dense(80, in_units=72, use_bias=False)
    )
    ready(net, hybrid=True)
    for layer in net:
        constrain(layer, "weight", m.SpectralBall, manifold_args={"radius": 0.5})
    x = normal(16, 2, 5, 5)
    train(net, lambda: -net(x).square().sum(), 30, optimizer, learning_rate=rate)  # It rewards a large gain.
    for layer in [*net, *freeze(net)]:
        weight = numpy(layer.weight)
        assert np.linalg.norm(weight.reshape(len(weight), -1), 2) == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("by", ["Problem", "sgd", "adam"])
def test_mixture_weights_match_scipy(by):
    samples = np.concatenate([np.random.normal(-2, 1, 120), np.random.normal(1, 1, 280)])
    densities = np.exp(-((samples[:, None] - [-6, -2, 1, 4, 8]) ** 2) / 2)

    def objective(w):
        return -np.log(densities @ w).mean()

    sums_to_one = {"type": "eq", "fun": lambda w: w.sum() - 1}
    expected = scipy.optimize.minimize(
        objective, np.full(5, 0.2), bounds=[(0, 1)] * 5, constraints=sums_to_one, tol=1e-14
    ).x
    if by == "Problem":
        result = Problem(
            m.Simplex(5), objective, lambda w: -densities.T @ (1 / (densities @ w)) / 400
        ).solve()
        assert result.success
        found = result.x
    else:
        layer, x = matrix_layer(m.Simplex, (1, 5)), array(densities)
        train(layer, lambda: -layer(x).log().mean(), 300, by, learning_rate=0.1 if by == "sgd" else 0.01)
        found = numpy(layer.weight)[0]
    assert_close(found, expected, 1e-6 if by == "Problem" else 1e-3)
    assert max(found[0], found[-1]) <= (0 if by == "Problem" else 2e-16)  # A step stops short of zero.


def test_a_shuffled_graph_is_matched():
    edges = np.triu(np.random.uniform(size=(20, 20)) < 0.3, 1)
    first, shuffle = (edges | edges.T).astype(float), np.eye(20)[np.random.permutation(20)]
    second = shuffle.T @ first @ shuffle

    def mismatch(X):
        return first @ X - X @ second

    functions = (lambda X: np.sum(mismatch(X) ** 2) / 2), (lambda X: mismatch(mismatch(X)))
    result = Problem(m.DoublyStochastic((20, 20)), *functions).solve()
    assert result.success
    assert_close(result.x, shuffle, 1e-4)


@pytest.mark.parametrize("cls", [m.Lorentz, m.PoincareBall])
def test_a_tree_embeds_with_sparse_gradients(cls):
    assert tree.embed(cls) >= 0.95


def test_a_unitary_is_recovered():
    unitary = scipy.stats.unitary_group.rvs(8, random_state=0)
    inputs = np.random.standard_normal((64, 8)) + 1j * np.random.standard_normal((64, 8))
    x, y = (array(np.hstack([z.real, z.imag])) for z in (inputs, inputs @ unitary.T))
    layer = matrix_layer(m.ComplexStiefel, (16, 16))
    train(layer, lambda: (layer(x) - y).square().sum() / 64, 100, "sgd", learning_rate=0.2)
    found = numpy(freeze(layer).weight)
    assert np.abs(found[:8, :8] + 1j * found[8:, :8] - unitary).max() <= 1e-4
