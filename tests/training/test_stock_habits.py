"""What programs do to a stock trainer gives the same result under ours, or an error that names it."""

import types

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Stiefel
from tests.support import array, assert_close, assert_same_weights, normal, numpy, ready, sequential, snapshot
from tests.training.support import TWO_CONTEXTS, network, train, violation

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import Trainer, nn


class OwnUpdate(Trainer):
    def _update(self, ignore_stale_grad=False):
        for index, param in enumerate(self._params):
            for updater, weight, gradient in zip(self._updaters, param.list_data(), param.list_grad()):
                updater(index, gradient, weight)


def test_a_subclass_that_calls_its_updater_trains_on_one_context(mode):
    nets = network(), network()
    for net, cls in zip(nets, (OwnUpdate, Trainer)):
        train(net, cls(net.collect_params(), "sgd", {"learning_rate": 0.02}))
        net(normal(1, 6))
    assert_same_weights(*map(snapshot, nets), 1e-3)
    assert violation(nets[0][0].weight) <= 1e-3


def test_a_subclass_that_calls_its_updaters_is_refused_on_two():
    net = network(TWO_CONTEXTS)
    before = snapshot(net)
    with pytest.raises(ValueError, match=r"self._updaters.*super\(\)._update"):
        train(net, OwnUpdate(net.collect_params(), "sgd"))
    assert_same_weights(snapshot(net), before)


@pytest.mark.parametrize("contexts", [[mx.cpu(0)], TWO_CONTEXTS], ids=["one", "two"])
@pytest.mark.parametrize("writers", [slice(None), slice(1), slice(-1, None)], ids=["all", "first", "last"])
def test_gradients_written_by_hand_step_as_in_stock_gluon(contexts, writers, mode):
    def run(cls):
        layer = ready(nn.Dense(2, in_units=3, use_bias=False), init="ones", ctx=contexts)
        trainer = cls(layer.collect_params(), "sgd", {"learning_rate": 0.1, "momentum": 0.5})
        for _ in range(3):
            for gradient in layer.weight.list_grad()[writers]:
                gradient[:] = 1
            trainer.step(1, ignore_stale_grad=True)
        return numpy(layer.weight)

    expected = run(Trainer)
    assert (expected != 1).all() == (len(contexts) == 2)
    assert_close(run(gc.ManifoldTrainer), expected)


def test_a_constrained_weight_follows_a_gradient_written_by_hand():
    layer = ready(gc.ManifoldDense(1, in_units=2, use_bias=False, manifold_class=Stiefel), ctx=TWO_CONTEXTS)
    layer.weight.set_data(array([[1, 0]]))
    trainer = Trainer(layer.collect_params(), "sgd", {"learning_rate": 0.1})
    for _ in range(150):
        for gradient in layer.weight.list_grad():
            gradient[:] = array([[0, -0.2]])
        trainer.step(1, ignore_stale_grad=True)
    assert_close(layer.weight, [[0, 1]], 0.02)


def test_zero_grad_asks_for_no_step_of_an_idle_weight():
    layer = ready(nn.Dense(1, in_units=1, use_bias=False), init="ones", ctx=TWO_CONTEXTS)
    trainer = gc.ManifoldTrainer(layer.collect_params(), "sgd", {"learning_rate": 0.5, "momentum": 0.9})
    with mx.autograd.record():
        layer(array([[1]])).backward()
    trainer.step(1, ignore_stale_grad=True)
    assert_close(layer.weight.list_grad()[0], [[1]])
    trainer.step(1, ignore_stale_grad=True)
    layer.weight.zero_grad()
    trainer.step(1, ignore_stale_grad=True)
    assert_close(layer.weight, [[0.5]])


def test_a_hook_on_initialization_reads_and_writes_the_raw_weight(mode, hybrid):
    """Horovod broadcasts deferred weights in this way."""
    net = ready(sequential(gc.ManifoldDense(3, use_bias=False, manifold_class=Stiefel)), hybrid)
    param, initialize = net[0].weight, net[0].weight._init_impl

    def broadcast(self, *args):
        initialize(*args)
        self.data()[:] = array(2 * np.eye(3))

    param._init_impl = types.MethodType(broadcast, param)
    assert_close(net(array(np.eye(3))), np.eye(3))
