"""Orthogonal convolutions, against the singular values of their full Jacobians and against stock layers."""

import copy
import pickle

import gluon_cdopt as gc
from gluon_cdopt.lipschitz import GroupSort, OrthogonalConv1D, OrthogonalConv2D, lipschitz_bound, sorting
from gluon_cdopt.manifolds import Stiefel
from tests.lipschitz.jacobians import affine_jacobian, singular_values, train_hard
from tests.support import (
    array,
    assert_close,
    assert_current_kind,
    assert_gradient,
    exported_operators,
    load_export,
    normal,
    nudge,
    numpy,
    ready,
    sequential,
)

import mxnet as mx
import numpy as np
import onnxruntime
import pytest
from mxnet.gluon import nn

# Input channels, and arguments whose padding leaves a side of 6 divided by the stride.
SHAPES = {
    "equal": (4, {"channels": 4, "kernel_size": 3, "padding": 1}),
    "odd, growing": (3, {"channels": 5, "kernel_size": 5, "padding": 2}),
    "shrinking": (5, {"channels": 2, "kernel_size": 3, "padding": 1}),
    "one to one": (1, {"channels": 1, "kernel_size": 3, "padding": 1}),
    "from one": (1, {"channels": 4, "kernel_size": (3, 1), "padding": (1, 0)}),
    "to one": (3, {"channels": 1, "kernel_size": (1, 3), "padding": (0, 1)}),
    "pointwise": (2, {"channels": 3, "kernel_size": 1}),
    "patches": (2, {"channels": 3, "kernel_size": 2, "strides": 2}),
    "strided": (3, {"channels": 4, "kernel_size": 3, "strides": 2, "padding": 1}),
    "strided, growing": (1, {"channels": 13, "kernel_size": 4, "strides": 2, "padding": 1}),
    "two strides": (2, {"channels": 6, "kernel_size": (3, 5), "strides": (1, 3), "padding": 1}),
    "dilated": (2, {"channels": 2, "kernel_size": 2, "dilation": 2, "padding": 1}),
    "dilated, strided": (2, {"channels": 3, "kernel_size": 3, "strides": 2, "dilation": 3, "padding": 3}),
    "groups": (4, {"channels": 6, "kernel_size": 3, "padding": 1, "groups": 2}),
    "groups, strided": (4, {"channels": 6, "kernel_size": 3, "strides": 2, "padding": 1, "groups": 2}),
    "1-D": (3, {"channels": 5, "kernel_size": 5, "padding": 2}),
    "1-D patches": (2, {"channels": 3, "kernel_size": (3,), "strides": 3}),
    "1-D, all options": (
        4,
        {"channels": 6, "kernel_size": 3, "strides": 2, "dilation": 3, "padding": 3, "groups": 2},
    ),
}
# One for each way of assembling a kernel.
WAYS = ["odd, growing", "shrinking", "patches", "groups, strided", "1-D, all options"]


def build(name, **options):
    """A layer with deferred channels, and the shape of one sample."""
    in_channels, arguments = SHAPES[name]
    if name.startswith("1-D"):
        return OrthogonalConv1D(**arguments, **options), (in_channels, 6)
    return OrthogonalConv2D(**arguments, **options), (in_channels, 6, 6)


def factors(net):
    return list(net.collect_params(".*weight").values())


@pytest.mark.parametrize("name", SHAPES)
def test_every_singular_value_is_one_before_and_after_hard_training(name):
    layer, shape = build(name, padding_mode="circular")
    before = affine_jacobian(ready(layer, hybrid=True), shape)
    train_hard(layer, shape)
    after = affine_jacobian(layer, shape)
    assert name == "one to one" or np.abs(after - before).max() > 0.1
    for matrix in before, after:
        assert 1 - 2e-3 < singular_values(matrix).min() <= singular_values(matrix).max() < 1 + 1e-5
    assert singular_values(after).max() <= lipschitz_bound(layer, (1, *shape)) < 1 + 1e-4


@pytest.mark.parametrize("name", SHAPES)
def test_zero_padding_never_expands_even_off_the_manifold(name):
    layer, (channels, *sides) = build(name, use_bias=False)
    shape = (channels, 7, 5)[: 1 + len(sides)]
    ready(layer)(normal(1, *shape))
    for factor in factors(layer):
        nudge(factor, 0.15)
    largest = singular_values(affine_jacobian(layer, shape)).max()
    assert 0.5 < largest <= lipschitz_bound(layer, (1, *shape)) < 1 + 1e-4


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "one to one"])
def test_every_tap_of_the_kernel_is_used(name):
    layer, shape = build(name)
    ready(layer)(normal(1, *shape))
    assert np.abs(numpy(gc.freeze(layer).weight)).max(axis=(0, 1)).min() > 1e-6


def test_one_channel_gives_the_centred_kernel():
    layer = ready(OrthogonalConv2D(1, 5, padding=2))
    x = normal(2, 1, 4, 4)
    assert_close(np.abs(numpy(layer(x))), np.abs(numpy(x)))


@pytest.mark.parametrize("name", WAYS)
def test_freezing_gives_a_stock_convolution(name, mode, hybrid, tmp_path):
    layer, shape = build(name, activation="tanh", bias_initializer="ones")
    Conv = nn.Conv1D if len(shape) == 2 else nn.Conv2D
    net, x = ready(sequential(Conv(shape[0], 1), layer), hybrid), normal(2, *shape)
    train_hard(net, shape, steps=1)
    frozen = gc.freeze(gc.freeze(net))
    frozen.save_parameters(str(tmp_path / "frozen.params"))
    stock = sequential(Conv(shape[0], 1), Conv(**SHAPES[name][1], activation="tanh"))
    stock.load_parameters(str(tmp_path / "frozen.params"))
    assert_current_kind(net(x))
    assert_close(frozen(x), stock(x))
    assert_close(net(x), stock(x), 2e-3)
    assert gc.feasibility_report(net) and not gc.feasibility_report(frozen)
    assert 1 <= lipschitz_bound(frozen[1], (1, *shape)) < 1 + 1e-4
    if hybrid:
        assert exported_operators(frozen, tmp_path) == ["Convolution", "Convolution", "Activation"]


def test_any_block_may_prepare_its_frozen_copy():
    class Cached(gc.ManifoldDense):
        def on_freeze(self):
            self.found = numpy(self.weight)

    net = ready(sequential(Cached(2, in_units=3, manifold_class=Stiefel)))
    found = gc.freeze(net)[0].found
    assert_close(found @ found.T, np.eye(2))
    assert not hasattr(net[0], "found")


def test_circular_padding_is_numpys_wrap():
    layer = ready(OrthogonalConv2D(3, (3, 5), padding=(1, 2), padding_mode="circular", use_bias=False))
    x = np.random.standard_normal((2, 2, 4, 5))
    y = layer(array(x))
    wrapped = array(np.pad(x, [(0, 0), (0, 0), (1, 1), (2, 2)], mode="wrap"))
    kernel = gc.freeze(layer).weight.data()
    assert_close(y, mx.nd.Convolution(wrapped, kernel, kernel=(3, 5), num_filter=3, no_bias=True))


@pytest.mark.parametrize("name", WAYS)
@pytest.mark.parametrize("flags", [{"active": False}, {"static_alloc": True}], ids=["eager", "static"])
def test_gradients_accumulate_over_uses_and_batches(name, flags, mode):
    layer, shape = build(name, padding_mode="circular")

    class Twice(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def hybrid_forward(self, F, x):
            return self.layer(x) * self.layer(x * x)

    net, x = ready(Twice()), normal(2, *shape)
    slopes = np.random.standard_normal(net(x).shape)
    for factor in factors(net):
        nudge(factor)
    exact = copy.deepcopy(net)
    exact.cast("float64")
    net.collect_params().setattr("grad_req", "add")
    net.hybridize(**flags)
    x.attach_grad("add")
    for _ in range(2):
        with mx.autograd.record():
            y = net(x)
        y.backward(array(slopes / 2))

    def objective(inputs):
        return np.vdot(numpy(exact(array(inputs, "float64"))), slopes)

    assert_gradient(x.grad, objective, numpy(x), 1e-5)
    for factor, twin in zip(factors(net), factors(exact)):

        def of_factor(values, twin=twin):
            twin.set_data(array(values, "float64"))
            return objective(numpy(x))

        assert_gradient(factor.grad(), of_factor, numpy(factor), 1e-5)
        twin.set_data(array(numpy(factor), "float64"))


@pytest.mark.parametrize("name", WAYS)
def test_a_checkpoint_tells_a_new_layer_its_channels(name, mode, tmp_path):
    (layer, shape), path = build(name), str(tmp_path / "layer.params")
    x = normal(2, *shape)
    y = ready(layer, hybrid=True)(x)
    layer.save_parameters(path)
    loaded = build(name)[0]
    loaded.load_parameters(path)
    layer.export(str(tmp_path / "net"))
    for other in gc.freeze(loaded), loaded, pickle.loads(pickle.dumps(layer)), load_export(tmp_path):
        assert_close(other(x), y)


def test_shared_factors_become_one_shared_kernel():
    first = OrthogonalConv2D(4, 3, padding=1)
    net = ready(sequential(OrthogonalConv2D(4, 3, params=first.params), first, first), hybrid=True)
    x = normal(2, 4, 5, 5)
    y, frozen = net(x), gc.freeze(net)
    assert frozen[0].weight is frozen[1].weight and len(frozen.collect_params().keys()) == 2
    assert_close(frozen(x), y)


def test_other_contexts_and_float64(mode, hybrid):
    contexts = [mx.cpu(1), mx.cpu(2)]
    net = sequential(build("strided", padding_mode="circular")[0], GroupSort())
    net.cast("float64")
    ready(net, hybrid, ctx=contexts)
    batches = [normal(2, 3, 6, 6, dtype="float64", ctx=ctx) for ctx in contexts]
    trainer = gc.ManifoldTrainer(net.collect_params(), "sgd", {"learning_rate": 0.1}, tolerance=1e-10)
    with mx.autograd.record():
        outputs = [net(x) for x in batches]
    mx.autograd.backward(outputs)
    trainer.step(4)
    for x in batches:
        y = gc.freeze(net)(x)
        assert (y.ctx, y.dtype) == (x.ctx, np.float64)
        assert_close(y, net(x), 1e-9)
    assert lipschitz_bound(net, (1, 3, 6, 6)) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("padding_mode", ["zeros", "circular"])
def test_a_frozen_network_runs_in_onnx(padding_mode, mode, tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "MIN_ENTRIES_TO_CONVOLVE", 0)  # The first sort is then by convolutions.
    net = sequential(
        *(OrthogonalConv2D(16, 3, padding=1, padding_mode=padding_mode), GroupSort()),
        *(OrthogonalConv2D(6, 3, 2, 1, padding_mode=padding_mode), GroupSort(), GroupSort(axis=-1)),
        *(gc.ManifoldDense(8, manifold_class=Stiefel), GroupSort(), GroupSort(axis=-1)),
    )
    x = normal(5, 3, 8, 8)
    y, frozen = ready(net, hybrid=True)(x), gc.freeze(net)
    frozen(x[:2])
    frozen.export(str(tmp_path / "net"))
    files = [str(tmp_path / name) for name in ("net-symbol.json", "net-0000.params", "net.onnx")]
    any_batch = {"dynamic": True, "dynamic_input_shapes": [(None, 3, 8, 8)]}
    mx.onnx.export_model(*files[:2], [(2, 3, 8, 8)], [np.float32], files[2], **any_batch)
    assert_close(onnxruntime.InferenceSession(files[2]).run(None, {"data": x.asnumpy()})[0], y)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kernel_size": (3, 1), "strides": 2}, ValueError, "smaller than strides"),
        ({"strides": 2, "dilation": 2}, ValueError, "common factor"),
        ({"padding": 2, "padding_mode": "circular"}, ValueError, r"repeat outputs.*at most \(1, 1\)"),
        ({"kernel_size": 2, "padding": 1, "padding_mode": "circular"}, ValueError, "repeat outputs"),
        ({"padding_mode": "reflect"}, ValueError, "padding_mode.*'reflect'"),
        ({"padding": -1}, ValueError, "padding must"),
        ({"padding": "same"}, TypeError, "padding must"),
        ({"kernel_size": (3, 3, 3)}, ValueError, "kernel_size must"),
        ({"channels": 0}, ValueError, "channels must"),
        ({"groups": 3}, ValueError, "groups=3 must divide"),
        ({"activation": np.tanh}, TypeError, "activation must be a name"),
        ({"layout": "NHWC"}, ValueError, "layout"),
    ],
    ids=str,
)
def test_what_cannot_be_orthogonal_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        OrthogonalConv2D(**{"channels": 4, "kernel_size": 3, **arguments})


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 3, 7, 6), "multiples of strides"), ((1, 2, 6, 6), "in_channels=3"), ((3, 6, 6), "in_channels=3")],
)
def test_a_wrong_input_is_explained(shape, message, hybrid):
    net = ready(sequential(build("strided", padding_mode="circular", in_channels=3)[0]), hybrid)
    with pytest.raises(ValueError, match=message):
        net(normal(*shape))


@pytest.mark.parametrize("sides", [(7, 8), (8, 7)])
def test_a_graph_also_refuses_to_wrap_what_the_stride_does_not_divide(sides):
    net = ready(sequential(build("strided", padding_mode="circular")[0]), hybrid=True)
    net(normal(1, 3, 8, 8))
    with pytest.raises(mx.MXNetError):
        net(normal(1, 3, *sides)).wait_to_read()


def test_it_prints_its_settings():
    assert repr(build("groups", padding_mode="circular", in_channels=4)[0]) == (
        "OrthogonalConv2D(4 -> 6, kernel_size=(3, 3), stride=(1, 1), padding=(1, 1), padding_mode=circular, "
        "groups=2, manifold=Stiefel)"
    )
