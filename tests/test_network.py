"""The penalty, the report and freeze."""

from gluon_cdopt import InfeasibleWeightError, ManifoldDense, feasibility_report, freeze, get_quad_penalty
from gluon_cdopt.manifolds import Sphere, Stiefel
from tests.oracles import effective_rows
from tests.support import (
    array,
    assert_close,
    assert_current_kind,
    assert_same_weights,
    normal,
    nudge,
    numpy,
    ready,
    sequential,
    snapshot,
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


def test_a_net_trains_on_after_freeze_and_leaves_the_copy_alone(mode, hybrid):
    net, x = ready(stiefel_net(), hybrid), normal(4, 5)
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01})
    outputs = numpy(net(x))
    frozen = freeze(net)
    before = snapshot(frozen)
    with mx.autograd.record():
        loss = (net(x) - 1) ** 2
    loss.backward()
    trainer.step(4)
    assert not np.allclose(numpy(net(x)), outputs)
    assert_same_weights(snapshot(frozen), before)
    assert_close(frozen(x), outputs, 1e-6)
    assert not feasibility_report(frozen) and feasibility_report(net)


# At 2, A lands exactly on the manifold, at the opposite point.
@pytest.mark.parametrize("scale", [0, 1.3, np.sqrt(3), 2, 50, np.nan])
def test_freeze_refuses_a_drifted_weight(scale):
    net = ready(stiefel_net())
    net(normal(4, 5))
    net[0].weight.set_data(net[0].weight.data() * scale)
    before = numpy(net[0].weight)
    with pytest.raises(InfeasibleWeightError, match="0.weight has drifted.*ManifoldTrainer") as caught:
        freeze(net)
    assert caught.value.violation == pytest.approx(abs(scale**2 - 1) * np.sqrt(3), rel=1e-4, nan_ok=True)
    np.testing.assert_array_equal(numpy(net[0].weight), before)


def test_freeze_refuses_an_uninitialized_net():
    with pytest.raises(ValueError, match=r"call initialize\(\)"):
        freeze(stiefel_net())
    with pytest.raises(ValueError, match="run one batch"):
        freeze(ready(stiefel_net()))
