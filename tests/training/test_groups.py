"""Small weights that are stepped as one stack behave as they do one by one."""

import gluon_cdopt as gc
from gluon_cdopt import manifolds
from gluon_cdopt.training import group
from tests.support import (
    assert_close,
    assert_same_weights,
    numpy,
    ready,
    sequential,
    snapshot,
)
from tests.training.support import train

import mxnet as mx
import numpy as np
import pytest


@pytest.mark.parametrize("optimizer", ["sgd", "nag", "adam", "rmsprop", "adadelta", "nadam", "lamb"])
@pytest.mark.parametrize("rate", [0.01, 1])
def test_a_stack_trains_and_resumes_as_its_members_do_alone(optimizer, rate, monkeypatch, tmp_path):
    def run():
        mx.random.seed(0)
        # Nadam's result depends on the order of the names, which automatic numbers could change.
        keywords = {"in_units": 6, "manifold_class": manifolds.Stiefel}
        layers = (gc.ManifoldDense(6, "tanh", prefix=f"layer{place}_", **keywords) for place in range(5))
        net = ready(sequential(*layers))
        options = {"learning_rate": rate, "wd": 0.01, **({"momentum": 0.9} if optimizer == "sgd" else {})}
        for is_resumed in False, True:
            trainer = gc.ManifoldTrainer(net.collect_params(), optimizer, options)
            if is_resumed:
                trainer.load_states(str(tmp_path / "states"))
            train(net, trainer, 3)
            trainer.save_states(str(tmp_path / "states"))
        net[1].bias.lr_mult = 0.5
        train(net, trainer, 2)
        return snapshot(net)

    together = run()
    monkeypatch.setattr(group, "MAX_ENTRIES_TO_STACK", 0)
    assert_same_weights(together, run(), 1e-3 if rate == 1 else 1e-5)


@pytest.mark.parametrize("shape", [(130, 130), (130, 300), (300, 130), (140, 1000)])
def test_a_large_weight_takes_a_capped_step_and_is_restored(shape, processor):
    layer = ready(gc.ManifoldDense(shape[0], in_units=shape[1], manifold_class=manifolds.Stiefel))
    start, direction = numpy(layer.weight), np.outer(*(np.random.standard_normal(n) for n in shape))
    trainer = gc.ManifoldTrainer([layer.weight], "sgd", {"learning_rate": 1})
    with mx.autograd.record():
        loss = gc.raw_weight(layer.weight) * mx.nd.array(direction)
    loss.backward()
    trainer.step(1)
    step = 0.05 * np.linalg.norm(start) * direction / np.linalg.norm(direction)
    left, _, right = np.linalg.svd(start - step, full_matrices=False)
    assert_close(gc.effective_weight(layer.weight), left @ right, 1e-4)


def test_four_equal_fixed_rank_layers_train_as_one_stack():
    keywords = {"in_units": 6, "manifold_class": manifolds.FixedRank, "manifold_args": {"rank": 2}}
    net = ready(sequential(*(gc.ManifoldDense(6, "tanh", **keywords) for _ in range(4))))
    before = numpy(net[3].weight)
    train(net, mx.gluon.Trainer(net.collect_params(), "adam"))
    assert np.any(numpy(net[3].weight) != before)
    assert [np.linalg.matrix_rank(numpy(layer.weight), 1e-5) for layer in net] == [2] * 4
