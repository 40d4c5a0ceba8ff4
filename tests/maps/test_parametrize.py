"""Weights that read as a function: on every kind of layer, and through a network's life."""

import copy
import pickle

import gluon_cdopt as gc
from gluon_cdopt import maps
from gluon_cdopt.manifolds import Oblique, Stiefel
from tests.maps.support import MAPS, adapt, over_maps
from tests.support import (
    array,
    assert_close,
    assert_gradient,
    assert_same_weights,
    normal,
    numpy,
    ready,
    sequential,
    snapshot,
)
from tests.training.support import TWO_CONTEXTS, train, violation

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import Trainer, nn, rnn

# How to build a layer, its stock twin, the name of a weight, and an input's shape.
LAYERS = {
    "dense": (lambda: nn.Dense(4), None, "weight", (3, 6)),
    "ours": (lambda: gc.ManifoldDense(4, manifold_class=Oblique), lambda: nn.Dense(4), "weight", (3, 6)),
    "grouped": (lambda: nn.Conv2D(4, 2, groups=2), None, "weight", (2, 4, 3, 3)),
    "transposed": (lambda: nn.Conv1DTranspose(4, 2, in_channels=3), None, "weight", (2, 3, 3)),
    "embedding": (lambda: nn.Embedding(5, 4), None, "weight", (3, 2)),
    # After set_np, a hybridized block cannot hold a stock one.
    "lstm": (
        lambda: (gc.ManifoldLSTM if mx.npx.is_np_array() else rnn.LSTM)(4),
        lambda: rnn.LSTM(4),
        "*weight",
        (3, 2, 6),
    ),
}


@over_maps
def test_a_map_and_its_gradient_match_numpy(kind, mode, hybrid, dtype):
    layer, x = ready(nn.Dense(4, in_units=6, use_bias=False), hybrid), normal(3, 6, dtype=dtype)
    layer.cast(dtype)
    adapter = gc.parametrize(layer, "weight", MAPS[kind][0]())
    adapt(layer, adapter, x)
    own = {name.rpartition(".")[2]: numpy(gc.effective_weight(param)) for name, param in adapter.items()}

    def output(W):
        return numpy(x) @ MAPS[kind][1](W, **own).T

    with mx.autograd.record():
        y = layer(x)
    y.backward()
    assert_close(y, output(numpy(layer.weight)))
    assert_gradient(layer.weight.grad(), lambda W: output(W).sum(), numpy(layer.weight), 1e-4)


@over_maps
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("is_deferred", [False, True])
def test_it_starts_as_the_identity_trains_and_merges(layer, kind, is_deferred, mode, hybrid, tmp_path):
    build, twin, name, shape = LAYERS[layer]
    net, stock = ready(sequential(build()), hybrid), sequential((twin or build)())
    x = array(np.random.randint(5, size=shape)) if layer == "embedding" else normal(*shape)
    before = None if is_deferred else numpy(net(x))
    adapter = gc.parametrize(net, f"0.{name}", MAPS[kind][0]())
    start, plain = numpy(net(x)), copy.copy(snapshot(net))
    if not is_deferred:
        assert_close(start, before)
    adapt(net, adapter, x)
    assert np.linalg.norm(numpy(net(x)) - 1) < np.linalg.norm(start - 1)
    base = [key for key in plain if "_map" not in key]
    assert_same_weights({key: snapshot(net)[key] for key in base}, {key: plain[key] for key in base})
    gc.freeze(net).save_parameters(str(tmp_path / "merged"))
    stock.load_parameters(str(tmp_path / "merged"))
    assert_close(stock(x), net(x), 1e-4)


@over_maps
def test_checkpoints_copies_and_exports_keep_the_map(kind, mode, hybrid, tmp_path):
    def build():
        net = sequential(gc.ManifoldDense(4, "tanh", manifold_class=Stiefel), gc.ManifoldDense(2))
        return net, gc.parametrize(net, "*.weight", MAPS[kind][0]())

    (net, adapter), x, path = build(), normal(3, 6), str(tmp_path / "net")
    adapt(ready(net, hybrid), adapter, x)
    assert set(adapter) < set(net.collect_params()) and {"0.weight", "0.bias"} < set(snapshot(net))
    net.save_parameters(path)
    (loaded := build()[0]).load_parameters(path)
    for twin in loaded, pickle.loads(pickle.dumps(net[0])), copy.deepcopy(net[0]):
        twin.hybridize(hybrid)
        assert_close(twin(x), (net if twin is loaded else net[0])(x))
    if hybrid and mode == "nd":
        net.export(path)
        assert_close(nn.SymbolBlock.imports(f"{path}-symbol.json", "data", f"{path}-0000.params")(x), net(x))


@over_maps
def test_a_map_is_initialized_with_a_weight_whose_shape_is_known(kind):
    layer = nn.Dense(4, in_units=6)
    adapter = gc.parametrize(layer, "weight", MAPS[kind][0]())
    layer.initialize()
    assert all(param.data().size for param in adapter.values())
    assert_close(gc.effective_weight(layer.weight), layer.weight)


def test_a_rotation_keeps_the_rows_gram_matrix():
    layer = ready(nn.Dense(3, in_units=8))
    W = numpy(layer.weight)
    adapt(layer, gc.parametrize(layer, "weight", maps.Rotation(4)), normal(5, 8), steps=20)
    merged = numpy(gc.freeze(layer).weight)
    assert_close(merged @ merged.T, W @ W.T, 1e-7)
    assert np.linalg.norm(merged - W) > 0.1 * np.linalg.norm(W)


def test_tied_layers_both_get_the_map(hybrid, mode):
    first = ready(nn.Dense(4, in_units=4, use_bias=False), hybrid)
    second, x = nn.Dense(4, in_units=4, use_bias=False, params=first.params), normal(2, 4)
    second.hybridize(hybrid)
    before = numpy(first(x)), numpy(second(x))
    adapter = gc.parametrize(first, "weight", maps.Scale(3))
    assert_close(first(x), 3 * before[0]), assert_close(second(x), 3 * before[1])
    adapt(second, adapter, x)
    assert_close(first(x), second(x))
    gc.unparametrize(first, "weight", merge=False)
    assert_close(second(x), before[1])


@pytest.mark.parametrize("is_cell", [False, True])
def test_dropout_on_a_recurrent_weight(is_cell, hybrid):
    layer = ready((gc.ManifoldLSTMCell if is_cell else gc.ManifoldLSTM)(4, manifold_class=Stiefel), hybrid)
    x = normal(5, 5, 3)

    def run():
        return layer.unroll(5, x, merge_outputs=True)[0] if is_cell else layer(x)

    before, trainer = numpy(run()), Trainer(layer.collect_params(), "adam", {"learning_rate": 0.05})
    assert not gc.parametrize(layer, "*h2h_weight", nn.Dropout(0.5)).keys()
    assert_close(run(), before)
    for _ in range(3):
        with mx.autograd.record():
            y, again = run(), run()
        y.backward()
        assert np.abs(numpy(y) - numpy(again)).max() > 1e-4
        trainer.step(5)
    assert max(row.effective for row in gc.feasibility_report(layer).values()) <= 1e-3


def test_patterns_pass_over_a_maps_own_weight():
    net = ready(sequential(nn.Dense(4, in_units=6), nn.Dense(2, in_units=4)))
    own = gc.parametrize(net, ["0.weight"], nn.Dense(6))
    assert list(gc.constrain(net, "*.weight", Stiefel)) == ["0.weight", "1.weight"]
    x = normal(2, 6)
    inner, bias = map(numpy, own.values())
    assert_close(net[0](x), numpy(x) @ (numpy(net[0].weight) @ inner.T + bias).T)


def test_maps_stack_and_come_off(mode, hybrid):
    layer, x = ready(gc.ManifoldDense(4, in_units=6, manifold_class=Stiefel), hybrid), normal(2, 6)
    before = numpy(layer(x))
    gc.parametrize(layer, "weight", maps.Scale(2)), gc.parametrize(layer, "weight", maps.WeightNorm())
    assert "weight through Scale(2), weight through WeightNorm()" in str(sequential(layer))
    assert_close(layer(x), 2 * before)
    twin = copy.deepcopy(layer)
    gc.unparametrize(layer, "weight"), gc.unparametrize(twin, "weight", merge=False)
    assert_close(layer(x), 2 * before), assert_close(twin(x), before)
    assert not gc.feasibility_report(layer) and gc.feasibility_report(twin)
    assert len(layer.collect_params().keys()) == len(twin.collect_params().keys()) == 2
    with pytest.raises(ValueError, match="no map"):
        gc.unparametrize(layer, "weight")


def test_each_layer_may_be_given_its_map_in_turn_and_trained_on_two_contexts():
    net = ready(sequential(nn.Dense(4, in_units=6), nn.Dense(2, in_units=4)), ctx=TWO_CONTEXTS)
    rotations = [p for layer in net for p in gc.parametrize(layer, "weight", maps.Rotation(2)).values()]
    train(net, Trainer(net.collect_params(), "adam", {"learning_rate": 0.1}))
    for param in rotations:
        assert_close(*param.list_data(), 0)
        assert max(map(violation, numpy(param))) <= 1e-3 and abs(numpy(param)[0, 0, 1]) > 1e-3


def test_the_bound_and_certificates_see_the_map(hybrid):
    net, x = ready(sequential(gc.ManifoldDense(2, in_units=4, manifold_class=Stiefel)), hybrid), normal(5, 4)
    labels = numpy(net(x)).argmax(axis=1)
    radii = gc.lipschitz.certify(net, x, labels)
    gc.parametrize(net, "0.weight", maps.Scale(7))
    assert gc.lipschitz.lipschitz_bound(net, (1, 4)) == pytest.approx(7, rel=1e-3)
    assert_close(gc.lipschitz.certify(net, x, labels), radii, 1e-4)
    gc.parametrize(net, "0.weight", nn.HybridLambda(lambda F, W: F.Dropout(W, mode="always")))
    with pytest.raises(ValueError, match="another weight each time"):
        gc.lipschitz.certify(net, x, labels)


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        (maps.Rotation(4), "block_size=4 does not divide"),
        (nn.Dense(8), "keep the shape"),
        (maps.LowRank(5, manifold_class=Stiefel), "no feasible point"),
    ],
)
def test_a_map_that_does_not_fit_changes_nothing(weight_map, cause):
    net = ready(sequential(nn.Dense(6, in_units=8), nn.Dense(3, in_units=6)))
    before, text = snapshot(net), str(net)
    with pytest.raises(ValueError, match=f"{net[1].weight.name}.*{cause}"):
        gc.parametrize(net, "*.weight", weight_map)
    assert_same_weights(snapshot(net), before)
    assert str(net) == text


class Shifted(nn.HybridBlock):
    """A user's map that adds straight to the weight."""

    def __init__(self):
        super().__init__()
        self.shift = self.params.get("shift", shape=(32, 32), init="zeros")

    def hybrid_forward(self, F, weight, shift):
        return weight + shift


@pytest.mark.parametrize("kind", [*MAPS, "user's"])
@pytest.mark.parametrize("rows", [4, 512])
@pytest.mark.parametrize("grad_req", ["null", "add"])
@pytest.mark.parametrize("options", [{"active": False}, {"static_alloc": True}], ids=["eager", "static"])
def test_the_maps_gradients_do_not_depend_on_the_bases_grad_req(kind, rows, grad_req, options):
    def gradients():
        for _ in range(2):
            with mx.autograd.record():
                loss = layer(x) ** 2
            loss.backward()
        return {name: numpy(param.grad()) for name, param in adapter.items()}

    layer, x = ready(nn.Dense(32, in_units=32)), normal(rows, 32)
    adapter = gc.parametrize(layer, "weight", MAPS[kind][0]() if kind in MAPS else Shifted())
    adapt(layer, adapter, x)
    expected = gradients()
    layer.weight.grad_req = layer.bias.grad_req = grad_req
    layer.hybridize(**options)
    adapter.zero_grad()
    assert_same_weights(gradients(), expected, 1e-5)


def test_maps_print_their_settings():
    ready_made = [build() for build, _ in MAPS.values()] + [maps.LowRank(2), maps.Scale(0.5)]
    assert list(map(repr, ready_made)) == [
        "LowRank(2, alpha=3)",
        "LowRank(2, manifold_class=Stiefel)",
        "Rotation(2)",
        "WeightNorm()",
        "Scale()",
        "LowRank(2)",
        "Scale(0.5)",
    ]


def low_rank_then_norm():
    return sequential(maps.LowRank(2), maps.WeightNorm())


@pytest.mark.parametrize("build_map", [maps.WeightNorm, low_rank_then_norm])
@pytest.mark.parametrize("way", ["load", "load after a pass", "load uninitialized", "set_data", "in place"])
def test_weight_norm_starts_from_a_base_that_comes_later(way, build_map, mode, hybrid, tmp_path):
    base, x = ready(sequential(nn.Dense(4, in_units=6)), init=mx.init.Normal(3)), normal(5, 6)
    base.save_parameters(str(tmp_path / "base"))
    net = sequential(nn.Dense(4, in_units=6))
    if way != "load uninitialized":
        net.initialize()
    net.hybridize(hybrid)
    gc.parametrize(net, "0.weight", build_map())
    if way == "load after a pass":
        with mx.autograd.record():
            net(x)
    if way == "set_data":
        net[0].weight.set_data(base[0].weight.data())
    elif way == "in place":
        net[0].weight.data()[:] = base[0].weight.data()
    else:
        net.load_parameters(str(tmp_path / "base"), allow_missing=True)
    if way in ("load", "set_data", "in place"):
        assert_close(gc.freeze(net)(x), base(x))
    assert_close(net(x), base(x))


def test_weight_norm_keeps_lengths_that_were_trained_or_that_a_loop_by_hand_holds(tmp_path):
    layer, x = ready(nn.Dense(4, in_units=6)), normal(5, 6)
    layer.save_parameters(str(tmp_path / "base"))
    adapter = gc.parametrize(layer, "weight", maps.WeightNorm())
    (length,) = adapter.values()
    start = numpy(length)
    with mx.autograd.record():
        loss = (layer(x) - 1) ** 2
    loss.backward()
    layer.weight.set_data(layer.weight.data() - layer.weight.grad())
    layer(x)
    assert_close(length, start, 0)
    adapt(layer, adapter, x)
    trained = numpy(length)
    layer.load_parameters(str(tmp_path / "base"), allow_missing=True)
    assert_close(length, trained, 0)


@pytest.mark.parametrize("size", [0, 1e-20, 1e-40])
def test_a_row_that_vanishes_under_weight_norm_reads_as_zero_and_can_grow(size, hybrid):
    layer, x = ready(nn.Dense(3, in_units=4, use_bias=False), hybrid), normal(5, 4)
    adapt(layer, gc.parametrize(layer, "weight", maps.WeightNorm()), x)
    layer.weight.data()[1] = size
    assert_close(layer(x)[:, 1], np.zeros(5))
    adapt(layer, layer.collect_params(), x)
    assert np.isfinite(numpy(layer(x))).all() and np.abs(numpy(layer(x))[:, 1]).max() > 1e-3


@over_maps
def test_a_float16_base_is_refused_with_the_remedy(kind):
    layer = ready(nn.Dense(4, in_units=6, dtype="float16"))
    with pytest.raises(ValueError, match=r"float16.*cast\('float32'\)"):
        gc.parametrize(layer, "weight", MAPS[kind][0]())
    layer.cast("float32")
    gc.parametrize(layer, "weight", MAPS[kind][0]())
    with pytest.raises(ValueError, match="float16"):
        layer.cast("float16")
    assert layer(normal(2, 6)).dtype == np.float32


def rewritten(net):
    net[0].weight.set_data(net[0].weight.data().copy())
    return net


@pytest.mark.parametrize("in_one_map", [False, True])
@pytest.mark.parametrize(
    "then", [gc.freeze, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net)), rewritten]
)
def test_fixed_lengths_stay_fixed_once_another_map_has_trained(then, in_one_map):
    net, x = ready(sequential(nn.Dense(6, in_units=8))), normal(9, 8)
    net.collect_params().setattr("grad_req", "null")
    for weight_map in [low_rank_then_norm()] if in_one_map else [maps.LowRank(2), maps.WeightNorm()]:
        gc.parametrize(net, "0.weight", weight_map)
    adapt(net, net.collect_params(r".*\.[uv]$"), x, steps=20)
    expected = numpy(net(x))
    assert_close(then(net)(x), expected)


def test_lengths_that_start_again_under_disabled_see_the_earlier_maps():
    layer, x, W = ready(nn.Dense(3, in_units=8, use_bias=False)), normal(9, 8), normal(3, 8)
    scale = gc.parametrize(layer, "weight", maps.Scale(5))
    gc.parametrize(layer, "weight", maps.WeightNorm())
    with scale.disabled():
        layer.weight.set_data(W)
    assert_close(layer(x), 5 * numpy(x) @ numpy(W).T)


def test_a_recorded_pass_alone_does_not_count_as_training(hybrid):
    layer, x, W = ready(nn.Dense(3, in_units=8, use_bias=False), hybrid), normal(9, 8), normal(3, 8)
    gc.parametrize(layer, "weight", maps.WeightNorm())
    with mx.autograd.record():
        layer(x)
    layer.weight.set_data(W)
    assert_close(layer(x), numpy(x) @ numpy(W).T)


def test_a_row_that_is_zeroed_before_training_grows_again():
    layer, x = ready(nn.Dense(3, in_units=8, use_bias=False)), normal(9, 8)
    gc.parametrize(layer, "weight", maps.WeightNorm())
    layer.weight.data()[0] = 0
    adapt(layer, layer.collect_params(), x, steps=20)
    assert np.linalg.norm(numpy(gc.effective_weight(layer.weight))[0]) > 0.1
