"""Distances at the extremes, and the trainer's steps, in the two models of hyperbolic space."""

from gluon_cdopt import ManifoldEmbedding, ManifoldTrainer
from gluon_cdopt.manifolds import Lorentz, PoincareBall
from tests.support import array, assert_close, numpy, ready

import mxnet as mx
import numpy as np
import pytest

both = pytest.mark.parametrize("cls", [Lorentz, PoincareBall])


def textbook(cls, x, y, c):
    if cls is Lorentz:
        x, y = x[..., 1:], y[..., 1:]
        cosh = np.sqrt((1 + c * np.sum(x * x, -1)) * (1 + c * np.sum(y * y, -1))) - c * np.sum(x * y, -1)
    else:
        cosh = 1 + 2 * c * np.sum((x - y) ** 2, -1) / (
            (1 - c * np.sum(x * x, -1)) * (1 - c * np.sum(y * y, -1))
        )
    return np.arccosh(cosh) / np.sqrt(c)


class Distance(mx.gluon.HybridBlock):
    def __init__(self, space, hybrid):
        super().__init__()
        self.space = space
        self.hybridize(hybrid)

    def hybrid_forward(self, F, x, y):
        return self.space.dist(x, y)


def test_neighbours_far_from_the_origin_in_float32():
    x, y = (array([[np.cosh(t), 0.6 * np.sinh(t), 0.8 * np.sinh(t)]]) for t in (9, 9.1))
    assert_close(Lorentz(3).dist(x, y), [0.1], 2e-3)


def test_the_ball_does_not_clamp(hybrid):
    far, outside = [[np.tanh(9) / 2, 0]], [[0.6, 0]]
    distance, centre = Distance(PoincareBall(2, curvature=4), hybrid), array([[0, 0]], "float64")
    assert_close(distance(array(far, "float64"), centre), [9], 1e-8)
    assert np.isnan(numpy(distance(array(outside, "float64"), centre))).all()
    assert np.isposinf(numpy(distance(array([[0.5, 0]], "float64"), centre))).all()


def at_radii(cls, radii, c, width=3):
    """Points in random directions, at these many radii from the origin."""
    directions, radii = np.random.standard_normal((len(radii), width - (cls is Lorentz))), np.c_[radii]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    if cls is Lorentz:
        return np.hstack([np.cosh(radii), np.sinh(radii) * directions]) / np.sqrt(c)
    return np.tanh(radii / 2) * directions / np.sqrt(c)


@both
@pytest.mark.parametrize("size", [1e-3, 100, 1e200])
def test_a_step_is_a_geodesic_length_and_is_capped(cls, size):
    old = at_radii(cls, np.linspace(0, 5, 50), 2)
    step = np.random.standard_normal(old.shape) * [cls is not Lorentz, 1, 1]
    step /= np.linalg.norm(step, axis=1, keepdims=True)
    end = cls((50, 3), curvature=2).cap_step(array(old, "float64"), array(old + size * step, "float64"), 0.05)
    assert_close(textbook(cls, old, numpy(end), 2), np.full(50, min(size, 0.1 / np.sqrt(2))), 1e-7)


@both
@pytest.mark.parametrize("sparse_grad", [False, True])
def test_sgd_closes_the_same_share_of_a_distance_at_any_radius(cls, sparse_grad, dtype):
    """On half the squared distance, Riemannian SGD moves `rate` of the way along the geodesic."""
    start, target = (at_radii(cls, [0, 1, 4, 7], 2) for _ in range(2))
    target[0], rate = target[1], 0.004
    keywords = {"manifold_class": cls, "manifold_args": {"curvature": 2}, "sparse_grad": sparse_grad}
    table = ready(ManifoldEmbedding(4, 3, dtype=dtype, **keywords))
    table.weight.set_data(array(start, dtype))
    trainer = ManifoldTrainer(table.collect_params(), "sgd", {"learning_rate": rate})
    with mx.autograd.record():
        loss = table.manifold.dist(table(array(range(4))), array(target, dtype)) ** 2 / 2
    loss.backward()
    trainer.step(1)
    end, whole = numpy(table.weight), textbook(cls, start, target, 2)
    assert_close(textbook(cls, start, end, 2), rate * whole, 2e-4)
    assert_close(textbook(cls, end, target, 2), (1 - rate) * whole, 2e-4 / whole.max())
