"""The layers on the Poincare ball, beyond what `tests/nn/test_contract.py` asks of every layer."""

import gluon_cdopt as gc
from gluon_cdopt.geometry import PoincareDense, PoincareLogits, ToPoincare
from gluon_cdopt.manifolds import Oblique, PoincareBall
from tests.geometry import formulas
from tests.geometry.support import differentiated
from tests.support import TOLERANCE, array, assert_close, assert_gradient, numpy, ready, sequential

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

with_formulas = pytest.mark.parametrize(
    ("cls", "formula"), [(PoincareDense, formulas.poincare_dense), (PoincareLogits, formulas.poincare_logits)]
)


def built(cls, weight, bias, dtype="float64", **settings):
    layer = ready(cls(*weight.shape, dtype=dtype, **settings), ctx=mx.cpu(1))
    layer.weight.set_data(array(weight, dtype))
    layer.bias.set_data(array(bias, dtype))
    return layer


def at_norm(norm, count, width):
    directions = np.random.standard_normal((count, width))
    return norm * directions / formulas.norm(directions)


def test_a_score_is_the_distance_to_the_nearest_point_of_its_hyperplane():
    ball, layer = PoincareBall(2, 2), built(PoincareLogits, np.array([[0.3, 0.4]]), [0.25], curvature=2)
    foot = ball.expmap0(0.25 * np.array([0.6, 0.8]))
    assert_close(ball.dist(foot, [0, 0]), np.array(0.5), 1e-7)
    hyperplane = ball.expmap(foot, np.outer(np.linspace(-2, 2, 20001), [-0.8, 0.6]))
    assert_close(layer(array(hyperplane[::1000], "float64", mx.cpu(1))), np.zeros((21, 1)), 1e-9)
    x = np.array([[0.5, 0.3], [-0.2, 0.1]])
    distances = ball.dist(x[:, None], hyperplane).min(axis=1, keepdims=True)
    assert_close(layer(array(x, "float64", mx.cpu(1))), distances * [[1], [-1]], 1e-6)


@with_formulas
@pytest.mark.parametrize("bias", [0, 0.2])
def test_the_gradient_at_the_centre(cls, formula, bias, hybrid, dtype):
    x, weight, bias = np.zeros((2, 4)), np.random.standard_normal((3, 4)) / 3, np.full(3, float(bias))
    layer = built(cls, weight, bias, dtype)
    result, head, (gradient,) = differentiated(sequential(ToPoincare(), layer), [x], hybrid, dtype)
    assert_close(result, formula(x, weight, bias), TOLERANCE[dtype])
    limit = max(TOLERANCE[dtype], 1e-7)
    assert_gradient(
        gradient, lambda x: np.vdot(head, formula(formulas.to_poincare(x), weight, bias)), x, limit
    )
    assert_gradient(layer.bias.grad(), lambda bias: np.vdot(head, formula(x, weight, bias)), bias, limit)


@with_formulas
def test_a_weight_of_zeros_gets_a_gradient(cls, formula, dtype):
    layer = built(cls, np.zeros((3, 4)), np.zeros(3), dtype)
    result, _, (gradient,) = differentiated(layer, [at_norm(0.5, 5, 4)], dtype=dtype)
    assert not numpy(result).any() and np.isfinite(gradient).all()
    assert 0.1 < np.linalg.norm(numpy(layer.weight.grad())) < 100


@with_formulas
@pytest.mark.parametrize("size", [0.1, 1, 8])
def test_values_and_gradients_near_the_rim(cls, formula, size, hybrid):
    """With the largest weights, the plain hyperbolic sine would overflow in float32."""
    x, weight, bias = at_norm(0.999, 6, 64), at_norm(size, 32, 64), np.random.uniform(-0.1, 0.1, 32)
    for dtype, limit in ("float64", 1e-9), ("float32", 1e-3):
        x, layer = numpy(array(x, "float32")), built(cls, weight, bias, dtype)
        result, head, _ = differentiated(layer, [x], hybrid, dtype)
        assert_close(result, formula(x, weight, bias), limit)

        def loss(weight, x=x, head=head):
            return np.vdot(head, formula(x, weight, bias))

        assert_gradient(layer.weight.grad(), loss, weight, max(limit, 1e-6))


@pytest.mark.parametrize("curvature", [0.01, 1, 50])
@pytest.mark.parametrize("size", [1e-30, 1e4, 1e12])
def test_features_of_any_size_stay_finite_and_inside(size, curvature, hybrid, dtype):
    net = sequential(ToPoincare(curvature), *(PoincareDense(256, curvature=curvature) for _ in range(2)))
    net.add(PoincareLogits(3, curvature=curvature))
    net.cast(dtype)
    net.initialize(mx.init.Normal(1), ctx=mx.cpu(1))
    x = size * np.random.standard_normal((8, 512))
    result, _, (gradient,) = differentiated(net, [x], hybrid, dtype)
    for values in result, gradient, *(param.grad() for param in net.collect_params().values()):
        assert np.isfinite(numpy(values)).all()
    for depth in 1, 2, 3:
        points = numpy(net[:depth](array(x, dtype, mx.cpu(1))))
        assert formulas.norm(points).max() * curvature**0.5 < 0.999 + 1e-6


def test_float32_keeps_its_digits_through_saturated_layers():
    net = sequential(ToPoincare(), *(PoincareDense(128) for _ in range(3)), PoincareLogits(10))
    net.initialize(mx.init.Xavier())
    x = 10 * np.random.standard_normal((64, 128))
    in_float32 = numpy(net(array(x)))
    net.cast("float64")
    assert_close(in_float32, net(array(x, "float64")), 1e-3)


def test_features_whose_norm_overflows_do_not_land_at_the_centre():
    assert np.isnan(numpy(ToPoincare()(array([[1e30, 0]])))).all()


@with_formulas
def test_a_point_that_is_not_inside_gives_no_number(cls, formula, hybrid, dtype):
    weight, bias = np.random.standard_normal((3, 2)), np.array([0, 0.1, -0.1])
    x = np.array([[0.3, 0.1], [0.5, 0], [0.5001, 0], [3, 4], [np.nan, 0], [np.inf, 0]])
    result = numpy(differentiated(built(cls, weight, bias, dtype, curvature=4), [x], hybrid, dtype)[0])
    assert_close(result[0], formula(x[0], weight, bias, 4))
    assert not np.isfinite(result[1]).any()  # The rim itself is infinitely far away.
    assert np.isnan(result[2:]).all()


def test_a_weight_can_be_constrained_like_any_other(hybrid):
    layer, x = ready(PoincareLogits(3), hybrid), at_norm(0.5, 5, 4)
    gc.constrain(layer, "weight", Oblique)
    result = layer(array(x))
    assert_close(formulas.norm(numpy(layer.weight)), np.ones((3, 1)))
    assert_close(result, formulas.poincare_logits(x, numpy(layer.weight), np.zeros(3)))


def test_training_recovers_a_curved_boundary(mode, hybrid):
    """The classes lie on either side of a hyperplane that no straight line follows."""
    x = at_norm(np.random.uniform(0.3, 0.98, (400, 1)), 400, 2)
    labels = formulas.poincare_logits(x, np.array([[0.6, 0.8]]), np.array([0.5]))[:, 0] > 0
    accuracies = []
    for layer in PoincareLogits(1), nn.Dense(1):
        trainer = mx.gluon.Trainer(ready(layer, hybrid).collect_params(), "adam", {"learning_rate": 0.1})
        for _ in range(200):
            with mx.autograd.record():
                loss = mx.gluon.loss.SigmoidBCELoss()(layer(array(x)), array(labels[:, None]))
            loss.backward()
            trainer.step(len(x))
        accuracies.append(np.mean((numpy(layer(array(x)))[:, 0] > 0) == labels))
    assert accuracies[0] >= 0.995 > 0.98 > accuracies[1]
