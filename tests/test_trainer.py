"""ManifoldTrainer in one process."""

from gluon_cdopt import InfeasibleWeightError, ManifoldDense, ManifoldTrainer, constrain, transfers
from gluon_cdopt._kernels import MAX_COLUMNS_WITHOUT_PROBES
from gluon_cdopt.manifolds import Oblique, SpecialOrthogonal, Sphere, Stiefel
from tests.manifolds.cases import CASES, over
from tests.oracles import effective_rows, formulas
from tests.support import array, assert_close, assert_same_weights, normal, numpy, ready, sequential, snapshot

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import Trainer, nn

OPTIMIZERS = sorted(set(mx.optimizer.Optimizer.opt_registry) - {"test", "groupadagrad"})
TWO_CONTEXTS = [mx.cpu(0), mx.cpu(1)]


class Holder(nn.Block):
    def __init__(self, cls, shape, args, dtype="float32"):
        super().__init__()
        self.weight = self.params.get("weight", shape=shape, dtype=dtype)
        constrain(self, "weight", cls, weight_var_transfer=transfers.identity, manifold_args=args)
        self.initialize()

    def forward(self, direction):
        return self.weight.data() * direction


def network(ctx=None, cls=Stiefel):
    mx.random.seed(1)
    return ready(
        sequential(ManifoldDense(4, "tanh", in_units=6, manifold_class=cls), nn.Dense(2, in_units=4)), ctx=ctx
    )


def backward(net, x):
    contexts = next(iter(net.collect_params().values())).list_ctx()
    with mx.autograd.record():
        losses = [(net(shard) - 1) ** 2 for shard in mx.gluon.utils.split_and_load(x, contexts)]
    mx.autograd.backward(losses)


def train(net, trainer, steps=4):
    for x in np.random.RandomState(0).standard_normal((steps, 8, 6)):
        backward(net, array(x))
        trainer.step(8)


def violation(weight, cls=Stiefel):
    W = effective_rows(cls, numpy(weight))
    return np.linalg.norm(formulas(cls).C(W.T if cls is Stiefel and len(W) <= W.shape[1] else W))


PROBED = MAX_COLUMNS_WITHOUT_PROBES + 2
LARGE = [
    (Stiefel, (100, 80), {}),
    (Stiefel, (PROBED + 20, PROBED), {}),
    (Stiefel, (2, PROBED, PROBED), {}),
    (SpecialOrthogonal, (PROBED, PROBED), {}),
]


@over(CASES + LARGE)
@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 1e-3), ("sgd", 1e3), ("adam", 0.01), ("adam", 1)])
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
        net, schedule = network(), mx.lr_scheduler.FactorScheduler(step=2, factor=0.5)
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
    ours, stock = network(), network()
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


def test_a_frozen_weight_stays_put_even_off_its_manifold():
    net = network()
    net[0].weight.grad_req = "null"
    net[0].weight.set_data(net[0].weight.data() * 1.2)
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
def test_a_hopeless_start_is_refused_by_name(value):
    net = network()
    net[0].weight.set_data(array(np.full((4, 6), value)))
    with pytest.raises(InfeasibleWeightError, match=net[0].weight.name):
        ManifoldTrainer(net.collect_params(), "sgd")


@pytest.mark.parametrize("poison", [np.nan, np.inf])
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


@pytest.mark.parametrize("width", [6, 65536])
def test_a_huge_finite_gradient_is_told_from_infinity(width):
    layer = ready(ManifoldDense(4, in_units=width, manifold_class=Stiefel))
    trainer = ManifoldTrainer(layer.collect_params(), "sgd")
    backward(layer, normal(8, width))
    layer.weight.grad()[:] = 1e30
    trainer.step(8)
    assert_close(numpy(layer.weight) @ numpy(layer.weight).T, np.eye(4), 0.03)
    backward(layer, normal(8, width))
    layer.weight.grad()[3, width - 1] = -np.inf
    with pytest.raises(FloatingPointError, match=layer.weight.name):
        trainer.step(8)


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "nadam"])
@pytest.mark.parametrize("kvstore", ["device", "local"])
def test_two_contexts_equal_one(optimizer, kvstore, mode):
    one, two = network(), network(TWO_CONTEXTS)
    for net in one, two:
        train(net, ManifoldTrainer(net.collect_params(), optimizer, {"learning_rate": 0.3}, kvstore))
    assert_same_weights(snapshot(two), snapshot(one), 1e-5)
    for param in two.collect_params().values():
        assert_close(*param.list_data(), 0)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"update_on_kvstore": True}, "would be lost"),
        ({"kvstore": "dist_async"}, "would be lost"),
        ({"kvstore": None}, "would not sum"),
        ({"tolerance": 0}, "tolerance"),
        ({"max_step": float("nan")}, "max_step"),
    ],
)
def test_refused_settings(keywords, cause):
    with pytest.raises(ValueError, match=cause):
        ManifoldTrainer(network(TWO_CONTEXTS).collect_params(), "sgd", **keywords)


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


@pytest.mark.skipif(not mx.context.num_gpus(), reason="needs a GPU")
def test_a_gpu_trains_like_the_cpu():
    nets = network(), network(mx.gpu())
    for net in nets:
        train(net, ManifoldTrainer(net.collect_params(), "sgd", {"learning_rate": 0.3}))
    assert_same_weights(*map(snapshot, nets), 1e-4)
