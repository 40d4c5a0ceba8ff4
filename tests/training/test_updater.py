"""Small parameters that are updated as one stack end exactly where stock Gluon takes them."""

from gluon_cdopt import ManifoldTrainer
from gluon_cdopt.training import group, updater
from tests.support import array, assert_close, count_calls, numpy

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import Parameter, Trainer

OPTIMIZERS = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9}),
    ("nag", {"momentum": 0.9}),
    ("adam", {}),
    ("adamax", {}),
    ("rmsprop", {"centered": True}),
    ("adagrad", {}),
    ("adadelta", {}),
    ("nadam", {}),  # This one and the next must not be stacked.
    ("lamb", {}),
]


def start(cls, optimizer, options, dtype="float32"):
    params = [Parameter(f"p{i}_weight", shape=(2, 3), dtype=dtype) for i in range(4)]
    for index, param in enumerate(params):
        param.initialize(mx.init.Constant(index + 1))
    schedule = mx.lr_scheduler.FactorScheduler(2, 0.7)
    settings = {"learning_rate": 0.1, "wd": 0.1, "clip_gradient": 1, "lr_scheduler": schedule}
    return params, cls(params, optimizer, {**settings, **options})


def take_steps(params, trainer, steps, used=slice(None)):
    for step in steps:
        directions = np.random.RandomState(step).standard_normal((4, 2, 3))
        with mx.autograd.record():
            losses = [p.data() * array(d, p.dtype) for p, d in zip(params[used], directions)]
        mx.autograd.backward(losses)
        trainer.step(2, ignore_stale_grad=True)
    return np.array([numpy(param) for param in params])


@pytest.mark.parametrize(("optimizer", "options"), OPTIMIZERS)
def test_multipliers_and_stale_parameters(optimizer, options):
    def run(cls):
        params, trainer = start(cls, optimizer, options)
        take_steps(params, trainer, range(3))
        params[1].lr_mult, params[2].wd_mult = 0.3, 0
        take_steps(params, trainer, range(3, 5))
        params[1].lr_mult = params[2].wd_mult = 1
        take_steps(params, trainer, range(5, 7))
        take_steps(params, trainer, range(7, 9), used=slice(2))
        take_steps(params, trainer, range(9, 11))  # The counts differ now.
        take_steps(params, trainer, range(11, 13), used=slice(2, 4))
        return take_steps(params, trainer, range(13, 15))

    assert_close(run(ManifoldTrainer), run(Trainer), 1e-6)


@pytest.mark.parametrize(("optimizer", "options"), OPTIMIZERS[1:4])
@pytest.mark.parametrize("second", [ManifoldTrainer, Trainer])
def test_saved_states_resume_in_either_trainer(optimizer, options, second, tmp_path):
    expected = take_steps(*start(Trainer, optimizer, options), range(6))
    params, trainer = start(ManifoldTrainer, optimizer, options)
    halfway = take_steps(params, trainer, range(3))
    trainer.save_states(str(tmp_path / "states"))
    params, trainer = start(second, optimizer, options)
    take_steps(params, trainer, range(20, 23))  # Loading must replace the states that these leave.
    for param, values in zip(params, halfway):
        param.set_data(array(values))
    trainer.load_states(str(tmp_path / "states"))
    assert_close(take_steps(params, trainer, range(3, 6)), expected, 1e-6)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_precisions(optimizer, dtype):
    options = {"multi_precision": dtype == "float16"}
    results = [
        take_steps(*start(cls, optimizer, options, dtype), range(4)) for cls in (ManifoldTrainer, Trainer)
    ]
    assert_close(*results, 1e-12)


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize(
    ("name", "value"),
    [("MIN_ENTRIES_FOR_OWN_CALL", 0), ("MAX_WEIGHTS_IN_CALL", 3), ("MAX_WEIGHTS_IN_CALL", 60)],
)
def test_weights_alone_and_together_take_the_stock_sgd_step(momentum, name, value, mode, monkeypatch):
    monkeypatch.setattr(group, "MAX_ENTRIES_TO_STACK", 0)
    monkeypatch.setattr(updater, name, value)
    stock_calls = count_calls(monkeypatch, mx.optimizer.SGD, "update_multi_precision")
    ours = take_steps(*start(ManifoldTrainer, "sgd", {"momentum": momentum}), range(6))
    assert not stock_calls
    assert_close(ours, take_steps(*start(Trainer, "sgd", {"momentum": momentum}), range(6)), 1e-6)


def test_a_stack_takes_one_call_of_the_optimizer(mode, monkeypatch):
    params, trainer = start(ManifoldTrainer, "adam", {})
    take_steps(params, trainer, range(1))
    calls = count_calls(monkeypatch, mx.optimizer.Adam, "update")
    stacked = take_steps(params, trainer, range(1, 4))
    assert len(calls) == 3
    assert_close(stacked, take_steps(*start(Trainer, "adam", {}), range(4)), 1e-6)


def test_more_weights_than_one_sgd_operator_takes():
    params = [mx.gluon.Parameter(f"p{size}", shape=(size,), init=mx.init.One()) for size in range(1, 130)]
    for param in params:
        param.initialize()
    with mx.autograd.record():
        loss = sum(param.data().sum() for param in params)
    loss.backward()
    ManifoldTrainer(params, "sgd", {"learning_rate": 0.25, "momentum": 0.9}).step(1)
    assert all((param.data().asnumpy() == 0.75).all() for param in params)
