"""What a step of ManifoldTrainer does to the weights."""

from gluon_cdopt import (
    InfeasibleWeightError,
    ManifoldDense,
    ManifoldEmbedding,
    ManifoldLSTMCell,
    ManifoldTrainer,
    _host,
    effective_weight,
)
from gluon_cdopt.manifolds import (
    Hyperbolic,
    Lorentz,
    Oblique,
    Simplex,
    SpecialOrthogonal,
    Sphere,
    Stiefel,
    Symmetric,
    SymplecticStiefel,
)
from tests.manifolds.cases import CASES, over
from tests.oracles import effective_rows, formulas
from tests.support import (
    array,
    assert_close,
    assert_same_weights,
    manifold_warnings,
    needs_a_gpu,
    normal,
    numpy,
    ready,
    snapshot,
)
from tests.training.support import (
    OPTIMIZERS,
    PROBED,
    Holder,
    backward,
    descend,
    network,
    train,
    violation,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import Trainer

LARGE = [
    (Stiefel, (100, 80), {}),
    (Stiefel, (PROBED + 20, PROBED), {}),
    (Stiefel, (2, PROBED, PROBED), {}),
    (SpecialOrthogonal, (PROBED, PROBED), {}),
]


@over(CASES + LARGE)
@pytest.mark.filterwarnings("ignore:.*rounding alone .* on FixedRank")  # This loss takes it to a norm of 1e4.
@pytest.mark.parametrize(
    ("optimizer", "rate", "dtype"),
    [("sgd", 1e-3, "float32"), ("sgd", 1e3, "float32"), ("adam", 0.01, "float32"), ("adam", 1, "float64")],
)
def test_every_manifold_is_feasible_after_every_step(cls, shape, args, optimizer, rate, dtype):
    block, (C, A) = Holder(cls, shape, args, dtype), formulas(cls, **args)
    start, tolerance = numpy(block.weight), 1e-3 if dtype == "float32" else 1e-8
    trainer = ManifoldTrainer(block.collect_params(), optimizer, {"learning_rate": rate}, tolerance=tolerance)
    direction = normal(*shape, dtype=dtype)
    for _ in range(12):
        with mx.autograd.record():
            loss = block(direction)
        loss.backward()
        trainer.step(1)
        assert np.linalg.norm(C(A(numpy(block.weight)))) <= tolerance
    assert np.vdot(numpy(direction), A(numpy(block.weight)) - start) < 0


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_updates_free_parameters_as_stock_gluon_does(optimizer, mode):
    def run(trainer_class):
        net, schedule = (
            network(restore=trainer_class is not Trainer),
            mx.lr_scheduler.FactorScheduler(step=2, factor=0.5),
        )
        options = {"learning_rate": 0.3, "wd": 0.01, "clip_gradient": 0.7, "lr_scheduler": schedule}
        trainer = trainer_class(net.collect_params(), optimizer, options)
        mx.random.seed(2)
        for gradients in np.random.RandomState(0).standard_normal((5, 24)):
            backward(net, normal(2, 6))
            for param in net.collect_params().values():
                param.grad()[:] = array(np.resize(gradients, param.shape))
            trainer.step(2)
            assert trainer_class is Trainer or violation(net[0].weight) <= 1e-3
        return {name: values for name, values in snapshot(net).items() if name != "0.weight"}

    try:
        expected = run(Trainer)
    except (TypeError, AttributeError, mx.MXNetError):
        if mode == "nd":
            raise
        pytest.skip("stock Gluon cannot run this optimizer after npx.set_np()")
    assert_same_weights(run(ManifoldTrainer), expected)


def test_a_small_step_is_the_optimizers_own():
    ours, stock = network(), network(restore=False)
    train(ours, ManifoldTrainer(ours.collect_params(), "sgd", {"learning_rate": 0.01}))
    train(stock, Trainer(stock.collect_params(), "sgd", {"learning_rate": 0.01}))
    assert_same_weights(snapshot(ours), snapshot(stock))


@pytest.mark.parametrize(("cls", "axis"), [(Sphere, None), (Oblique, 1), (Stiefel, None)])
def test_a_long_step_is_capped(cls, axis):
    net = network(cls=cls)
    before = numpy(net[0].weight)
    train(net, ManifoldTrainer(net.collect_params(), "sgd", {"learning_rate": 1e6}, max_step=0.02), steps=1)
    moved = np.linalg.norm(numpy(net[0].weight) - before, axis=axis) / np.linalg.norm(before, axis=axis)
    assert moved == pytest.approx(0.02, rel=0.01)


@pytest.mark.parametrize("cls", [Sphere, Stiefel])
@pytest.mark.parametrize("length", [0.04, 0.06, 0.2])
def test_a_large_weight_is_capped_only_when_its_step_is_long(cls, length):
    block = Holder(cls, (20_000, 4), {})
    before, direction = numpy(block.weight), normal(*block.weight.shape)
    rate = length * np.linalg.norm(before) / np.linalg.norm(numpy(direction))
    descend(block, ManifoldTrainer(block.collect_params(), "sgd", {"learning_rate": rate}), direction.__mul__)
    moved = np.linalg.norm(numpy(block.weight) - before) / np.linalg.norm(before)
    assert moved == pytest.approx(min(length, 0.05), rel=0.02)


def test_each_row_of_a_long_table_is_capped_and_restored_by_itself():
    rows = 90_000
    block = Holder(Oblique, (rows, 24), {})
    before, step = numpy(block.weight), numpy(normal(rows, 24))
    step -= before * (before * step).sum(axis=1, keepdims=True)
    step *= np.resize([0.01, 0.1, 0.3, 1, 10], (rows, 1)) / np.linalg.norm(step, axis=1, keepdims=True)
    trainer = ManifoldTrainer(block.collect_params(), "sgd", {"learning_rate": 1}, max_step=0.2)
    descend(block, trainer, array(-step).__mul__)
    end = before + step * np.minimum(1, 0.2 / np.linalg.norm(step, axis=1, keepdims=True))
    assert_close(block.weight, end / np.linalg.norm(end, axis=1, keepdims=True))


@pytest.mark.parametrize("cls", [Sphere, Oblique, Stiefel])
def test_the_tolerance_bounds_all_the_gates_together(cls):
    cell, (C, A) = ready(ManifoldLSTMCell(3, input_size=2, manifold_class=cls)), formulas(cls)
    start = numpy(cell.h2h_weight)
    for excess in np.geomspace(0.005, 0.05, 30):
        cell.h2h_weight.set_data(array(start * (1 + excess)))
        effective_weight(cell.h2h_weight)
        assert np.linalg.norm([C(A(gate)) for gate in np.split(numpy(cell.h2h_weight), 4)]) <= 1e-3


def test_a_symmetric_weight_is_not_capped():
    block, direction = Holder(Symmetric, (3, 3), {}), np.diag([1.0, 2, 3])
    before = numpy(block.weight)
    descend(
        block, ManifoldTrainer(block.collect_params(), "sgd", {"learning_rate": 10}), array(direction).__mul__
    )
    assert_close(block.weight, before - 10 * direction)


def test_restoring_stays_near_the_step():
    block, target = Holder(SymplecticStiefel, (4, 4), {}), array(np.diag([6, 6, 1 / 6, 1 / 6]))
    trainer = ManifoldTrainer(block.collect_params(), "sgd", {"learning_rate": 0.01})
    path = [numpy(block.weight)]
    for _ in range(70):
        descend(block, trainer, lambda weight: (weight - target) ** 2)
        path.append(numpy(block.weight))
    moves = np.linalg.norm(np.diff(path, axis=0), axis=(1, 2)) / np.linalg.norm(path[:-1], axis=(1, 2))
    assert moves.max() <= 3 * 0.05
    assert np.linalg.norm(path[-1] - numpy(target)) < 0.5 * np.linalg.norm(path[0] - numpy(target))


def test_a_weight_that_rounding_holds_back_is_named():
    B = np.diag([1, -1, -1])
    block, (C, A) = Holder(Hyperbolic, (3, 1), {"B": B}), formulas(Hyperbolic, B=B)
    block.weight.set_data(array([[np.cosh(5)], [np.sinh(5)], [0]]))
    trainer, path = ManifoldTrainer(block.collect_params(), "sgd", {"learning_rate": 0.1}), []
    with manifold_warnings() as caught:
        for _ in range(30):
            descend(block, trainer, lambda weight: -weight[0])
            path.append(numpy(block.weight))
            assert np.linalg.norm(C(A(path[-1]))) <= 1e-3
    (message,) = caught
    assert block.weight.name in message and "float64" in message


def test_weights_of_one_shape_train_together_as_they_would_alone():
    def run(groups):
        mx.random.seed(1)
        blocks = [Holder(cls, (6, 3), {}) for cls in (Stiefel, Oblique, Sphere) for _ in range(5)]
        for group in groups(list(enumerate(blocks))):
            trainer = ManifoldTrainer([block.weight for _, block in group], "sgd", {"momentum": 0.9})
            for step in range(6):
                for index, block in group:  # Some steps are capped, and some too short to need restoring.
                    direction = np.random.RandomState(10 * index + step).standard_normal((6, 3))
                    with mx.autograd.record():
                        loss = block(array(direction * 10.0 ** (2 - index % 5)))
                    loss.backward()
                trainer.step(1)
        return [numpy(block(1)) for block in blocks]

    assert_close(run(lambda blocks: [blocks]), run(lambda blocks: [[block] for block in blocks]), 2e-3)


def test_accumulation_and_a_split_step_equal_one_step_on_the_joined_batch(mode):
    whole, parts, x = network(), network(), normal(8, 6)
    backward(whole, x)
    ManifoldTrainer(whole.collect_params(), "sgd", {"learning_rate": 30}).step(8)
    parts.collect_params().setattr("grad_req", "add")
    trainer = ManifoldTrainer(parts.collect_params(), "sgd", {"learning_rate": 30})
    backward(parts, x[:3]), backward(parts, x[3:])
    trainer.allreduce_grads()
    trainer.update(8)
    assert_same_weights(snapshot(parts), snapshot(whole), 1e-5)


def test_a_frozen_weight_stays_put():
    net = network()
    net[0].weight.grad_req = "null"
    before = numpy(net[0].weight)
    train(net, ManifoldTrainer(net.collect_params(), "adam", {"wd": 0.1}))
    assert_close(net[0].weight, before, 0)


def test_stale_gradients_are_refused_or_ignored_as_in_stock_gluon():
    net, unused = network(), network()
    trainer = ManifoldTrainer([*net.collect_params().values(), *unused.collect_params().values()], "sgd")
    before = snapshot(unused)
    backward(net, normal(8, 6))
    with pytest.raises(UserWarning, match="has not been updated by backward"):
        trainer.step(8)
    backward(net, normal(8, 6))
    trainer.step(8, ignore_stale_grad=True)
    assert_same_weights(snapshot(unused), before)


@pytest.mark.parametrize("scale", [1e-4, 0.5, np.sqrt(3), 2, 1e4])
@pytest.mark.parametrize(("cls", "units"), [(Sphere, 4), (Oblique, 4), (Stiefel, 4), (Stiefel, PROBED)])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_far_start_is_repaired(scale, cls, units, when, processor):
    layer = ready(ManifoldDense(units, in_units=PROBED + 10, manifold_class=cls))
    start, make = (
        numpy(layer.weight),
        lambda: ManifoldTrainer(layer.collect_params(), "sgd", {"learning_rate": 0}),
    )
    trainer = make() if when == "after" else None
    layer.weight.set_data(array(start * scale))
    trainer = trainer or make()
    backward(layer, normal(2, PROBED + 10))
    trainer.step(2)
    assert violation(layer.weight, cls) <= 1e-3
    assert_close(effective_rows(cls, numpy(layer.weight)), start, 1e-3)


@pytest.mark.parametrize("value", [0, 1, np.nan])
def test_a_hopeless_value_written_before_a_step_is_refused_by_name(value):
    net = network()
    trainer = ManifoldTrainer(net.collect_params(), "sgd")
    backward(net, normal(8, 6))
    net[0].weight.data()[:] = value
    with pytest.raises(InfeasibleWeightError, match=net[0].weight.name):
        trainer.step(8)


@pytest.mark.parametrize("keywords", [{"tolerance": 0}, {"max_step": float("nan")}])
def test_refused_settings(keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        ManifoldTrainer(network().collect_params(), "sgd", **keywords)


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adagrad", "adamax", "nadam", "adadelta"])
def test_a_negative_clip_means_none(optimizer):
    nets = network(), network()
    for net, options in zip(nets, ({}, {"clip_gradient": -1})):
        train(net, Trainer(net.collect_params(), optimizer, options))
    assert_same_weights(*map(snapshot, nets))


def test_adamax_leaves_unused_rows_where_they_are():
    block = Holder(Oblique, (4, 3), {})
    before, trainer = numpy(block.weight), Trainer(block.collect_params(), "adamax")
    for _ in range(3):
        descend(block, trainer, lambda weight: weight[0, 0])
    assert_close(numpy(block.weight)[1:], before[1:], 1e-7)
    assert numpy(block.weight)[0, 0] < before[0, 0]


@pytest.mark.parametrize("cls", [Stiefel, Oblique, Simplex, Lorentz])
@pytest.mark.parametrize("sparse", [False, True])
def test_arrays_that_must_be_copied_to_the_host_train_alike(cls, sparse, monkeypatch):
    def run():
        mx.random.seed(0)
        table = ready(ManifoldEmbedding(6, 4, manifold_class=cls, sparse_grad=sparse))
        trainer = Trainer(table.collect_params(), "adam", {"learning_rate": 0.1, "wd": 0.1})
        for row in range(4):
            with mx.autograd.record():
                loss = table(array([row, 5])) * array([1, -2, 3, 0.5])
            loss.backward()
            trainer.step(2)
        return numpy(table.weight)

    expected = run()
    monkeypatch.setattr(_host, "is_on_host", lambda array: False)
    assert_close(run(), expected, 0)


def test_training_takes_nothing_from_the_random_streams():
    layer, x = (
        ready(ManifoldDense(PROBED, in_units=PROBED + 10, manifold_class=Stiefel)),
        normal(8, PROBED + 10),
    )
    mx.random.seed(3), np.random.seed(3)
    backward(layer, x)
    ManifoldTrainer(layer.collect_params(), "adam", {"learning_rate": 0.1}).step(8)
    drawn = mx.nd.random.uniform().asscalar(), np.random.rand()
    mx.random.seed(3), np.random.seed(3)
    assert drawn == (mx.nd.random.uniform().asscalar(), np.random.rand())


@needs_a_gpu
def test_a_gpu_trains_like_the_cpu():
    nets = network(), network(mx.gpu())
    for net in nets:
        train(net, ManifoldTrainer(net.collect_params(), "sgd", {"learning_rate": 0.3}))
    assert_same_weights(*map(snapshot, nets), 1e-4)
