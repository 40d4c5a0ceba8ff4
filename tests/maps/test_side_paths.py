"""`LowRank` and `Rotation` on the activations give what they give on the weight, at real widths."""

import gluon_cdopt as gc
from gluon_cdopt import _kernels, maps
from gluon_cdopt.manifolds import Oblique, Stiefel
from gluon_cdopt.maps.applying import WeightMap
from tests.maps.support import freeze_all
from tests.support import (
    array,
    assert_close,
    assert_current_kind,
    count_calls,
    load_export,
    normal,
    numpy,
    ready,
    sequential,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

STACKS = {
    "LowRank": lambda: [maps.LowRank(4, alpha=6)],
    "Rotation": lambda: [maps.Rotation(8)],
    "stacked": lambda: [maps.LowRank(3, manifold_class=Stiefel), maps.Rotation(4), maps.LowRank(2)],
}
# How to build a layer, and its input's shape. A convolution follows another, for MKLDNN's own layouts.
LAYERS = {
    "dense": (lambda: [nn.Dense(48, "tanh")], (5, 4, 8)),
    "dense without a bias, by pages": (lambda: [nn.Dense(24, use_bias=False)], (5, 1024)),
    "tokens": (lambda: [nn.Dense(48, flatten=False)], (3, 5, 32)),
    "tokens by pages": (lambda: [nn.Dense(1024, flatten=False)], (3, 5, 32)),
    "constrained": (lambda: [gc.ManifoldDense(48, manifold_class=Oblique)], (5, 32)),
    "dense after a convolution": (lambda: [nn.Conv3D(16, 1), nn.Dense(24)], (2, 16, 2, 2, 2)),
    "embedding": (lambda: [nn.Embedding(40, 32)], (3, 5)),
    "1 x 1": (lambda: [nn.Conv2D(32, 1), nn.Conv2D(48, 1, 2, activation="tanh")], (2, 16, 5, 4)),
    "1 x 1 x 1": (lambda: [nn.Conv3D(32, 1), nn.Conv3D(16, 1)], (2, 16, 2, 3, 2)),
    "1": (lambda: [nn.Conv1D(32, 1), nn.Conv1D(16, 1, padding=1)], (2, 16, 5)),
    "3 x 2": (lambda: [nn.Conv2D(32, 1), nn.Conv2D(48, (3, 2), 2, 1, (1, 2))], (2, 16, 6, 5)),
    "grouped": (lambda: [nn.Conv2D(32, 1), nn.Conv2D(32, 3, groups=2)], (2, 16, 5, 5)),
}
OPTIONS = {"eager": {"active": False}, "hybrid": {}, "static": {"static_alloc": True, "static_shape": True}}


def prefer(monkeypatch, form):
    cheapest = _kernels.cheapest
    monkeypatch.setattr(
        _kernels, "cheapest", lambda costs: form if "activations" in costs else cheapest(costs)
    )


def moved(adapter):
    for param in adapter.values():
        param.set_data(param.list_data()[0] + 0.1 * normal(*param.shape))
    return adapter


def results(net, x):
    """The output in inference and in training, and every gradient."""
    found = {"inference": numpy(net(x))}
    for _ in range(2):
        net.collect_params().zero_grad()
        with mx.autograd.record():
            y = net(x)
            loss = (y - 1) ** 2
        loss.backward()
    assert_current_kind(y)
    for key, param in net._collect_params_with_prefix().items():
        if param.grad_req != "null":
            found[key] = numpy(param.grad())
    return {**found, "training": numpy(y)}


def compare(layer, stack, trained, options, monkeypatch, dtype="float32"):
    build, shape = LAYERS[layer]
    net = ready(sequential(*build()), init=mx.init.Xavier())
    x = array(np.random.randint(40, size=shape)) if layer == "embedding" else normal(*shape)
    net(x)
    freeze_all(net[-1])
    for name in trained:
        if getattr(net[-1], name, None) is not None:
            getattr(net[-1], name).grad_req = trained[name]
    for weight_map in STACKS[stack]():
        moved(gc.parametrize(net[-1], "weight", weight_map))
    if getattr(net[-1], "bias", None) is not None:
        net[-1].bias.set_data(normal(*net[-1].bias.shape))
    net.cast(dtype)
    x = x.astype(dtype)
    with monkeypatch.context() as patch:
        prefer(patch, "weight")
        expected = results(net, x)
    prefer(monkeypatch, "activations")
    mapped = count_calls(monkeypatch, WeightMap, "__call__")
    net.hybridize(**OPTIONS[options])
    for key, values in results(net, x).items():
        assert_close(values, expected[key], 2e-5 if dtype == "float32" else 1e-10)
    has_no_side_path = layer == "grouped" or (layer == "3 x 2" and stack != "LowRank")
    assert bool(mapped) == has_no_side_path


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("layer", LAYERS)
def test_both_forms_agree_on_a_frozen_layer(layer, stack, options, monkeypatch):
    monkeypatch.setattr(_kernels, "HAS_AVX512", "pages" not in layer)
    compare(layer, stack, {}, options, monkeypatch)


@pytest.mark.parametrize("options", ["eager", "static"])
@pytest.mark.parametrize(
    "trained", [{"bias": "write"}, {"weight": "write"}, {"weight": "add", "bias": "add"}]
)
@pytest.mark.parametrize("layer", ["tokens", "constrained", "embedding", "1 x 1"])
def test_both_forms_agree_when_the_layer_trains_too(layer, trained, options, mode, monkeypatch):
    compare(layer, "stacked", trained, options, monkeypatch)


@pytest.mark.parametrize("layer", ["tokens", "embedding", "1 x 1"])
def test_both_forms_agree_in_float64(layer, hybrid, mode, monkeypatch):
    compare(layer, "stacked", {}, "hybrid" if hybrid else "eager", monkeypatch, "float64")


@pytest.mark.parametrize("stack", ["LowRank", "Rotation"])
def test_a_wide_frozen_layer_takes_the_side_path_until_that_no_longer_pays(stack, hybrid, monkeypatch):
    layer, x = freeze_all(ready(nn.Dense(512, in_units=512), hybrid)), normal(600, 512)
    gc.parametrize(layer, "weight", *STACKS[stack]())
    mapped = count_calls(monkeypatch, WeightMap, "__call__")
    with mx.autograd.record():
        layer(x)
        assert not mapped
    layer.weight.grad_req = "write"
    with mx.autograd.record():
        layer(x)
        assert mapped


@pytest.mark.parametrize("stack", STACKS)
def test_a_graph_with_a_side_path_serves_other_batches_and_refuses_other_widths(stack, monkeypatch):
    prefer(monkeypatch, "activations")
    layer = freeze_all(ready(nn.Dense(16, in_units=32, flatten=False), hybrid=True))
    for weight_map in STACKS[stack]():
        moved(gc.parametrize(layer, "weight", weight_map))
    for shape in (3, 5, 32), (7, 32), (2, 1, 4, 32):
        x = normal(*shape)
        assert_close(layer(x), numpy(x) @ numpy(gc.effective_weight(layer.weight)).T)
    with pytest.raises((ValueError, mx.MXNetError)):
        layer(normal(2, 64)).wait_to_read()


def test_a_subclass_of_a_map_is_never_skipped(monkeypatch):
    class Doubled(maps.LowRank):
        def hybrid_forward(self, F, weight, **params):
            return 2 * super().hybrid_forward(F, weight, **params)

    prefer(monkeypatch, "activations")
    layer, x = ready(nn.Dense(16, in_units=32)), normal(3, 32)
    before = numpy(layer(x))
    gc.parametrize(layer, "weight", Doubled(2))
    assert_close(layer(x), 2 * before)


class EachStep(nn.HybridBlock):
    """A layer inside `foreach`, whose body is a graph of its own."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def hybrid_forward(self, F, x):
        return F.contrib.foreach(lambda step, states: (self.layer(step), states), x, [])[0]


@pytest.mark.parametrize("stack", ["LowRank", "Rotation"])
@pytest.mark.parametrize("place", ["deferred", "tied", "foreach", "second context", "one vector", "exported"])
def test_a_side_path_works_wherever_the_layer_is(place, stack, hybrid, monkeypatch, tmp_path):
    prefer(monkeypatch, "activations")
    layer = freeze_all(nn.Dense(16, flatten=False, in_units=0 if place == "deferred" else 32))
    layer.initialize(mx.init.Xavier(), ctx=[mx.cpu(0), mx.cpu(1)] if place == "second context" else None)
    adapter, net, x = gc.parametrize(layer, "weight", *STACKS[stack]()), layer, normal(3, 5, 32)
    if place == "tied":
        net = nn.Dense(16, flatten=False, params=layer.params)
    elif place == "foreach":
        net = EachStep(layer)
    elif place == "second context":
        x = x.as_in_context(mx.cpu(1))
    elif place == "one vector":
        x = x[0, 0]
    net.hybridize(hybrid or place == "exported")
    net(x)
    moved(adapter)
    with mx.autograd.record():
        y = net(x)
    y.backward()
    if place == "exported":
        net.export(str(tmp_path / "net"))
        y = load_export(tmp_path)(x)
    assert_close(y, numpy(x) @ numpy(gc.effective_weight(layer.weight, x.context)).T)
    assert all(numpy(param.grad(x.context)).any() for param in adapter.values())


def test_a_network_with_side_paths_is_certified_as_its_merged_copy(hybrid):
    net = freeze_all(
        ready(sequential(nn.Dense(512, "relu", in_units=512), nn.Dense(3, in_units=512)), hybrid)
    )
    moved(gc.parametrize(net, "0.weight", maps.LowRank(4)))
    x = normal(5, 512)
    labels = numpy(net(x)).argmax(axis=1)
    assert_close(gc.lipschitz.certify(net, x, labels), gc.lipschitz.certify(gc.freeze(net), x, labels))
