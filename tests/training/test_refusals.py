"""Steps that cannot be taken: what the trainer says, and what it leaves behind."""

from gluon_cdopt import InfeasibleWeightError, ManifoldDense, ManifoldTrainer
from gluon_cdopt.manifolds import Oblique, SkewSymmetric, Sphere, Stiefel, Symmetric
from tests.support import (
    array,
    assert_close,
    assert_same_weights,
    normal,
    numpy,
    ready,
    sequential,
    snapshot,
)
from tests.training.support import TWO_CONTEXTS, Holder, backward, descend, network, train, violation

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("contexts", [None, TWO_CONTEXTS])
@pytest.mark.parametrize("layer", [0, 1])
def test_a_batch_with_a_non_finite_gradient_can_be_skipped(poison, contexts, layer, mode):
    net, undisturbed = network(contexts), network(contexts)
    trainer, other = (ManifoldTrainer(model.collect_params(), "adam") for model in (net, undisturbed))
    train(net, trainer), train(undisturbed, other)
    backward(net, normal(8, 6))
    net[layer].weight.list_grad()[-1][1, 2] = poison
    with pytest.raises(FloatingPointError, match=net[layer].weight.name):
        trainer.step(8)
    train(net, trainer), train(undisturbed, other)
    assert_same_weights(snapshot(net), snapshot(undisturbed))


@pytest.mark.parametrize("poison", [-np.inf, 1e30])
def test_the_last_entry_of_a_large_gradient_is_screened(poison):
    layer = ready(ManifoldDense(4, in_units=70_000, manifold_class=Stiefel))
    trainer = ManifoldTrainer(layer.collect_params(), "sgd")
    backward(layer, normal(2, 70_000))
    layer.weight.grad()[3, 69_999] = poison
    with pytest.raises(FloatingPointError, match=layer.weight.name):
        trainer.step(2)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e15), ("float64", 1e100)])
def test_a_huge_gradient_whose_square_is_finite_moves_the_weight(dtype, size):
    block = Holder(Stiefel, (6, 3), {}, dtype)
    before, direction = numpy(block.weight), normal(6, 3, dtype=dtype) * size
    descend(block, ManifoldTrainer(block.collect_params(), "sgd"), lambda weight: weight * direction)
    assert np.linalg.norm(numpy(block.weight) - before) == pytest.approx(0.05 * np.sqrt(3), rel=0.02)


@pytest.mark.parametrize("options", [{}, {"clip_gradient": -1}])
@pytest.mark.parametrize(("dtype", "size"), [("float16", 6e4), ("float32", 1e30)])
def test_a_gradient_that_would_overflow_adams_state_is_refused(dtype, size, options):
    block = Holder(Stiefel, (6, 3), {})
    block.free = block.params.get("free", shape=(2,), dtype=dtype, init="ones")
    block.free.initialize()
    trainer = mx.gluon.Trainer(block.collect_params(), "adam", options)
    with mx.autograd.record():
        losses = [block(1), block.free.data() * size]
    mx.autograd.backward(losses)
    with pytest.raises(FloatingPointError, match=f"{block.free.name}.*{dtype}"):
        trainer.step(1)


def test_a_step_whose_square_overflows_is_taken_or_refused():
    block = Holder(Stiefel, (6, 3), {})
    before, direction = numpy(block.weight), normal(6, 3) * 1e15
    trainer = ManifoldTrainer(block.collect_params(), "sgd", {"learning_rate": 1e10})
    try:
        descend(block, trainer, lambda weight: weight * direction)
    except FloatingPointError:
        assert_close(block.weight, before, 0)
    else:
        assert np.linalg.norm(numpy(block.weight) - before) == pytest.approx(0.05 * np.sqrt(3), rel=0.02)


def normalized_network(contexts, hybrid):
    mx.random.seed(1)
    layers = ManifoldDense(4, in_units=6, manifold_class=Stiefel), nn.BatchNorm(in_channels=4)
    return ready(sequential(*layers, nn.Dense(2, in_units=4)), hybrid, ctx=contexts)


def every_copy(net):
    named = net._collect_params_with_prefix()
    return {(name, i): numpy(data) for name in named for i, data in enumerate(named[name].list_data())}


def poisoned_batch():
    x = np.ones((8, 6))
    x[-1, 0] = np.nan
    return array(x)


@pytest.mark.parametrize("contexts", [None, TWO_CONTEXTS])
@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_nan_batch_leaves_the_running_statistics(contexts, steps_before, mode, hybrid):
    net = normalized_network(contexts, hybrid)
    trainer = ManifoldTrainer(net.collect_params(), "adam")
    train(net, trainer, steps_before)
    before = every_copy(net)
    for _ in range(2):
        backward(net, poisoned_batch())
        with pytest.raises(FloatingPointError, match="skip"):
            trainer.step(8)
        assert_same_weights(every_copy(net), before)


def refuse(trainer):
    with pytest.raises(FloatingPointError, match="skip"):
        trainer.step(8)


def trainable(net):
    return [param for param in net.collect_params().values() if param.grad_req != "null"]


@pytest.mark.parametrize("options", [{"active": False}, {}, {"static_alloc": True, "static_shape": True}])
@pytest.mark.parametrize("grad_req", ["write", "add"])
def test_statistics_that_the_trainer_was_not_given_are_put_back(options, grad_req, mode):
    net = normalized_network(None, False)
    net.hybridize(**options)
    net.collect_params().setattr("grad_req", grad_req)
    trainer = mx.gluon.Trainer(trainable(net), "sgd")
    train(net, trainer, 2)
    before = every_copy(net)
    if grad_req == "add":
        backward(net, normal(8, 6))
    backward(net, poisoned_batch())
    backward(net, poisoned_batch())
    refuse(trainer)
    assert_same_weights(every_copy(net), before)


@pytest.mark.parametrize("after", ["a step", "a pass with no step"])
def test_a_refusal_does_not_undo_statistics_written_in_place(after, hybrid):
    net = normalized_network(None, hybrid)
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
    train(net, trainer, 1)
    if after == "a pass with no step":
        backward(net, normal(8, 6))
    net[1].running_mean.data()[:] = 5
    backward(net, poisoned_batch())
    refuse(trainer)
    assert_close(net[1].running_mean, [5] * 4, 0)


def test_a_refusal_mends_a_backbone_that_is_called_apart_and_leaves_other_networks():
    backbone, head, other = ready(nn.BatchNorm(in_channels=6)), network(), normalized_network(None, False)
    trainer, other_trainer = (mx.gluon.Trainer(trainable(net), "sgd") for net in (head, other))
    with mx.autograd.record():
        loss = head(backbone(poisoned_batch()))
    loss.backward()
    train(other, other_trainer, 2)
    others_weights = snapshot(other)
    refuse(trainer)
    assert_close(backbone.running_var, np.ones(6), 0)
    assert_same_weights(snapshot(other), others_weights)


def test_a_nan_first_batch_leaves_deferred_statistics_finite(hybrid):
    net = ready(sequential(ManifoldDense(4, manifold_class=Stiefel), nn.BatchNorm()), hybrid)
    trainer = ManifoldTrainer(net.collect_params(), "sgd")
    backward(net, poisoned_batch())
    with pytest.raises(FloatingPointError):
        trainer.step(8)
    assert_close(net[1].running_mean, np.zeros(4), 0)
    assert_close(net[1].running_var, np.ones(4), 0)


def test_a_nan_batch_does_not_undo_a_checkpoint_loaded_before_it(tmp_path):
    net = normalized_network(None, False)
    trainer = ManifoldTrainer(net.collect_params(), "sgd")
    train(net, trainer, 1)
    net.save_parameters(str(tmp_path / "net"))
    saved = snapshot(net)
    train(net, trainer)
    net.load_parameters(str(tmp_path / "net"))
    backward(net, poisoned_batch())
    with pytest.raises(FloatingPointError):
        trainer.step(8)
    assert_same_weights(snapshot(net), saved)


def test_a_nan_batch_leaves_the_residual_of_gradient_compression():
    nets, compression = [network(TWO_CONTEXTS), network(TWO_CONTEXTS)], {"type": "2bit", "threshold": 0.5}
    trainers = [ManifoldTrainer(net.collect_params(), "sgd", None, "device", compression) for net in nets]
    for net, trainer in zip(nets, trainers):
        train(net, trainer)
    backward(nets[0], poisoned_batch())
    with pytest.raises(FloatingPointError):
        trainers[0].step(8)
    for net, trainer in zip(nets, trainers):
        train(net, trainer)
    assert_same_weights(*map(snapshot, nets))


def test_a_split_step_refuses_a_nan_batch_too():
    net = network(TWO_CONTEXTS)
    trainer, before = ManifoldTrainer(net.collect_params(), "sgd"), snapshot(net)
    backward(net, poisoned_batch())
    with pytest.raises(FloatingPointError):
        trainer.allreduce_grads()
        trainer.update(8)
    assert_same_weights(snapshot(net), before)


def test_an_overflow_lowers_the_loss_scale_and_training_goes_on(monkeypatch):
    from mxnet.contrib.amp import amp

    # amp.init() would change every operator for the rest of the process.
    monkeypatch.setattr(amp, "_amp_initialized", True)
    monkeypatch.setattr(amp, "_amp_loss_scale_initialized", True)
    net, scales, moved = network(), [], []
    trainer = ManifoldTrainer(net.collect_params(), "sgd", {"learning_rate": 1})
    amp.init_trainer(trainer)
    for factor in 1, 1e36, 1, 1:
        before = numpy(net[0].weight)
        with mx.autograd.record(), amp.scale_loss(factor * (net(normal(8, 6)) - 1) ** 2, trainer) as loss:
            loss.backward()
        trainer.step(8)
        scales.append(trainer._amp_loss_scaler.loss_scale)
        moved.append(np.any(numpy(net[0].weight) != before))
    assert moved == [True, False, True, True]
    assert scales[-1] == scales[0] / 2
    assert violation(net[0].weight) <= 1e-3


@pytest.mark.parametrize("cls", [Symmetric, SkewSymmetric])
def test_an_overflowing_step_stores_nothing(cls):
    block = Holder(cls, (3, 3), {})
    trainer = ManifoldTrainer(block.collect_params(), "sgd", {"learning_rate": 1e30})
    before, direction = numpy(block.weight), normal(3, 3) * 1e12
    with pytest.raises(FloatingPointError, match=block.weight.name):
        descend(block, trainer, lambda weight: weight * direction)
    assert_close(block.weight, before, 0)


def test_a_diverging_symmetric_weight_stays_finite():
    block = Holder(Symmetric, (3, 3), {})
    trainer = ManifoldTrainer(block.collect_params(), "sgd", {"learning_rate": 10})
    with pytest.raises(FloatingPointError, match=block.weight.name):
        for _ in range(60):
            descend(block, trainer, lambda weight: weight**2)
    assert np.isfinite(numpy(block.weight)).all()


@pytest.mark.parametrize("name", ["0.weight", "0.bias", "1.weight"])
def test_a_weight_that_is_not_finite_is_not_blamed_on_the_batch(name):
    net = network()
    trainer, param = ManifoldTrainer(net.collect_params(), "sgd"), net._collect_params_with_prefix()[name]
    train(net, trainer, 1)
    param.data()[0] = np.nan
    with pytest.raises((FloatingPointError, InfeasibleWeightError), match=param.name) as caught:
        train(net, trainer, 1)
    assert "can skip" not in str(caught.value)


class Interrupted(mx.optimizer.SGD):
    """Stops in the middle of the parameters."""

    error = None

    def update_multi_precision(self, index, weight, grad, state):
        super().update_multi_precision(index, weight, grad, state)
        if self.error and np.max(index) >= 2:
            raise self.error


def three_layers(contexts=None):
    classes = Stiefel, Oblique, Sphere
    layers = [ManifoldDense(6, "tanh", in_units=6, manifold_class=cls) for cls in classes]
    return ready(sequential(*layers), ctx=contexts), classes


def assert_feasible_and_near(net, classes, before):
    for layer, cls, old in zip(net, classes, before):
        assert violation(layer.weight, cls) <= 1e-3
        assert np.linalg.norm(numpy(layer.weight) - old) <= 0.06 * np.linalg.norm(old)
        for other in layer.weight.list_data():
            assert_close(other, layer.weight, 0)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("contexts", [None, TWO_CONTEXTS])
def test_an_exception_in_the_optimizer_leaves_the_weights_feasible(error, contexts):
    (net, classes), optimizer = three_layers(contexts), Interrupted(learning_rate=1e4)
    optimizer.aggregate_num, optimizer.error = 1, error
    trainer, before = ManifoldTrainer(net.collect_params(), optimizer), [numpy(x.weight) for x in net]
    with pytest.raises(error):
        train(net, trainer, 1)
    assert_feasible_and_near(net, classes, before)
    optimizer.error = None
    train(net, trainer, 1)


def test_an_interrupt_at_any_wait_leaves_the_weights_feasible(monkeypatch):
    """A stop button takes effect when Python next runs, which is mostly after waiting for the engine."""
    read, remaining = mx.nd.NDArray.wait_to_read, [-1]

    def interruptible(self):
        remaining[0] -= 1
        if remaining[0] == 0:
            raise KeyboardInterrupt
        return read(self)

    monkeypatch.setattr(mx.nd.NDArray, "wait_to_read", interruptible)
    net, classes = three_layers()
    trainer = ManifoldTrainer(net.collect_params(), "sgd", {"learning_rate": 1e4})
    train(net, trainer, 1)
    for wait in range(1, 100):
        before = [numpy(layer.weight) for layer in net]
        backward(net, normal(8, 6))
        remaining[0] = wait
        try:
            trainer.step(8)
            break
        except KeyboardInterrupt:
            assert_feasible_and_near(net, classes, before)
    assert wait > 1
