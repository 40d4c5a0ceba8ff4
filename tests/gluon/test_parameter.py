"""A weight is never replaced, or left wrong, in silence."""

import copy

import gluon_cdopt as gc
from gluon_cdopt.manifolds import GeneralizedStiefel, Oblique, Sphere, Stiefel
from tests.support import (
    array,
    assert_close,
    assert_same_weights,
    manifold_warnings,
    normal,
    nudge,
    numpy,
    ready,
    repickled,
    sequential,
    snapshot,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn


def test_a_padding_row_costs_no_other_row_its_values(mode):
    table = np.random.standard_normal((6, 3))
    table[[0, 4]] = 0
    layer = gc.ManifoldEmbedding(
        6, 3, weight_initializer=mx.init.Constant(array(table)), manifold_class=Oblique
    )
    with manifold_warnings() as caught:
        layer.initialize()
    kept = table[[1, 2, 3, 5]]
    assert_close(numpy(layer.weight)[[1, 2, 3, 5]], kept / np.linalg.norm(kept, axis=1, keepdims=True))
    assert layer.feasibility() < 1e-5
    (message,) = caught
    assert layer.weight.name in message and "2 of its 6 rows, [0, 4]" in message


def test_a_degenerate_gate_costs_no_other_gate_its_values():
    gates = np.concatenate([np.eye(3), np.zeros((3, 3)), -np.eye(3)])
    cell = gc.ManifoldGRUCell(
        3, h2h_weight_initializer=mx.init.Constant(array(gates)), manifold_class=Stiefel
    )
    with manifold_warnings() as caught:
        cell.initialize()
    assert_close(numpy(cell.h2h_weight).reshape(3, 3, 3)[::2], [np.eye(3), -np.eye(3)])
    assert cell.feasibility() < 1e-5 and "a gate" in caught[0]


@pytest.mark.parametrize(("cls", "init"), [(Sphere, "zeros"), (Stiefel, "ones")])
def test_a_degenerate_initializer_is_named(cls, init, hybrid):
    net = ready(sequential(gc.ManifoldDense(3, weight_initializer=init, manifold_class=cls)), hybrid)
    with manifold_warnings() as caught:
        net(normal(2, 6))
    (message,) = caught
    assert net[0].weight.name in message and "random" in message


def stiefel_net(in_units=6):
    return sequential(gc.ManifoldDense(3, in_units=in_units, manifold_class=Stiefel), nn.Dense(2, in_units=3))


@pytest.mark.parametrize(
    "prepare", [lambda: stiefel_net(0), lambda: ready(stiefel_net(0)), lambda: ready(stiefel_net())]
)
def test_a_plain_checkpoint_loads_unchanged_with_a_warning(prepare, tmp_path):
    plain, net = ready(sequential(nn.Dense(3, in_units=6), nn.Dense(2, in_units=3))), prepare()
    plain.save_parameters(str(tmp_path / "net"))
    with manifold_warnings() as caught:
        net.load_parameters(str(tmp_path / "net"))
        net(normal(2, 6))
    assert_same_weights(snapshot(net), snapshot(plain))
    (message,) = caught
    violation = gc.feasibility_report(net)["0.weight"].effective
    assert all(word in message for word in (net[0].weight.name, f"{violation:.3g}", "constrain"))


WRITERS = {
    "save_parameters": lambda net, path: net.save_parameters(path),
    "collect_params": lambda net, path: net.collect_params().save(path),
    "export": lambda net, path: net.export(path),
}


@pytest.mark.parametrize(
    ("writer", "mode"), [*((name, "nd") for name in WRITERS), ("export", "np")], indirect=["mode"]
)
@pytest.mark.parametrize(("scale", "warnings"), [(1.02, 0), (1.1, 1), (np.nan, 1)])
def test_writing_a_weight_whose_effective_value_is_off_warns_once(writer, scale, warnings, mode, tmp_path):
    net = ready(stiefel_net(), hybrid=True)
    net(normal(2, 6))
    net[0].weight.set_data(net[0].weight.data() * scale)  # At 1.02, only the raw weight is over 0.01 off.
    before = numpy(net[0].weight)
    with manifold_warnings() as caught:
        for _ in range(2):
            WRITERS[writer](net, str(tmp_path / "net"))
    assert [net[0].weight.name in message and "ManifoldTrainer" in message for message in caught] == [
        True
    ] * warnings
    (file,) = (file for file in tmp_path.iterdir() if file.suffix != ".json")
    (saved,) = (values for values in mx.nd.load(str(file)).values() if values.shape == (3, 6))
    for values in saved, net[0].weight:
        np.testing.assert_array_equal(numpy(values), before)


def test_moving_or_copying_a_far_weight_is_silent():
    net = ready(stiefel_net())
    nudge(net[0].weight, 0.2)
    before = snapshot(net)
    with manifold_warnings() as caught:
        net.collect_params().reset_ctx(mx.cpu(1))
        net.cast("float64")
        assert_same_weights(snapshot(repickled(net[0])), snapshot(net[0]))
    assert not caught
    assert_same_weights(snapshot(net), before)


def constrained_bias(layer):
    gc.constrain(layer, "bias", Sphere)
    return layer


@pytest.mark.parametrize("change", [gc.freeze, constrained_bias, copy.deepcopy, repickled])
def test_an_array_as_initializer_survives_a_second_trace(change, mode):
    keywords = {"weight_initializer": mx.init.Constant(array(np.eye(4))), "bias_initializer": "ones"}
    layer, x = ready(gc.ManifoldDense(4, in_units=4, manifold_class=Stiefel, **keywords), True), normal(2, 4)
    layer(x)
    changed = change(layer)
    assert_close(changed(x), numpy(x) + numpy(changed.bias))
    changed.initialize(force_reinit=True)
    assert_close(changed.weight, np.eye(4))


@pytest.mark.parametrize("kind", [np.array, mx.nd.array, np.ndarray.tolist])
def test_one_dict_of_manifold_args_serves_several_deferred_layers(kind):
    args, layers = {"B": kind(np.eye(4))}, []
    for scale in 1, 4, 9:
        args["B"][0][0] = scale
        layers.append(ready(gc.ManifoldDense(2, manifold_class=GeneralizedStiefel, manifold_args=args)))
    args.clear()
    for scale, layer in zip((1, 4, 9), layers):
        layer(normal(1, 4))
        assert_close(numpy(layer.weight) @ np.diag([scale, 1, 1, 1]) @ numpy(layer.weight).T, np.eye(2))
