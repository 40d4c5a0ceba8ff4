"""Where training ends, on every built-in set and with every common optimizer, against known optima."""

import functools

from gluon_cdopt import ManifoldTrainer, constrain, transfers
from gluon_cdopt import manifolds as m
from tests.manifolds.cases import INDEFINITE, POSITIVE, symmetric
from tests.support import array, assert_close

import mxnet as mx
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.special

OPTIMIZERS = {
    "sgd": ("sgd", {"learning_rate": 0.3}),
    "momentum": ("sgd", {"learning_rate": 0.05, "momentum": 0.8}),
    "adam": ("adam", {"learning_rate": 0.05}),
    "rmsprop": ("rmsprop", {"learning_rate": 0.03}),
    "adagrad": ("adagrad", {"learning_rate": 0.2}),
}
over_optimizers = pytest.mark.parametrize("optimizer", OPTIMIZERS)


def nearest_point_problems():
    """For each set: its arguments, a point, and an outward normal there. The point is nearest to the sum."""
    random = np.random.RandomState(0)
    U, V = (np.linalg.qr(random.standard_normal((n, n)))[0] for n in (6, 4))
    S, K = (noise + sign * noise.T for noise, sign in zip(0.05 * random.standard_normal((2, 4, 4)), (1, -1)))
    frame, rotation, rows = U[:, :4], scipy.linalg.expm(5 * K), V[:3]
    Q = np.kron([[0, 1], [-1, 0]], np.eye(2))
    symplectic = scipy.linalg.expm(Q @ (3 * S))
    unitary = scipy.linalg.expm(3 * (S - Q @ S @ Q) @ Q + 3 * (K - Q @ K @ Q))
    boost = np.array([[1.25, 0.75, 0], [1.25, -0.45, 0.6]])
    mixture = np.array([[0.7, 0.3, 0, 0], [0, 0.4, 0.6, 0], [0.3, 0, 0.2, 0.5], [0, 0.3, 0.2, 0.5]])
    slack = random.uniform(0.1, 0.5, (4, 4)) * (mixture == 0)

    def with_values(*values, left=frame):
        return left * values @ V.T

    def orthonormal_in(B):
        values, vectors = np.linalg.eigh(B)
        point = (vectors / np.abs(values) ** 0.5)[:, 2:] @ V
        return {"B": B}, point, B @ point @ S

    return {
        m.Euclidean: ({}, frame, 0),
        m.Symmetric: ({}, 5 * S, 5 * K),
        m.SkewSymmetric: ({}, 5 * K, 5 * S),
        m.Sphere: ({}, frame / 2, frame / 4),
        m.Oblique: ({}, rows, rows * [[0.5], [-0.2], [0]]),
        m.Stiefel: ({}, frame, frame @ S),
        m.Grassmann: ({}, frame, frame @ S),
        m.SpecialOrthogonal: ({}, rotation, rotation @ S),
        m.ComplexStiefel: ({}, unitary, unitary @ S),
        m.StiefelRange: ({"e_vec": frame[:, 0]}, frame, frame @ S + 0.2 * np.outer(U[:, 5], [1, 0, 0, 0])),
        m.GeneralizedStiefel: orthonormal_in(POSITIVE),
        m.Hyperbolic: orthonormal_in(INDEFINITE),
        m.SymplecticStiefel: ({}, symplectic, Q @ symplectic @ K),
        m.Lorentz: ({}, boost, 0.2 * boost * [-1, 1, 1]),
        m.PoincareBall: ({}, rows / 2, 0),
        m.SpectralBall: ({}, with_values(1, 1, 0.7, 0.2), with_values(0.8, 0.3, 0, 0)),
        m.FixedRank: ({"rank": 2}, with_values(2, 1, 0, 0), with_values(0, 0, 0.4, 0.2)),
        m.PositiveDefinite: (
            {"min_eigenvalue": 0.1},
            with_values(1, 0.5, 0.1, 0.1, left=V),
            with_values(0, 0, -0.3, -0.6, left=V) + K,
        ),
        m.Simplex: ({}, mixture, rows[0, :, None] - slack),
        m.DoublyStochastic: ({}, mixture, rows[0, :, None] + rows[1] - slack),
    }


PROBLEMS = nearest_point_problems()
over_table = pytest.mark.parametrize("cls", PROBLEMS, ids=lambda cls: cls.__name__)
over_decays = pytest.mark.parametrize("wd", [0, 0.5])


class Weights(mx.gluon.HybridBlock):
    """Gives the effective values of weights that start at `starts`, each a (class, arguments, values)."""

    def __init__(self, starts, dtype):
        super().__init__()
        self.names = [f"w{place}" for place in range(len(starts))]
        for name, (cls, args, values) in zip(self.names, starts):
            setattr(self, name, self.params.get(name, shape=values.shape, dtype=dtype))
            constrain(self, name, cls, manifold_args=args, weight_var_transfer=transfers.identity)
        self.initialize()
        for name, (_, _, values) in zip(self.names, starts):
            getattr(self, name).set_data(array(values, dtype))
        self.hybridize()

    def hybrid_forward(self, F, one, **weights):
        return [F.broadcast_mul(weights[name], one) for name in self.names]


def trajectory(starts, gradients, optimizer, steps, dtype="float64", lr_mult=1, **options):
    """What each forward pass saw, with a rate that decays to zero, and each loss's gradient in NumPy."""
    net, (name, settings) = Weights(starts, dtype), OPTIMIZERS[optimizer]
    net.collect_params().setattr("lr_mult", lr_mult)
    trainer = ManifoldTrainer(net.collect_params(), name, {**settings, **options})
    rate, one, seen = trainer.learning_rate, array([1], dtype), []
    for step in range(steps):
        trainer.set_learning_rate(rate * (1 + np.cos(np.pi * step / steps)) / 2)
        with mx.autograd.record():
            weights = net(one)
        seen.append([weight.asnumpy() for weight in weights])
        mx.autograd.backward(weights, [array(g(X), dtype) for g, X in zip(gradients, seen[-1])])
        trainer.step(1)
    return [*seen, [weight.asnumpy() for weight in net(one)]]


def path(cls, start, gradient, optimizer, steps, args=None, **options):
    return np.array(trajectory([(cls, args or {}, start)], [gradient], optimizer, steps, **options))[:, 0]


def toward(target, weight=1):
    """The gradient of half the squared distance."""
    return lambda X: weight * (X - target)


@functools.cache
def table(optimizer, wd, spread, steps):
    """Where each set ends. With decay, the nearest point to ``target / (1 + wd)`` is the optimum."""
    random, starts, gradients = np.random.RandomState(1), [], []
    for cls, (args, point, normal) in PROBLEMS.items():
        near = point + spread * random.standard_normal(point.shape)
        starts.append((cls, args, cls(point.shape, **args).project(near) if spread else point))
        weight = 7 if cls is m.PoincareBall else 1  # Its metric makes a step about that much shorter here.
        gradients.append(toward((1 + wd / weight) * (point + normal), weight))
    return dict(zip(PROBLEMS, trajectory(starts, gradients, optimizer, steps, wd=wd)[-1]))


def assert_at_the_optimum(cls, optimizer, wd, tolerance, **start):
    if cls is m.Euclidean and optimizer == "adagrad" and wd:
        pytest.skip("a free weight takes Gluon's AdaGrad, whose decay belongs to no loss")
    assert_close(table(optimizer, wd, **start)[cls], PROBLEMS[cls][1], tolerance)


def test_the_table_has_every_built_in_set():
    classes = {
        value for value in vars(m).values() if isinstance(value, type) and issubclass(value, m.Manifold)
    }
    assert classes - {m.Manifold} == set(PROBLEMS)


@over_table
@over_decays
@over_optimizers
def test_an_optimum_is_a_fixed_point(optimizer, wd, cls):
    assert_at_the_optimum(cls, optimizer, wd, 1e-7, spread=0, steps=1)


@over_table
@over_decays
@over_optimizers
def test_a_decaying_rate_reaches_the_optimum(optimizer, wd, cls):
    assert_at_the_optimum(cls, optimizer, wd, 1e-3, spread=0.08, steps=120)


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop", "adagrad"])
def test_adaptive_optimizers_cross_the_set_to_an_optimum_on_its_boundary(optimizer):
    random = np.random.RandomState(0)
    tall, square, costs = random.standard_normal((10, 8)), random.standard_normal((8, 8)), random.rand(8, 8)
    left, values, right = np.linalg.svd(tall, full_matrices=False)
    eigenvalues, vectors = np.linalg.eigh((square + square.T) / 2)
    rows = [
        (m.FixedRank, {"rank": 2}, np.eye(10, 2) @ np.eye(2, 8), toward(tall)),
        (m.SpectralBall, {}, np.eye(10, 8), toward(tall)),
        (m.PositiveDefinite, {}, np.eye(8), toward(square)),
        (m.DoublyStochastic, {}, np.eye(8), lambda X: costs),
    ]
    optima = [
        left[:, :2] * values[:2] @ right[:2],
        left * np.minimum(values, 1) @ right,
        vectors * np.maximum(eigenvalues, 1e-6) @ vectors.T,
        np.eye(8)[scipy.optimize.linear_sum_assignment(costs)[1]],
    ]
    starts, gradients = [row[:3] for row in rows], [row[3] for row in rows]
    rate = 2 if optimizer == "adagrad" else 0.2
    ends = trajectory(starts, gradients, optimizer, 300, "float32", learning_rate=rate)[-1]
    for end, optimum in zip(ends, optima):
        assert_close(end, optimum, 1e-3)


@over_optimizers
def test_decay_does_not_turn_a_unit_vector(optimizer):
    target = np.array([0.8, 0.6])
    ends = path(m.Sphere, np.array([0.6, 0.8]), lambda x: (x - target) / 10, optimizer, 500, wd=0.1)
    assert_close(ends[-1], target, 1e-3)


@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.01), ("adam", 0.01), ("rmsprop", 0.01)])
def test_a_multinomial_likelihood_ends_at_the_frequencies(optimizer, rate):
    frequencies = np.random.dirichlet(np.ones(50))
    frequencies = np.concatenate([frequencies, [0]])  # Never seen, and 0 * log(0) would be NaN.
    options = {"learning_rate": rate, "dtype": "float32"}
    seen = path(m.Simplex, np.full(51, 1 / 51), lambda p: -frequencies / p, optimizer, 300, **options)
    assert seen.min() > 0 and seen[-1, -1] < 1e-12
    assert scipy.special.rel_entr(frequencies, seen[-1]).sum() <= 1e-4


def test_a_stein_loss_at_condition_100_ends_at_the_covariance(dtype):
    covariance = symmetric(np.geomspace(0.01, 1, 6))

    def gradient(X):
        return np.linalg.inv(covariance) - np.linalg.inv(X)

    end = path(m.PositiveDefinite, np.eye(6), gradient, "adam", 800, learning_rate=0.1, dtype=dtype)[-1]
    assert_close(scipy.linalg.eigvalsh(end, covariance), np.ones(6), 1e-3)


def test_a_forward_pass_never_sees_a_negative_probability(dtype):
    start = np.mean([np.eye(7)[np.random.permutation(7)] for _ in range(3)], axis=0)
    costs = np.random.standard_normal((7, 7)) + 10 * (start == 0)
    starts = [(cls, {}, start) for cls in (m.Simplex, m.DoublyStochastic)]
    seen = np.array(trajectory(starts, [lambda X: X + costs / 10] * 2, "sgd", 60, dtype))
    assert seen.min() == 0
    assert_close(seen.sum(axis=-1), np.ones((61, 2, 7)), 1e-6)


@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.5), ("adam", 0.2)])
def test_the_cap_does_not_stall_a_long_simplex(optimizer, rate):
    target = np.concatenate([[2.7, 2.3], np.random.uniform(-2, 1.5, 498)])
    end = path(m.Simplex, np.full(500, 1 / 500), toward(target), optimizer, 400, learning_rate=rate)[-1]
    assert_close(end, np.pad([0.7, 0.3], (0, 498)), 1e-3)


@pytest.mark.parametrize("cls", [m.Sphere, m.Stiefel, m.Simplex, m.DoublyStochastic, m.PositiveDefinite])
@pytest.mark.parametrize("lr_mult", [0.1, 2])
def test_a_capped_step_follows_lr_mult(cls, lr_mult):
    start = cls((4, 4)).project(np.eye(4) / 4 + 0.2)
    gradient = 1e4 * np.random.standard_normal((4, 4))
    before, after = path(cls, start, lambda X: gradient, "sgd", 1, lr_mult=lr_mult)
    assert np.linalg.norm(after - before) == pytest.approx(0.05 * lr_mult * np.linalg.norm(start), rel=0.01)
