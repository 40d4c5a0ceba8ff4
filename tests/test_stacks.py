"""Small weights that are mapped, and stepped, as one stack behave as they do one by one."""

import json

import gluon_cdopt as gc
from gluon_cdopt import manifolds, transfers
from gluon_cdopt._gluon import stacks
from tests.manifolds.cases import CASES, POSITIVE, over
from tests.support import (
    assert_close,
    assert_same_weights,
    normal,
    nudge,
    numpy,
    ready,
    sequential,
    snapshot,
)
from tests.trainer.support import train

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn


class Reader(nn.HybridBlock):
    def __init__(self, shape):
        super().__init__()
        self.a, self.b, self.c = (self.params.get(name, shape=shape) for name in "abc")

    def hybrid_forward(self, F, x, a, b, c):
        return [F.broadcast_mul(weight, x) for weight in (a, b, c)]


def operators(net):
    return [node["op"] for node in json.loads(net._cached_graph[1].tojson())["nodes"]]


def outputs_and_gradients(net, x):
    net.collect_params().zero_grad()
    for _ in range(2):
        with mx.autograd.record():
            outputs = net(x)
            losses = [(y + 1) ** 3 for y in (outputs if isinstance(outputs, list) else [outputs])]
        mx.autograd.backward(losses)
    return [*map(numpy, losses), *(numpy(param.grad()) for param in net.collect_params().values())]


def assert_hybridizing_changes_nothing(net, x):
    net.collect_params().setattr("grad_req", "add")
    for param in net.collect_params().values():
        nudge(param)
    expected = outputs_and_gradients(net, x)
    net.hybridize(static_alloc=True)
    for actual, wanted in zip(outputs_and_gradients(net, x), expected):
        assert_close(actual, wanted, 1e-4)


@over([case for case in CASES if case[0].any_batch and case[0] is not manifolds.Euclidean])
def test_a_graph_maps_a_stack_as_eager_mode_maps_its_members(cls, shape, args):
    net = Reader(shape)
    gc.constrain(net, "[abc]", cls, weight_var_transfer=transfers.identity, manifold_args=args)
    assert_hybridizing_changes_nothing(ready(net), normal(*shape))
    assert "stack" in operators(net)


@pytest.mark.parametrize("width", [6, 48])
def test_a_deep_net_is_one_stack_with_deferred_shapes_too(width, mode):
    net = sequential(*(gc.ManifoldDense(width, "tanh", manifold_class=manifolds.Stiefel) for _ in range(4)))
    x = normal(200, width)
    ready(net, hybrid=True)(x)
    assert operators(net).count("stack") == 1
    net.hybridize(False)
    assert_hybridizing_changes_nothing(net, x)


def test_weights_whose_manifolds_differ_in_an_argument_stay_apart():
    def layer(cls, **args):
        return gc.ManifoldDense(6, in_units=6, manifold_class=cls, manifold_args=args)

    layers = [layer(manifolds.SpectralBall, radius=radius) for radius in (1, 2, 1)]
    layers += [layer(manifolds.GeneralizedStiefel, B=POSITIVE * scale) for scale in (1, 2)]
    weights = [each.weight for each in layers]
    groups = [[weights.index(param) for param in group] for group in stacks.stackable(weights)]
    assert groups == [[0, 2], [1], [3], [4]]


@pytest.mark.parametrize("optimizer", ["sgd", "nag", "adam", "rmsprop", "adadelta", "nadam", "lamb"])
@pytest.mark.parametrize("rate", [0.01, 1])
def test_a_stack_trains_and_resumes_as_its_members_do_alone(optimizer, rate, monkeypatch, tmp_path):
    def run():
        mx.random.seed(0)
        layers = (gc.ManifoldDense(6, "tanh", in_units=6, manifold_class=manifolds.Stiefel) for _ in range(3))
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
    monkeypatch.setattr(stacks, "SMALL_ARRAY", 0)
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
