"""Geodesic distances in the two models of hyperbolic space."""

from gluon_cdopt.manifolds import Lorentz, PoincareBall
from tests.support import TOLERANCE, array, assert_close, assert_current_kind, assert_gradient, numpy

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


def points(cls, shape, dtype):
    x = array(cls(shape, curvature=2).project(np.random.uniform(-0.3, 0.3, shape)), dtype, mx.cpu(1))
    x.attach_grad()
    return x


@both
@pytest.mark.parametrize("shapes", [((4, 1, 3), (5, 3)), ((3,), (2, 3))], ids=str)
def test_values_and_gradients_broadcast(cls, shapes, mode, hybrid, dtype):
    x, y = (points(cls, shape, dtype) for shape in shapes)
    with mx.autograd.record():
        result = Distance(cls((9, 3), curvature=2), hybrid)(x, y)
    result.backward()
    assert_current_kind(result)
    assert (result.dtype, result.ctx) == (np.dtype(dtype), mx.cpu(1))
    assert_close(result, textbook(cls, numpy(x), numpy(y), 2), TOLERANCE[dtype])
    limit = max(TOLERANCE[dtype], 1e-7)
    assert_gradient(x.grad, lambda x: textbook(cls, x, numpy(y), 2).sum(), numpy(x), limit)
    assert_gradient(y.grad, lambda y: textbook(cls, numpy(x), y, 2).sum(), numpy(y), limit)


@both
def test_a_point_is_at_zero_from_itself_with_a_zero_gradient(cls, hybrid, dtype):
    x = points(cls, (4, 3), dtype)
    with mx.autograd.record():
        result = Distance(cls(3, curvature=2), hybrid)(x, x.detach().copy())
    result.backward()
    assert not numpy(result).any() and not numpy(x.grad).any()


@both
def test_two_single_points_in_any_kind_of_array(cls, mode):
    x, y = (numpy(points(cls, (3,), "float64")) for _ in range(2))
    space, expected = cls(3, curvature=2), textbook(cls, x, y, 2)
    assert_close(space.dist(x, y.tolist()), expected)
    assert_close(space.dist(x, array(y, ctx=mx.cpu(1))), expected if mode == "np" else [expected])


def test_neighbours_far_from_the_origin_in_float32():
    x, y = (array([[np.cosh(t), 0.6 * np.sinh(t), 0.8 * np.sinh(t)]]) for t in (9, 9.1))
    assert_close(Lorentz(3).dist(x, y), [0.1], 2e-3)


@both
@pytest.mark.parametrize("shapes", [((2, 4), (2, 4)), ((2, 3), (2, 1)), ((2, 3), (4, 3))], ids=str)
def test_shapes_that_do_not_fit_are_refused(cls, shapes):
    with pytest.raises(ValueError, match=r"needs shapes \(..., 3\)"):
        cls(3).dist(*map(np.zeros, shapes))


@both
def test_a_step_is_capped_along_the_geodesic(cls):
    space = cls((50, 3), curvature=2)
    drawn = np.random.standard_normal((50, 3))
    old = space.project(
        30 * drawn if cls is Lorentz else 0.7 * drawn / np.linalg.norm(drawn, axis=1)[:, None]
    )
    new = old + 100 * np.random.standard_normal(old.shape)
    end = space.cap_step(array(old, "float64"), array(new, "float64"), 0.05)
    lengths = textbook(cls, old, numpy(end), 2) * np.sqrt(2)
    assert lengths.min() > 0.09 and lengths.max() < 0.16
