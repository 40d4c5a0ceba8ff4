"""A stock trainer that holds a constrained weight takes ManifoldTrainer's step."""

import copy
import pickle

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Oblique, Stiefel
from tests.support import array, assert_close, assert_same_weights, normal, numpy, ready, sequential, snapshot
from tests.training.support import TWO_CONTEXTS, backward, network, train, violation

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import Trainer, nn
from mxnet.gluon.contrib.estimator import Estimator
from mxnet.gluon.contrib.nn import SparseEmbedding

OPTIONS = {"learning_rate": 0.3}
over_contexts = pytest.mark.parametrize("contexts", [None, TWO_CONTEXTS], ids=["one", "two"])


class Counting(Trainer):
    def __init__(self, params, *args):
        super().__init__(params, *args)
        self.steps = 0

    def _update(self, ignore_stale_grad=False):
        self.steps += 1
        super()._update(ignore_stale_grad)


def expected(contexts=None):
    net = network(contexts)
    train(net, gc.ManifoldTrainer(net.collect_params(), "adam", OPTIONS))
    return snapshot(net)


@over_contexts
@pytest.mark.parametrize("cls", [Trainer, Counting])
def test_it_takes_the_same_step(cls, contexts, mode):
    net = network(contexts)
    trainer = cls(net.collect_params(), "adam", OPTIONS)
    train(net, trainer)
    assert_same_weights(snapshot(net), expected(contexts))
    assert isinstance(trainer, cls) and getattr(trainer, "steps", 4) == 4


@over_contexts
@pytest.mark.parametrize("cls", [Trainer, Counting])
def test_the_constraint_may_come_after_the_trainer(cls, contexts):
    net = network(contexts, restore=False)
    gc.unconstrain(net, "0.weight")
    trainer = cls(net.collect_params(), "adam", OPTIONS)
    assert type(trainer) is cls
    gc.constrain(net, "0.weight", Stiefel)
    train(net, trainer)
    assert_same_weights(snapshot(net), expected(contexts), 1e-4)


def test_a_later_constraint_keeps_the_optimizers_states():
    def bias_after(is_constrained):
        mx.random.seed(0)
        net = ready(sequential(nn.Dense(2, in_units=6)))
        other = ready(nn.Dense(2, in_units=3))
        trainer = Trainer([net[0].bias, other.weight], "adam", OPTIONS)
        for step in range(4):
            if step == 2 and is_constrained:
                gc.constrain(other, "weight", Stiefel)
            backward(net, array(np.ones((1, 6))))
            trainer.step(1, ignore_stale_grad=True)
        return numpy(net[0].bias)

    assert_close(bias_after(True), bias_after(False), 0)


def test_a_trainer_with_nothing_to_restore_stays_stock():
    network()
    for net in ready(nn.Dense(2, in_units=6)), network(restore=False):
        trainer = Trainer(net.collect_params(), "sgd")
        assert type(trainer) is Trainer and type(trainer._updaters[0]) is mx.optimizer.Updater


@over_contexts
def test_an_estimator_with_a_short_last_batch(contexts, hybrid):
    mx.random.seed(0)
    net = ready(sequential(gc.ManifoldDense(3, manifold_class=Stiefel, use_bias=False)), hybrid, ctx=contexts)
    target = np.linalg.qr(np.random.standard_normal((6, 3)))[0]
    x = np.random.standard_normal((64, 6)).astype("float32")
    batches = mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(x, (x @ target).astype("float32")), 20)
    trainer = Trainer(net.collect_params(), "adam", {"learning_rate": 0.05, "beta1": 0.5})
    loss, metric = mx.gluon.loss.L2Loss(), mx.metric.MSE()
    Estimator(net, loss, metric, trainer=trainer, context=contexts or mx.cpu()).fit(batches, epochs=40)
    assert_close(net[0].weight, target.T, 0.05)
    assert violation(net[0].weight) <= 1e-3


def test_an_idle_context_adds_nothing(mode):
    nets, x = (network(), network(TWO_CONTEXTS)), normal(1, 6)
    for net in nets:
        trainer = Trainer(net.collect_params(), "adam", OPTIONS)
        train(net, trainer)
        with mx.autograd.record():
            loss = net(x)
        loss.backward()
        trainer.step(1)
    assert_same_weights(*map(snapshot, nets), 1e-5)


def test_two_trainers_may_share_an_optimizer():
    optimizer, net, other = mx.optimizer.SGD(momentum=0.9, **OPTIONS), network(), network()
    other.collect_params().setattr("lr_mult", 0)
    trainers = Trainer(net.collect_params(), optimizer), Trainer([other[0].weight], optimizer)
    alone, before = network(), snapshot(other)
    train(net, trainers[0]), train(other, trainers[1])
    train(alone, Trainer(alone.collect_params(), "sgd", {"momentum": 0.9, **OPTIONS}))
    assert_same_weights(snapshot(net), snapshot(alone))
    assert_same_weights(snapshot(other), before, 1e-7)


@pytest.mark.parametrize("cls", [Trainer, Counting, gc.ManifoldTrainer])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("device", None, True), "update_on_kvstore=True.*restore=False"),
        (("dist_async",), "dist_async.*restore=False"),
        ((None,), "would not sum.*restore=False"),
    ],
)
def test_refused_settings(cls, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        cls(network(TWO_CONTEXTS).collect_params(), "sgd", None, *arguments)


def test_restore_false_is_the_way_out():
    net = network(TWO_CONTEXTS, restore=False)
    before = numpy(net[0].weight)
    train(net, Trainer(net.collect_params(), "sgd", update_on_kvstore=True))
    assert np.any(numpy(net[0].weight) != before)


def test_a_parameter_listed_twice_is_refused():
    weight = network()[0].weight
    with pytest.raises(ValueError, match=f"{weight.name} is listed twice"):
        Trainer([weight, weight], "sgd")


def test_a_row_sparse_parameter_is_refused():
    table = ready(SparseEmbedding(5, 6))
    with pytest.raises(ValueError, match=f"{table.weight.name}.*trainer of its own"):
        Trainer([network()[0].weight, table.weight], "sgd")


def test_constraining_is_refused_once_the_states_are_on_a_kvstore():
    net = ready(sequential(nn.Dense(2, in_units=6)), ctx=TWO_CONTEXTS)
    train(net, Trainer(net.collect_params(), "adam"))
    before = snapshot(net)
    with pytest.raises(ValueError, match=f"{net[0].weight.name}.*another trainer"):
        gc.constrain(net, "0.weight", Stiefel)
    assert_same_weights(snapshot(net), before)
    trainer = Trainer(net.collect_params(), "adam", OPTIONS)
    gc.constrain(net, "0.weight", Stiefel)
    train(net, trainer)
    assert violation(net[0].weight) <= 1e-3


@pytest.mark.parametrize("cls", [Stiefel, Oblique])
@pytest.mark.parametrize("layer", ["Conv1D", "Conv2D"])
def test_inference_between_backward_and_step(layer, cls, hybrid):
    def run(infers):
        mx.random.seed(0)
        net = ready(getattr(gc, f"Manifold{layer}")(32, 3, in_channels=16, manifold_class=cls), hybrid)
        trainer, x = Trainer(net.collect_params(), "adam", OPTIONS), normal(2, 16, *[5] * int(layer[4]))
        for _ in range(3):
            backward(net, x)
            if infers:
                net(x).wait_to_read()
            trainer.step(2)
        return snapshot(net)

    np.random.seed(0)
    first = run(True)
    np.random.seed(0)
    assert_same_weights(first, run(False), 1e-6)


@pytest.mark.parametrize("cls", [Trainer, Counting])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copied_trainer_goes_on_alike(cls, duplicate):
    net = network()[:1]  # Stock parameters do not train after a copy.
    trainer = cls(net.collect_params(), "adam", OPTIONS)
    train(net, trainer)
    twin, twin_trainer = duplicate((net, trainer))
    train(net, trainer), train(twin, twin_trainer)
    assert isinstance(twin_trainer, cls)
    assert_same_weights(snapshot(twin), snapshot(net))
