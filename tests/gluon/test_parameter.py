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


def test_a_zero_start_is_named(hybrid):
    net = ready(sequential(gc.ManifoldDense(3, weight_initializer="zeros", manifold_class=Sphere)), hybrid)
    with manifold_warnings() as caught:
        net(normal(2, 6))
    (message,) = caught
    assert net[0].weight.name in message and "random" in message


def test_any_other_start_with_no_projection_is_refused(hybrid):
    net = ready(sequential(gc.ManifoldDense(3, weight_initializer="ones", manifold_class=Stiefel)), hybrid)
    with pytest.raises(gc.InfeasibleWeightError, match=net[0].weight.name):
        net(normal(2, 6))
    net[0].weight.initialize(mx.init.Xavier())
    assert net(normal(2, 6)).shape == (2, 3)


class Stack(nn.Block):
    def __init__(self, shape):
        super().__init__()
        self.weight = self.params.get("weight", shape=shape)


@pytest.mark.parametrize("route", ["initializer", "set_data", "constrain"])
def test_a_stack_of_identities_is_pointed_to_its_layout(route):
    identities = array(np.tile(np.eye(4), (3, 1, 1)))

    def start(**keywords):
        block = Stack((3, 4, 4))
        if route == "constrain":
            block.weight.initialize(mx.init.Constant(identities))
        gc.constrain(block, "weight", Stiefel, **keywords)
        if route != "constrain":
            block.weight.initialize(mx.init.Constant(identities) if route == "initializer" else None)
        if route == "set_data":
            block.weight.set_data(identities)
            gc.effective_weight(block.weight)
        return block.weight

    with pytest.raises(gc.InfeasibleWeightError, match=r"per_output.*\(16, 3\).*transfers.identity"):
        start()
    assert_close(start(weight_var_transfer=gc.transfers.identity), identities)


def test_a_shape_error_names_the_layout():
    with pytest.raises(ValueError, match="per_output.*transfers.identity"):
        gc.constrain(Stack((3, 4, 4)), "weight", gc.manifolds.SpecialOrthogonal)


@pytest.mark.parametrize("cls", [gc.manifolds.Euclidean, Sphere, Oblique, Stiefel])
@pytest.mark.parametrize("kind", ["twin", "stock", "convolution", "cell"])
def test_a_frozen_weight_leaves_its_bias_a_gradient(kind, cls, mode, hybrid):
    layer, x = {
        "twin": lambda: (gc.ManifoldDense(4, in_units=4, manifold_class=cls), normal(3, 4)),
        "stock": lambda: (nn.Dense(4, in_units=4), normal(3, 4)),
        "convolution": lambda: (
            gc.ManifoldConv2D(4, 2, in_channels=2, manifold_class=cls),
            normal(3, 2, 2, 2),
        ),
        "cell": lambda: (gc.ManifoldRNNCell(4, input_size=4, manifold_class=cls), normal(3, 4)),
    }[kind]()
    if kind == "stock":
        gc.constrain(layer, "weight", cls)
    weight, bias = (layer.h2h_weight, layer.h2h_bias) if kind == "cell" else (layer.weight, layer.bias)
    ready(layer, hybrid)
    gradients = []
    for weight.grad_req in "write", "null":
        bias.grad()[:] = 0
        with mx.autograd.record():
            output = layer(x, [x])[0] if kind == "cell" else layer(x)
        output.backward()
        gradients.append(numpy(bias.grad()))
    assert np.abs(gradients[0]).max() > 0.1
    assert_close(*gradients)


def stiefel_net(in_units=6):
    return sequential(gc.ManifoldDense(3, in_units=in_units, manifold_class=Stiefel), nn.Dense(2, in_units=3))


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
