"""Saving, loading and forgetting the optimizer's states."""

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Oblique, Stiefel
from tests.support import assert_close, assert_same_weights, numpy, ready, sequential, snapshot
from tests.training.support import network, train

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import Trainer, nn


def numbered(first, widths=(6, 6, 6), restore=True):
    mx.random.seed(0)
    layers = [
        gc.ManifoldDense(units, "tanh", manifold_class=Stiefel, restore=restore, prefix=f"dense{first + i}_")
        for i, units in enumerate(widths)
    ]
    net = ready(sequential(*layers))
    net(mx.nd.ones((1, 6)))
    return net, Trainer(net.collect_params(), "adam", {"learning_rate": 0.1})


@pytest.mark.parametrize(("saved", "loaded"), [(0, 8), (9, 3), (98, 9)])
def test_states_follow_layers_whose_numbers_gain_a_digit(saved, loaded, tmp_path):
    (net, trainer), (resumed, resumed_trainer) = numbered(saved), numbered(loaded)
    train(net, trainer)
    net.save_parameters(str(tmp_path / "net")), trainer.save_states(tmp_path / "states")
    resumed.load_parameters(str(tmp_path / "net")), resumed_trainer.load_states(tmp_path / "states")
    train(net, trainer), train(resumed, resumed_trainer)
    assert_same_weights(snapshot(resumed), snapshot(net))


@pytest.mark.parametrize("widths", [(6, 6), (6, 6, 6, 6), (6, 5, 5)])
@pytest.mark.parametrize("is_stock_file", [False, True])
def test_another_networks_file_is_refused(widths, is_stock_file, tmp_path):
    (net, trainer), (twin, twin_trainer) = numbered(0), numbered(0)
    other, other_trainer = numbered(0, widths, restore=not is_stock_file)
    train(other, other_trainer)
    other_trainer.save_states(str(tmp_path / "states"))
    if is_stock_file and len(widths) == 2:
        pytest.skip("such a file cannot be told from one whose last layer was frozen")
    with pytest.raises(ValueError, match="another network"):
        trainer.load_states(str(tmp_path / "states"))
    train(net, trainer), train(twin, twin_trainer)
    assert_same_weights(snapshot(net), snapshot(twin))


def test_a_failed_save_leaves_the_last_file(tmp_path, monkeypatch):
    net, trainer = numbered(0)
    trainer.save_states(path := tmp_path / "states")
    before = path.read_bytes()
    train(net, trainer)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(path), "replace", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        trainer.save_states(path)
    trainer.optimizer.lr_scheduler = lambda step: 0.1
    with pytest.raises(Exception, match="lambda"):
        trainer.save_states(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_an_empty_file_is_refused(tmp_path):
    (tmp_path / "states").touch()
    with pytest.raises(ValueError, match="not a whole file"):
        numbered(0)[1].load_states(tmp_path / "states")


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop", "muon"])
@pytest.mark.parametrize("depth", [1, 5])
def test_forgetting_every_state_equals_a_new_trainer(optimizer, depth, mode):
    def run(forgets):
        mx.random.seed(0)
        net = ready(sequential(*[gc.ManifoldDense(6, manifold_class=Oblique) for _ in range(depth)]))
        trainer = Trainer(net.collect_params(), optimizer)
        train(net, trainer)
        for param in net.collect_params().values():
            trainer.reset_state(param)
        train(net, trainer if forgets else Trainer(net.collect_params(), optimizer))
        return snapshot(net)

    assert_same_weights(run(True), run(False))


def test_a_schedule_goes_on_after_forgetting():
    net, schedule = network(), mx.lr_scheduler.FactorScheduler(1, 0.5)
    trainer = Trainer([net[0].weight], "adam", {"learning_rate": 1, "lr_scheduler": schedule})
    train(net, trainer, 3)
    trainer.reset_state(net[0].weight)
    train(net, trainer, 2)
    assert trainer.learning_rate == 0.5**4


@pytest.mark.parametrize("kind", [list, np.array, mx.nd.array])
@pytest.mark.parametrize("count", [1, 4])
def test_forgetting_some_rows_stops_their_momentum(kind, count):
    layers = [ready(nn.Dense(3, in_units=6, use_bias=False)) for _ in range(count)]
    params = [layer.weight for layer in layers]
    trainer = gc.ManifoldTrainer(params, "sgd", {"momentum": 0.9, "learning_rate": 1})

    def step(scale):
        with mx.autograd.record():
            losses = [param.data() * scale for param in params]
        mx.autograd.backward(losses)
        trainer.step(1)
        return np.array([numpy(param) for param in params])

    before = step(1)
    trainer.reset_state(params[-1], kind([[False], [True], [False]]))
    expected = np.full(before.shape, -0.9)
    expected[-1, 1] = 0
    assert_close(step(0) - before, expected, 1e-6)


@pytest.mark.parametrize(("where", "cause"), [([0, 2], "boolean mask"), ([True] * 4, "does not broadcast")])
def test_a_bad_mask_is_refused(where, cause):
    net = network()
    with pytest.raises(ValueError, match=cause):
        Trainer(net.collect_params(), "adam").reset_state(net[0].weight, where)


def test_another_trainers_parameter_is_refused():
    with pytest.raises(ValueError, match="this trainer's parameters"):
        Trainer(network().collect_params(), "adam").reset_state(network()[0].weight)
