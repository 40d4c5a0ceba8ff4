"""lipschitz_bound is never below a Jacobian's norm, is close to it, and refuses what it cannot prove."""

import functools

import gluon_cdopt as gc
from gluon_cdopt.lipschitz import (
    BatchCentering,
    GroupSort,
    OrthogonalConv2D,
    Residual,
    _norms,
    lipschitz_bound,
)
from gluon_cdopt.manifolds import Sphere, Stiefel
from tests.lipschitz.jacobians import affine_jacobian, jacobian, singular_values, train_hard
from tests.support import array, normal, nudge, numpy, ready, sequential

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn
from mxnet.gluon.contrib.nn import HybridConcurrent

# A layer, one sample's shape, and the most by which the bound may exceed the norm.
AFFINE = {
    "dense": (lambda: nn.Dense(5), (2, 4), 1),
    "dense, last axis": (lambda: nn.Dense(7, flatten=False), (2, 4), 1),
    "constrained dense": (lambda: gc.ManifoldDense(5, manifold_class=Sphere), (4,), 1),
    "1-D": (lambda: nn.Conv1D(3, 4, padding=1), (2, 30), 1.05),
    "2-D": (lambda: nn.Conv2D(3, 3, padding=1), (2, 10, 9), 1.1),
    "3-D": (lambda: nn.Conv3D(2, 2, (1, 2, 1), 1), (1, 4, 5, 4), 1.1),
    "patches": (lambda: nn.Conv2D(3, 2, 3), (2, 5, 6), 1),
    "all options": (lambda: nn.Conv2D(4, (3, 2), (2, 3), (2, 1), (2, 1), groups=2), (4, 9, 7), 1.2),
    "orthonormal filters": (lambda: gc.ManifoldConv2D(9, 3, manifold_class=Stiefel), (1, 8, 8), 1.1),
    "transposed": (lambda: nn.Conv2DTranspose(4, 3, 2, 1, 1, groups=2, in_channels=2), (2, 6, 5), 1.1),
    "constrained transposed": (
        lambda: gc.ManifoldConv1DTranspose(3, 4, 2, manifold_class=Stiefel),
        (2, 9),
        1.1,
    ),
    "average": (lambda: nn.AvgPool2D(), (1, 4, 6), 1),
    "average, overlapping": (lambda: nn.AvgPool2D(3, 2, 1), (1, 9, 9), 1.4),
    "average, cut short": (lambda: nn.AvgPool2D(3, ceil_mode=True), (1, 4, 4), 9),
    "average, unpadded": (lambda: nn.AvgPool1D(3, 3, 2, count_include_pad=False), (1, 6), 1),
    "average, channels last": (lambda: nn.AvgPool2D((1, 3), layout="NHWC"), (2, 6, 4), 1),
    "global average": (lambda: nn.GlobalAvgPool3D(), (2, 2, 3, 4), 1),
    "batch norm": (lambda: nn.BatchNorm(), (3, 2), 1),
    "batch norm, no scale": (lambda: nn.BatchNorm(scale=False, epsilon=0.1), (3, 2), 1),
    "batch centering": (BatchCentering, (3, 2), 1),
    "residual": (lambda: Residual(nn.BatchNorm(scale=False)), (3, 2), 1),
    "long signal": (lambda: nn.Conv1D(2, 5, 2, 1, 3), (2, 260), 1.02),
    "large image": (lambda: nn.Conv2D(2, 2, padding=1), (1, 18, 18), 1.02),
    "flatten, dropout": (lambda: sequential(nn.Flatten(), nn.Dropout(0.5)), (2, 2), 1),
    "centred": (lambda: gc.CenteredLayer(axis=1), (4,), 1),
    "fourier": (lambda: gc.HalfFourier(6), (6,), 1),
}


def scrambled(layer, shape):
    ready(layer)(normal(1, *shape))
    for name, param in layer.collect_params().items():
        if getattr(param, "is_constrained", False):
            nudge(param, 0.2)
        else:
            values = np.random.standard_normal(param.shape)
            param.set_data(array(np.abs(values) if name.endswith("var") else values))
    return layer


@pytest.mark.parametrize("name", AFFINE)
def test_an_affine_layer_is_bounded_closely(name, mode):
    make, shape, slack = AFFINE[name]
    layer = scrambled(make(), shape)
    norm = singular_values(affine_jacobian(layer, shape)).max()
    assert norm * (1 - 1e-6) <= lipschitz_bound(layer, (1, *shape)) <= norm * slack * (1 + 1e-4)


def test_convolutions_and_averages_of_random_geometry(monkeypatch):
    monkeypatch.setattr(_norms, "MAX_ENTRIES", 64)
    for _ in range(60):
        size, stride, step, padding, room = np.random.randint([1, 1, 1, 0, 0], [5, 4, 4, 6, 5], (2, 5)).T
        size, stride, step, padding = (tuple(x.tolist()) for x in (size, stride, step, padding))
        shape = (
            2,
            *np.maximum(1, np.multiply(step, np.subtract(size, 1)) + 1 - np.multiply(2, padding) + room),
        )
        average = nn.AvgPool2D(
            size,
            stride,
            tuple(min(p, k // 2) for p, k in zip(padding, size)),
            ceil_mode=room[0] % 2 and all(np.less_equal(stride, np.subtract(size, np.floor_divide(size, 2)))),
            count_include_pad=bool(room[1] % 2),
        )
        for layer, sample in (nn.Conv2D(2, size, stride, padding, step), shape), (average, (1, *size + room)):
            norm = singular_values(affine_jacobian(scrambled(layer, sample), sample)).max()
            assert norm * (1 - 1e-6) <= lipschitz_bound(layer, (1, *sample)), (layer, sample)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.MaxPool2D(), (1, 4, 4)),
        (nn.MaxPool2D(3, 1, 1), (1, 5, 5)),
        (nn.MaxPool1D(3, 2, ceil_mode=True), (1, 6)),
        (nn.GlobalMaxPool2D(), (1, 3, 3)),
    ],
    ids=["disjoint", "dense", "overlapping", "global"],
)
def test_max_pooling_is_bounded_by_its_worst_lone_peak(layer, shape):
    responses = np.linalg.norm(affine_jacobian(layer, shape), axis=0)
    assert lipschitz_bound(layer, (1, *shape)) == pytest.approx(responses.max())


@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda name=name: nn.Activation(name)
            for name in ("relu", "sigmoid", "tanh", "softrelu", "softsign")
        ),
        *(lambda cls=cls, a=a: cls(a) for cls in (nn.LeakyReLU, nn.ELU, nn.Swish) for a in (0.5, 3.0)),
        lambda: nn.PReLU(mx.init.Constant(-2)),
        nn.SELU,
        nn.GELU,
        gc.ModReLU,
        lambda: nn.Dense(1, "sigmoid", weight_initializer=mx.init.Constant(2)),
    ],
)
def test_an_activation_is_bounded_by_its_steepest_slope(make):
    layer, points = ready(make()), np.arange(-8, 8, 2.0**-7)[:, None]
    steepest = np.abs(np.diff(numpy(layer(array(points))), axis=0)).max() * 2**7
    assert steepest * (1 - 1e-4) <= lipschitz_bound(layer, (1, 1)) <= steepest * 1.01


def test_batch_norm_with_relu():
    layer = ready(nn.BatchNormReLU(gamma_initializer=mx.init.Constant(-3)))
    assert lipschitz_bound(layer, (1, 8, 2, 2)) == pytest.approx(3, rel=1e-4)


def test_a_mixed_network_is_the_product_of_its_layers(mode, hybrid):
    body = sequential(nn.Conv2D(4, 3, padding=1, activation="relu"), nn.MaxPool2D(3, 2), nn.Flatten())
    net = ready(sequential(body, gc.MyDense(3)), hybrid)
    bound = lipschitz_bound(net, [1, 2, 5, 5])
    convolution = lipschitz_bound(body[0], (1, 2, 5, 5))
    assert type(bound) is float
    assert bound == pytest.approx(convolution * 2 * np.linalg.norm(numpy(net[1].weight), 2), rel=1e-4)
    assert singular_values(jacobian(net, np.random.standard_normal((2, 5, 5)))).max() <= bound
    with mx.autograd.record():
        assert lipschitz_bound(net, (3, 2, 5, 5)) == bound


def test_an_orthogonal_network_stays_at_one_through_hard_training(mode):
    net = sequential(
        *(OrthogonalConv2D(4, 3, padding=1, padding_mode="circular"), GroupSort()),
        *(OrthogonalConv2D(16, 2, 2), GroupSort(4), gc.ManifoldDense(10, manifold_class=Stiefel)),
    )
    train_hard(ready(net, hybrid=True), (4, 4, 4))
    values = singular_values(jacobian(net, np.random.standard_normal((4, 4, 4))))
    assert 0.99 < values.min() <= values.max() <= lipschitz_bound(net, (1, 4, 4, 4)) < 1.001


def test_it_holds_on_every_context():
    contexts = [mx.cpu(0), mx.cpu(1)]
    net = ready(sequential(nn.BatchNorm(in_channels=2, epsilon=1e-9), OrthogonalConv2D(2, 1)), ctx=contexts)
    net[0].running_var.data(contexts[1])[:] = 0.25
    assert lipschitz_bound(net, (1, 2, 3, 3)) == pytest.approx(2, rel=1e-4)
    net[1].mixing_weight.data(contexts[1])[:] *= -1
    with pytest.raises(ValueError, match=r"net\[1\].*copies"):
        lipschitz_bound(net, (1, 2, 3, 3))


def test_an_act_that_the_layer_never_applies_does_not_count():
    layer = nn.Flatten()
    layer.act = nn.Activation("sigmoid")
    assert lipschitz_bound(layer, (1, 4)) == 1


def test_it_changes_neither_statistics_nor_the_random_stream():
    net = ready(sequential(nn.BatchNorm(in_channels=3), nn.Dropout(0.5)))
    mx.random.seed(1)
    with mx.autograd.record():
        lipschitz_bound(net, (4, 3))
    drawn = mx.nd.random.uniform().asscalar()
    mx.random.seed(1)
    assert drawn == mx.nd.random.uniform().asscalar() and not numpy(net[0].running_mean).any()


class Doubling:
    def hybrid_forward(self, F, x, **weights):
        return 2 * super().hybrid_forward(F, x, **weights)


class DoubledDense(Doubling, nn.Dense):
    pass


class CalledTwice(nn.HybridSequential):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Skipping(nn.HybridSequential):
    def forward(self, x):
        return x + super().forward(x)


class OwnHelper(OrthogonalConv2D):
    def _kernel(self, **weights):
        return 2 * super()._kernel(**weights)


class Tripling(nn.HybridBlock):
    lipschitz_constant = 3

    def hybrid_forward(self, F, x):
        return 3 * x


class DoubledTripling(Doubling, Tripling):
    pass


class PlusInput(nn.HybridBlock):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def hybrid_forward(self, F, x):
        return x + self.body(x)

    def lipschitz_constant(self, input_shape):
        return 1 + lipschitz_bound(self.body, input_shape)


def changed(change, make=lambda: nn.Dense(4)):
    layer = make()
    change(layer)
    return layer


UNPROVABLE = {
    "no bound is known": [
        nn.LayerNorm,
        lambda: nn.HybridLambda("tanh"),
        lambda: gc.TensorReduction(2),
        DoubledTripling,
    ],
    "replaces hybrid_forward": [
        lambda: DoubledDense(4),
        HybridConcurrent,
        lambda: changed(lambda layer: setattr(layer, "hybrid_forward", lambda F, x, **_: 2 * x)),
    ],
    "replaces forward": [Skipping, lambda: changed(lambda layer: setattr(layer, "forward", lambda x: 2 * x))],
    "replaces __call__": [CalledTwice],
    "replaces _kernel": [lambda: OwnHelper(4, 1)],
    "hook": [
        lambda: changed(lambda layer: layer.register_forward_hook(print)),
        lambda: changed(lambda layer: layer.register_forward_pre_hook(print)),
        lambda: changed(lambda layer: layer.register_forward_hook(print), Tripling),
    ],
    "its act": [lambda: changed(lambda layer: setattr(layer, "act", lambda x: 2 * x))],
}


@pytest.mark.parametrize(
    ("cause", "make"), [(c, make) for c, makers in UNPROVABLE.items() for make in makers]
)
def test_a_block_that_it_cannot_vouch_for_is_named(cause, make):
    block = make()
    net = sequential(nn.Flatten(), sequential(block))
    net.initialize()
    with pytest.raises(TypeError, match=rf"net\[1\]\[0\] \({type(block).__name__} {block.name}\).*{cause}"):
        lipschitz_bound(net, (1, 4))


def test_a_subclass_that_only_builds_and_prints_is_covered():
    class Stack(nn.Sequential):
        def __init__(self):
            super().__init__()
            self.add(nn.LeakyReLU(2))
            self.last = nn.LeakyReLU(3)

        def __repr__(self):
            return "Stack"

    assert lipschitz_bound(Stack(), (1, 4)) == 6


def test_a_block_may_state_its_constant(mode, hybrid):
    halving = nn.HybridLambda(lambda F, x: x / 2)
    halving.lipschitz_constant = 0.5
    net = ready(sequential(PlusInput(Tripling()), halving), hybrid)
    net(normal(1, 4))
    assert lipschitz_bound(net, (1, 4)) == 2
    halving.lipschitz_constant = float("nan")
    with pytest.raises(ValueError, match=r"lipschitz_constant of net\[1\]"):
        lipschitz_bound(net, (1, 4))


def swap_in_a_copy(net):
    net[0].register_child(gc.freeze(net[0][1]), "1")


# The first two leave the output as it was on small inputs, or on all.
CHANGES = {
    "a layer that is linear near zero": lambda net: net[0].add(nn.LeakyReLU(1), nn.Activation("tanh")),
    "a copy with the same names": swap_in_a_copy,
    "a setting": lambda net: setattr(net[0][2], "_alpha", 0.5),
    "a sigmoid": lambda net: net[0].add(nn.Activation("sigmoid")),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("Dense", [nn.Dense, functools.partial(gc.ManifoldDense, manifold_class=Sphere)])
def test_a_graph_that_is_older_than_its_layers_is_refused(change, Dense, mode):
    net = ready(sequential(sequential(Dense(4), nn.PReLU(mx.init.One()), nn.LeakyReLU(1))), hybrid=True)
    net(normal(1, 4))
    assert lipschitz_bound(net, (1, 4)) > 0
    CHANGES[change](net)
    outer = nn.Sequential()
    outer.add(net)
    with pytest.raises(ValueError, match=r"net\.0 .*hybridize"):
        lipschitz_bound(outer, (1, 4))
    net.hybridize()
    assert lipschitz_bound(net, (1, 4)) > 0


def test_a_graph_that_was_traced_in_training_on_a_large_batch_is_kept(mode, tmp_path):
    net = sequential(OrthogonalConv2D(16, 3, padding=1), GroupSort(), BatchCentering(), nn.Dropout(0.5))
    net.add(Residual(OrthogonalConv2D(16, 1)), nn.MaxPool2D(4), gc.ManifoldDense(64, manifold_class=Stiefel))
    with mx.autograd.record():
        ready(net, hybrid=True)(normal(64, 1, 16, 16))
    assert lipschitz_bound(net, (1, 1, 16, 16)) == pytest.approx(1, abs=1e-3)
    net.export(str(tmp_path / "net"))


@pytest.mark.parametrize("scale", [1e-170, 1e170])
@pytest.mark.parametrize("make", [lambda: nn.Dense(3), lambda: nn.Conv1D(2, 3)], ids=["dense", "convolution"])
def test_the_bound_scales_with_the_weights_to_the_ends_of_float64(make, scale):
    layer, shape = make(), (1, 2, 5)
    ready(layer)(normal(*shape))
    layer.cast("float64")
    bound = lipschitz_bound(layer, shape)
    layer.weight.set_data(layer.weight.data() * array([scale], "float64"))
    assert lipschitz_bound(layer, shape) / scale == pytest.approx(bound)


def test_a_product_that_leaves_float64_is_still_an_upper_bound():
    def chain(*gains):
        net = ready(sequential(*(nn.Dense(1, in_units=1, dtype="float64") for _ in gains)))
        for layer, gain in zip(net, gains):
            layer.weight.set_data(array([[gain]], "float64"))
        return lipschitz_bound(net, (1, 1))

    assert chain(1e-170, 1e-170, 1e170, 1e170) >= 1
    assert chain(1e170, 1e170) == np.inf and chain(1e170, 1e170, 0) >= 0


def test_a_huge_batch_costs_nothing():
    class Seeing(Tripling):
        def lipschitz_constant(self, input_shape):
            return input_shape[0]

    net = sequential(nn.MaxPool2D(), gc.CenteredLayer(), GroupSort(4, axis=0), Seeing())
    assert lipschitz_bound(net, (10**12, 3, 32, 32)) == 10**12


def test_a_block_that_merges_samples_gets_the_whole_batch():
    merging = nn.HybridLambda(lambda F, x: x.reshape((1, 1, -1)))
    merging.lipschitz_constant = 1
    assert lipschitz_bound(sequential(merging, nn.MaxPool1D(4, 1)), (8, 4)) == 2


def test_a_large_image_needs_no_more_decompositions_than_a_small_one(monkeypatch):
    orthogonal = ready(
        sequential(OrthogonalConv2D(8, 3, in_channels=2), OrthogonalConv2D(4, 3, 2, in_channels=8))
    )
    sizes, decompose = [], np.linalg.eigvalsh
    monkeypatch.setattr(np.linalg, "eigvalsh", lambda x: sizes.append(x[..., 0, 0].size) or decompose(x))
    for net, most in (orthogonal, 10), (gc.freeze(orthogonal), 20), (ready(nn.Conv2D(2, 3)), 600):
        sizes.clear()
        lipschitz_bound(net, (1, 2, 200, 200))
        assert 0 < sum(sizes) <= most


def test_a_transposed_convolution_that_mxnet_gets_wrong_is_refused():
    stock, twin = (Conv(1, 3, 2, dilation=3) for Conv in (nn.Conv2DTranspose, gc.ManifoldConv2DTranspose))
    for layer in stock, twin:
        ready(layer).cast("float64")
    with pytest.raises(ValueError, match="stride with a dilation"):
        lipschitz_bound(stock, (1, 1, 4, 4))
    bound = lipschitz_bound(twin, (1, 1, 4, 4))
    assert singular_values(affine_jacobian(twin, (1, 4, 4), "float64")).max() <= bound


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Dense(2, weight_initializer=mx.init.Constant(np.nan)), "NaN"),
        (lambda: nn.Dense(2, "relu", bias_initializer=mx.init.Constant(np.nan)), "NaN"),
        (lambda: Residual(nn.Dense(1)), r"turns the shape \(1, 4\) into \(1, 1\)"),
        (lambda: nn.BatchNorm(running_variance_initializer=mx.init.Constant(-1)), "not positive"),
        (lambda: nn.Dense(2, in_units=3), r"cannot take an input of shape \(1, 4\)"),
    ],
)
def test_bad_weights_and_shapes_are_named(make, message):
    with pytest.raises(ValueError, match=rf"net\[0\].*{message}"):
        lipschitz_bound(ready(sequential(make())), (1, 4))


def test_modrelu_has_no_bound_once_it_jumps():
    layer = ready(gc.ModReLU(2))
    layer.bias.set_data(array([-1, 0.1]))
    with pytest.raises(ValueError, match="jumps"):
        lipschitz_bound(layer, (1, 2))
