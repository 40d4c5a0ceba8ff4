"""Someone who has read nothing trains our layers in the ordinary ways, and ends at the known answer."""

import gluon_cdopt as gc
from gluon_cdopt._gluon import attaching, blocks, lookup
from gluon_cdopt.manifolds import Manifold, Stiefel, operators
from tests.support import array, assert_close, count_calls, normal, numpy, ready, sequential

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn


class Pca(nn.Block):
    def __init__(self, **keywords):
        super().__init__()
        self.layer = gc.ManifoldDense(2, in_units=6, use_bias=False, manifold_class=Stiefel, **keywords)

    def encode(self, x):
        return (mx.np if mx.npx.is_np_array() else mx.nd).dot(x, self.layer.weight.data().T)


LOSSES = {
    "plain": lambda net, x: -(net.layer(x) ** 2),
    "data() in a method": lambda net, x: -(net.encode(x) ** 2),
    "a penalty on the sum": lambda net, x: -(net.layer(x) ** 2).sum() + gc.get_quad_penalty(net),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("loop", ["sgd", "adam", "muon", "by hand"])
def test_pca_ends_at_the_optimum(loop, loss, mode):
    data = np.random.standard_normal((50, 6)) * [3, 2, 1, 1, 0.5, 0.5]
    net, x = ready(Pca(penalty_param=1)), array(data)
    trainer = None if loop == "by hand" else mx.gluon.Trainer(net.collect_params(), loop)
    for rate in np.linspace(0.05, 0, 120):
        with mx.autograd.record():
            value = LOSSES[loss](net, x)
        value.backward()
        if trainer:
            trainer.set_learning_rate(rate)
            trainer.step(50)
        else:
            net.layer.weight.data()[:] -= rate * net.layer.weight.grad() / 50
    W = numpy(net.layer.weight.data())
    assert_close(W @ W.T, np.eye(2), 3e-3)
    optimum = np.sum(np.linalg.svd(data)[1][:2] ** 2)
    assert np.sum(numpy(net.layer(x)) ** 2) == pytest.approx(optimum, rel=1e-3)


class UnitNorm(Manifold):
    def C(self, X):
        return (X * X).sum() - 1

    def A(self, X):
        return operators(X).broadcast_div(2 * X, 2 + self.C(X))


WRONG_A = {
    "moves a feasible point": lambda self, X: X / 2,
    "should square it": lambda self, X: X * 1,
    "gradient": lambda self, X: mx.nd.broadcast_div(2 * X, 2 + self.C(X).detach()),
}


@pytest.mark.parametrize("fault", WRONG_A)
def test_a_wrong_a_is_refused_at_its_first_use(fault):
    cls = type("Wrong", (UnitNorm,), {"A": WRONG_A[fault]})
    with pytest.raises(ValueError, match=f"_weight.*Wrong.*{fault}"):
        ready(gc.ManifoldDense(2, manifold_class=cls))(normal(1, 3))
    with pytest.raises(ValueError, match=fault):
        gc.Problem(cls((2, 3)), lambda X: X.sum())


def test_checking_a_takes_nothing_from_the_random_streams():
    def next_draws(builds):
        mx.random.seed(0), np.random.seed(0)
        if builds:
            gc.ManifoldDense(2, in_units=3, manifold_class=UnitNorm)
        return mx.nd.random.uniform().asscalar(), np.random.rand()

    assert next_draws(True) == next_draws(False)


def test_constraining_each_layer_in_turn_visits_it_a_few_times(monkeypatch):
    net = sequential(*(nn.Dense(2, in_units=2) for _ in range(200)))
    counters = [count_calls(monkeypatch, module, "own_parameters") for module in (attaching, blocks, lookup)]
    for place in range(200):
        gc.constrain(net, f"{place}.weight", Stiefel)
    assert 200 <= sum(map(len, counters)) <= 5 * 200
