"""The penalty and the feasibility report."""

from gluon_cdopt import ManifoldDense, feasibility_report, get_quad_penalty
from gluon_cdopt.manifolds import Sphere, Stiefel
from tests.oracles import effective_rows
from tests.support import (
    array,
    assert_close,
    assert_current_kind,
    normal,
    nudge,
    numpy,
    ready,
    sequential,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn


def stiefel_net(**keywords):
    return sequential(
        ManifoldDense(3, in_units=5, manifold_class=Stiefel, **keywords), nn.BatchNorm(), nn.Dense(2)
    )


@pytest.mark.parametrize("batch", [2, 8])
@pytest.mark.parametrize("context_count", [1, 2])
def test_the_penalty_acts_with_beta_at_any_batch_size_and_context_count(batch, context_count, mode):
    contexts = [mx.cpu(i) for i in range(context_count)]
    layer = ready(ManifoldDense(3, in_units=5, manifold_class=Stiefel, penalty_param=9), ctx=contexts)
    layer.penalty_param = 0.5
    nudge(layer.weight)
    W, trainer = numpy(layer.weight), mx.gluon.Trainer(layer.collect_params(), "sgd", {"learning_rate": 0.1})
    with mx.autograd.record():
        shards = [normal(batch // context_count, 5, ctx=ctx) for ctx in contexts]
        losses = [0 * layer(x).sum(axis=1) + get_quad_penalty(layer, x.ctx) for x in shards]
    mx.autograd.backward(losses)
    trainer.step(batch)
    assert_close(layer.weight, W - 0.1 * 0.5 * 4 * (W @ W.T - np.eye(3)) @ W)


def test_the_penalty_has_a_zero_gradient_on_the_manifold():
    layer = ready(ManifoldDense(1, in_units=2, manifold_class=Sphere, penalty_param=1))
    layer.weight.set_data(array([[1, 0]]))
    with mx.autograd.record():
        penalty = get_quad_penalty(layer)
    penalty.backward()
    assert_close(layer.weight.grad(), [[0, 0]], 0)


def test_without_a_penalty_it_is_a_zero_that_adds_to_the_loss(mode, dtype):
    layer = ready(ManifoldDense(2, in_units=3, dtype=dtype, manifold_class=Sphere), ctx=mx.cpu(1))
    loss = normal(4, dtype=dtype, ctx=mx.cpu(1))
    assert_current_kind(get_quad_penalty(layer))
    assert_close(loss + get_quad_penalty(layer), loss, 0)


def test_the_penalty_on_several_contexts_asks_which():
    net = ready(stiefel_net(penalty_param=1), ctx=[mx.cpu(0), mx.cpu(1)])
    with mx.autograd.record(), pytest.raises(ValueError, match="as ctx"):
        get_quad_penalty(net)


def test_the_report_measures_the_raw_and_the_effective_weight():
    net = ready(stiefel_net())
    nudge(net[0].weight)
    W = numpy(net[0].weight)
    raw, effective = (np.linalg.norm(M @ M.T - np.eye(3)) for M in (W, effective_rows(Stiefel, W)))
    report = feasibility_report(net)
    assert report["0.weight"][1:] == pytest.approx((raw, effective), rel=1e-4)
    assert str(report).splitlines()[1].split() == [
        "0.weight",
        "Stiefel((5,",
        "3))",
        f"{raw:.2e}",
        f"{effective:.2e}",
    ]


class Penalized(nn.HybridBlock):
    def __init__(self, in_units):
        super().__init__()
        self.layer = ManifoldDense(3, in_units=in_units, manifold_class=Stiefel, penalty_param=0.5)

    def hybrid_forward(self, F, x):
        return self.layer(x), get_quad_penalty(self)


@pytest.mark.parametrize("in_units", [5, 0])
def test_the_penalty_inside_a_block_follows_beta(in_units, mode, hybrid):
    net, x = ready(Penalized(in_units), hybrid), normal(2, 5)
    net(x)
    nudge(net.layer.weight)
    W = numpy(net.layer.weight)
    C = W @ W.T - np.eye(3)
    for beta in 0.5, 0, 2:
        net.layer.penalty_param = beta
        with mx.autograd.record():
            output, penalty = net(x)
            loss = 0 * output.sum() + penalty
        loss.backward()
        assert numpy(penalty).item() == pytest.approx(beta * np.sum(C**2), rel=1e-4)
        assert_close(net.layer.weight.grad(), 4 * beta * C @ W)


def test_a_loss_block_penalizes_a_net_that_it_does_not_hold(mode, hybrid):
    layer = ready(ManifoldDense(3, in_units=5, manifold_class=Stiefel, penalty_param=1))

    class Regularized(mx.gluon.loss.Loss):
        def hybrid_forward(self, F, y):
            return 0 * y.sum() + get_quad_penalty(layer)

    nudge(layer.weight)
    W, objective = numpy(layer.weight), ready(Regularized(None, 0), hybrid)
    with mx.autograd.record():
        loss = objective(layer(normal(2, 5)))
    loss.backward()
    assert_close(layer.weight.grad(), 4 * (W @ W.T - np.eye(3)) @ W)
