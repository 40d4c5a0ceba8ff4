"""freeze."""

from gluon_cdopt import InfeasibleWeightError, ManifoldDense, feasibility_report, freeze
from gluon_cdopt.manifolds import Stiefel
from tests.support import (
    assert_close,
    assert_same_weights,
    needs_a_gpu,
    normal,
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
    net[0].weight.restore = False
    net[0].weight.set_data(net[0].weight.data() * scale)
    before = numpy(net[0].weight)
    with pytest.raises(InfeasibleWeightError, match="0.weight is far off.*(project|checkpoint)") as caught:
        freeze(net)
    assert caught.value.violation == pytest.approx(abs(scale**2 - 1) * np.sqrt(3), rel=1e-4, nan_ok=True)
    np.testing.assert_array_equal(numpy(net[0].weight), before)


def test_freeze_refuses_an_uninitialized_net():
    with pytest.raises(ValueError, match=r"call initialize\(\)"):
        freeze(stiefel_net())
    with pytest.raises(ValueError, match="run one batch"):
        freeze(ready(stiefel_net()))


@pytest.mark.parametrize("contexts", [[1], [1, 2]], ids=str)
def test_the_copy_stays_on_the_nets_contexts(contexts, mode, hybrid):
    contexts = [mx.cpu(index) for index in contexts]
    net, x = ready(stiefel_net(), hybrid, ctx=contexts), normal(4, 5, ctx=contexts[-1])
    expected = net(x)
    frozen = freeze(net)
    for param in frozen.collect_params().values():
        assert [data.ctx for data in param.list_data()] == contexts
    assert_close(frozen(x), expected)


def test_a_frozen_net_casts_to_float16(mode):
    net = ready(stiefel_net())
    net(normal(4, 5))
    frozen = freeze(net)
    frozen.cast("float16")
    assert frozen[0].weight.data().dtype == np.float16
    assert_close(frozen[0].weight, net[0].weight, 1e-3)


@needs_a_gpu
def test_a_net_on_a_gpu_is_frozen_there(hybrid):
    net, x = ready(stiefel_net(), hybrid, ctx=mx.gpu()), normal(4, 5, ctx=mx.gpu())
    assert_close(net(x), freeze(net)(x), 1e-4)
