"""ManifoldTrainer on several contexts, and moving between them."""

from gluon_cdopt import ManifoldDense, ManifoldTrainer
from gluon_cdopt.manifolds import Stiefel
from tests.support import array, assert_close, assert_same_weights, numpy, ready, snapshot
from tests.training.support import TWO_CONTEXTS, network, train

import mxnet as mx
import pytest
from mxnet.gluon import nn


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "nadam"])
@pytest.mark.parametrize("kvstore", ["device", "local"])
def test_two_contexts_equal_one(optimizer, kvstore, mode):
    one, two = network(), network(TWO_CONTEXTS)
    for net in one, two:
        train(net, ManifoldTrainer(net.collect_params(), optimizer, {"learning_rate": 0.3}, kvstore))
    assert_same_weights(snapshot(two), snapshot(one), 1e-5)
    for param in two.collect_params().values():
        assert_close(*param.list_data(), 0)


@pytest.mark.parametrize("users", [[0, 0, 0], [1, 1, 1], [0, 1, 0]], ids=str)
@pytest.mark.parametrize("kvstore", ["device", "local"])
def test_a_head_that_one_context_uses_gets_each_gradient_once(users, kvstore, mode):
    head = ready(nn.Dense(1, in_units=1, use_bias=False, weight_initializer="zeros"), ctx=TWO_CONTEXTS)
    trainer = ManifoldTrainer(head.collect_params(), "sgd", {"learning_rate": 1}, kvstore)
    for step, user in enumerate(users, 1):
        with mx.autograd.record():
            loss = head(array([[1]], ctx=mx.cpu(user)))
        loss.backward()
        trainer.step(1, ignore_stale_grad=True)
        assert [numpy(copy).item() for copy in head.weight.list_data()] == [-step, -step]


def test_a_constrained_head_that_contexts_take_turns_on_equals_one_context():
    weights = []
    for contexts in [mx.cpu(0)], TWO_CONTEXTS:
        mx.random.seed(1)
        head = ready(ManifoldDense(2, in_units=3, manifold_class=Stiefel), ctx=contexts)
        trainer = ManifoldTrainer(head.collect_params(), "adam", {"learning_rate": 0.01})
        for step in range(4):
            with mx.autograd.record():
                loss = head(array([[1, step, -2]], ctx=contexts[step % len(contexts)]))
            loss.backward()
            trainer.step(1, ignore_stale_grad=True)
        weights.append(snapshot(head))
    assert_same_weights(*weights, 1e-6)


@pytest.mark.parametrize(("first", "second"), [([0], [1]), ([1], [0]), ([0], [1, 0]), ([1, 0], [0])], ids=str)
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_resuming_on_other_contexts_keeps_the_schedule(first, second, optimizer, tmp_path):
    def start(contexts):
        net = network([mx.cpu(index) for index in contexts])
        options = {"learning_rate": 0.1, "lr_scheduler": mx.lr_scheduler.FactorScheduler(2, 0.5)}
        return net, ManifoldTrainer(net.collect_params(), optimizer, options)

    (net, trainer), (resumed, resumed_trainer) = start(first), start(second)
    train(net, trainer, 5)
    net.save_parameters(str(tmp_path / "net"))
    trainer.save_states(str(tmp_path / "trainer"))
    resumed.load_parameters(str(tmp_path / "net"), ctx=[mx.cpu(index) for index in second])
    resumed_trainer.load_states(str(tmp_path / "trainer"))
    train(net, trainer, 5), train(resumed, resumed_trainer, 5)
    assert resumed_trainer.learning_rate == trainer.learning_rate
    assert_same_weights(snapshot(resumed), snapshot(net), 1e-5)
