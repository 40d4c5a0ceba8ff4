"""Muon against its formulas in NumPy, and through a trainer's whole life."""

import pickle

import gluon_cdopt as gc
from gluon_cdopt import manifolds, transfers
from tests.support import array, assert_close, assert_same_weights, normal, numpy, ready, sequential, snapshot

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

ONE_CONTEXT = (mx.cpu(),)


def orthogonalized(matrices):
    """The quintic, applied to singular values from an SVD."""
    left, values, right = np.linalg.svd(matrices, full_matrices=False)
    values = values / np.linalg.norm(values, axis=-1, keepdims=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values[..., None, :]) @ right


def first_step(param, gradient, **options):
    """How far one update moves zeros, with nothing but the optimizer acting."""
    weight = array(np.zeros(param.shape), param.dtype)
    optimizer = gc.Muon(learning_rate=1, param_dict={0: param}, **options)
    mx.optimizer.get_updater(optimizer)(0, array(gradient, param.dtype), weight)
    return -numpy(weight)


def fit(net, trainer, batches, contexts=ONE_CONTEXT):
    for batch in batches:
        with mx.autograd.record():
            parts = zip(np.split(batch, len(contexts)), contexts)
            losses = [(net(array(part, ctx=ctx)) - 1) ** 2 for part, ctx in parts]
        mx.autograd.backward(losses)
        trainer.step(len(batch))


@pytest.mark.parametrize("shape", [(5, 8), (8, 5), (6, 2, 3, 3), (140, 150), (150, 140)])
def test_steps_follow_the_formula(shape, mode, dtype):
    param = mx.gluon.Parameter("weight", shape=shape, dtype=dtype, lr_mult=0.5, wd_mult=2)
    schedule = mx.lr_scheduler.FactorScheduler(1, 0.5, base_lr=0.2)
    options = {"wd": 0.1, "clip_gradient": 0.3, "rescale_grad": 0.25, "momentum": 0.8}
    optimizer = mx.optimizer.create("muon", lr_scheduler=schedule, param_dict={0: param}, **options)
    update, weight = mx.optimizer.get_updater(optimizer), normal(*shape, dtype=dtype)
    expected, average = numpy(weight), 0
    for rate in 0.1, 0.05, 0.025:
        gradient = normal(*shape, dtype=dtype)
        update(0, gradient, weight)
        clipped = np.clip(numpy(gradient) / 4, -0.3, 0.3).reshape(shape[0], -1)
        average = 0.8 * average + clipped
        expected -= rate * (0.2 * expected + orthogonalized(0.8 * average + clipped).reshape(shape))
        assert_close(weight, expected, 1e-5 if dtype == "float32" else 1e-7)  # MXNet's rates are float32.


def test_each_gate_and_each_member_of_a_batch_is_a_matrix(mode):
    cell = ready(gc.ManifoldLSTMCell(3, input_size=2, manifold_class=manifolds.Stiefel))
    keywords = {"manifold_class": manifolds.Stiefel, "weight_var_transfer": transfers.identity}
    bilinear = ready(gc.ManifoldBilinear(3, 3, 4, **keywords))
    for param in cell.h2h_weight, bilinear.weight:
        gradient = np.random.standard_normal((4, 3, 3)) * np.reshape([1, 1e-3, 50, 1], (4, 1, 1))
        step = first_step(param, gradient.reshape(param.shape))
        assert_close(step.reshape(4, 3, 3), orthogonalized(gradient), 1e-4)


def test_a_transposed_convolution_has_a_row_for_each_output():
    layer = ready(gc.ManifoldConv1DTranspose(4, 3, in_channels=2, manifold_class=manifolds.Stiefel))
    gradient = np.random.standard_normal((2, 4, 3))
    step = first_step(layer.weight, gradient)
    assert_close(
        step.swapaxes(0, 1).reshape(4, 6), orthogonalized(gradient.swapaxes(0, 1).reshape(4, 6)), 1e-4
    )


@pytest.mark.parametrize("is_constrained", [False, True])
@pytest.mark.parametrize("momentum", [0.9, 0.999])
def test_a_matrix_with_no_gradient_is_at_rest_and_wakes_for_a_tiny_one(is_constrained, momentum):
    layer = ready(nn.Dense(4, in_units=6, use_bias=False))
    if is_constrained:
        gc.constrain(layer, "weight", manifolds.Stiefel)
    trainer = mx.gluon.Trainer(layer.collect_params(), "muon", {"momentum": momentum})

    def move(size):
        before = numpy(layer.weight)
        with mx.autograd.record():
            loss = layer(array(np.eye(6))) * array(size * np.random.standard_normal((6, 4)))
        loss.backward()
        trainer.step(1)
        return np.linalg.norm(numpy(layer.weight) - before, 2)

    assert move(1e-30) > 0.01
    assert move(1) > 0.01
    assert [move(0), move(0)] == [0, 0]
    assert move(1e-30) > 0.01


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_the_size_of_a_gradient_does_not_matter(size):
    gradient, param = np.random.standard_normal((4, 6)), mx.gluon.Parameter("weight", shape=(4, 6))
    assert_close(
        first_step(param, size * gradient, clip_gradient=-1), bool(size) * orthogonalized(gradient), 1e-4
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Dense(4, in_units=3).bias,
        lambda: nn.Dense(1, in_units=3).weight,
        lambda: nn.Embedding(5, 3).weight,
        lambda: nn.Embedding(5, 3, prefix="word_emb_").weight,
        lambda: nn.Embedding(5, 3, prefix="users_", sparse_grad=True).weight,
        lambda: gc.ManifoldEmbedding(5, 3, manifold_class=manifolds.Oblique).weight,
        lambda: gc.ManifoldDense(5, in_units=3, manifold_class=manifolds.Simplex).weight,
    ],
)
def test_vectors_and_tables_take_adams_step(build, mode):
    param = build()
    weights = [array(np.ones(param.shape)) for _ in range(2)]
    optimizers = gc.Muon(0.5, adam_ratio=0.2, param_dict={0: param}), mx.optimizer.Adam(0.1)
    updaters = list(map(mx.optimizer.get_updater, optimizers))
    for _ in range(3):
        gradient = normal(*param.shape)
        for update, weight in zip(updaters, weights):
            update(0, gradient, weight)
    assert_close(*weights, 1e-6)


def test_a_table_can_be_named_and_a_layer_inside_an_embedder_is_none():
    gradient, param = (
        np.random.standard_normal((4, 6)),
        mx.gluon.Parameter("embed_dense0_weight", shape=(4, 6)),
    )
    assert_close(first_step(param, gradient), orthogonalized(gradient), 1e-4)
    assert_close(first_step(param, gradient, tables="dense0", adam_ratio=1), np.sign(gradient), 1e-3)


def test_a_sparse_step_moves_and_decays_only_its_rows():
    table = ready(nn.Embedding(5, 3, sparse_grad=True))
    before, trainer = numpy(table.weight), mx.gluon.Trainer(table.collect_params(), "muon", {"wd": 50})
    fit(table, trainer, [np.array([1, 3])])
    before[[1, 3]] = before[[1, 3]] * (1 - 0.002 * 50) + 0.002
    assert_close(table.weight, before, 1e-6)


@pytest.mark.parametrize("multi_precision", [False, True])
@pytest.mark.filterwarnings("ignore:Accumulating with float16")
def test_half_precision(multi_precision):
    gradient, param = (
        np.random.standard_normal((4, 6)),
        mx.gluon.Parameter("w", shape=(4, 6), dtype="float16"),
    )
    assert_close(first_step(param, gradient, multi_precision=multi_precision), orthogonalized(gradient), 1e-2)


def network(manifold_class, contexts=ONE_CONTEXT):
    mx.random.seed(0)
    first = gc.ManifoldDense(5, "tanh", in_units=6, manifold_class=manifold_class, prefix="first_")
    return ready(sequential(first, nn.Dense(3, in_units=5, prefix="second_")), ctx=list(contexts))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("manifold_class", [manifolds.Euclidean, manifolds.Stiefel])
def test_a_run_resumes_on_any_number_of_contexts(manifold_class, count, mode, tmp_path):
    """With no constraint and two contexts, the kvstore does the update."""
    trainer_class = mx.gluon.Trainer if manifold_class is manifolds.Euclidean else gc.ManifoldTrainer
    batches, contexts = np.random.standard_normal((6, 16, 6)), [mx.cpu(i) for i in range(count)]
    weights, states = str(tmp_path / "weights"), str(tmp_path / "states")
    first = network(manifold_class, contexts)
    first.save_parameters(weights)
    whole = network(manifold_class)
    whole.load_parameters(weights)
    fit(whole, trainer_class(whole.collect_params(), "muon"), batches)
    trainer = trainer_class(first.collect_params(), "muon")
    fit(first, trainer, batches[:3], contexts)
    first.save_parameters(weights)
    trainer.save_states(states)
    second = network(manifold_class, contexts)
    second.load_parameters(weights, ctx=contexts)
    trainer = trainer_class(second.collect_params(), "muon")
    trainer.load_states(states)
    fit(second, trainer, batches[3:], contexts)
    assert_same_weights(snapshot(second), snapshot(whole), 1e-4 * (count - 1))


def test_a_kvstore_updates_by_shape_and_key_where_there_are_no_parameters():
    store, gradient = mx.kv.create("local"), np.random.standard_normal((4, 6))
    store.set_optimizer(pickle.loads(pickle.dumps(gc.Muon(1, adam_ratio=1))))
    for key, expected in (
        ("dense0_weight", orthogonalized(gradient)),
        ("embedding0_weight", np.sign(gradient)),
    ):
        store.init(key, weight := mx.nd.zeros((4, 6)))
        store.pushpull(key, array(gradient), out=weight)
        assert_close(-weight, expected, 1e-3)


def test_it_is_not_sent_to_servers():
    with pytest.raises(ValueError, match="flat pieces.*ManifoldTrainer"):
        pickle.dumps(gc.Muon(), 0)


@pytest.mark.parametrize(
    "options",
    [{"learning_rate": -1}, {"momentum": 1}, {"beta2": "high"}, {"adam_ratio": -1}, {"tables": "*"}],
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        gc.Muon(**options)
