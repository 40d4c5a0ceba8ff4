"""The combinations that have failed at real widths, whichever ones the random networks happen to draw."""

import functools

import gluon_cdopt as gc
from gluon_cdopt import geometry, maps, transfers
from gluon_cdopt.lipschitz import BatchCentering, GroupSort
from gluon_cdopt.manifolds import Oblique, SpectralBall, Sphere
from tests.real_networks.float64 import EAGER, GRAPH, STATIC_GRAPH, assert_matches_float64
from tests.support import array, normal, ready, sequential

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

EVERY_WAY = [EAGER, GRAPH, STATIC_GRAPH]


def convolution(axes, channels=16, **options):
    return getattr(nn, f"Conv{axes}D")(channels, 3, padding=1, **options)


def after_inference(*layers, x):
    net = ready(sequential(*layers), init=mx.init.Xavier())
    net(x).wait_to_read()
    return net


def mapped_dense(weight_map):
    layer = nn.Dense(64, flatten=False)
    gc.parametrize(layer, "weight", weight_map)
    return layer


LAYERS = {
    "BatchCentering": BatchCentering,
    "BatchCentering along the last axis": functools.partial(BatchCentering, -1),
    "GroupSort": GroupSort,
    "GroupSort along the last axis": functools.partial(GroupSort, 4, -1),
    "MyDense": functools.partial(gc.MyDense, 8),
    "TensorReduction": functools.partial(gc.TensorReduction, 8),
    "ManifoldBilinear": functools.partial(gc.ManifoldBilinear, out_features=8),
    "ManifoldDense": functools.partial(gc.ManifoldDense, 64, flatten=False, manifold_class=Oblique),
    "Dense under LowRank": lambda: mapped_dense(maps.LowRank(1)),
    "Dense under Rotation": lambda: mapped_dense(maps.Rotation(2)),
    "HalfFourier": functools.partial(gc.HalfFourier, 4),
    "CovariancePooling": geometry.CovariancePooling,
}


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_between_convolutions(name, axes):
    x = normal(2, 16, *[4] * axes)
    net = after_inference(convolution(axes), LAYERS[name](), x=x)
    output_axes = net(x).ndim - 2
    if output_axes <= 3:
        net.add(ready(convolution(output_axes), init=mx.init.Xavier()))
        net(x)
    assert_matches_float64(net, x, EVERY_WAY, train_modes=[True])


CHANGES = {
    "LowRank": lambda net: gc.parametrize(net, "0.weight", maps.LowRank(2)),
    "WeightNorm": lambda net: gc.parametrize(net, "0.weight", maps.WeightNorm()),
    "a set whose A is the identity": lambda net: gc.constrain(net, "0.weight", SpectralBall),
    "a set without a transfer": lambda net: gc.constrain(
        net, "0.weight", Sphere, weight_var_transfer=transfers.identity
    ),
}


@pytest.mark.parametrize("groups", [2, 32])
@pytest.mark.parametrize("layer_class", [nn.Conv1D, nn.Conv2D, gc.ManifoldConv2DTranspose])
@pytest.mark.parametrize("change", CHANGES)
def test_a_grouped_kernel_that_inference_has_left_in_mkldnns_layout(change, layer_class, groups):
    x = normal(2, 32, 5) if layer_class is nn.Conv1D else normal(2, 32, 5, 5)
    net = after_inference(layer_class(32, 1, groups=groups), x=x)
    CHANGES[change](net)
    assert_matches_float64(net, x, [GRAPH, EAGER, GRAPH], train_modes=[True])


class PlusSquare(nn.HybridBlock):
    """A user's map, whose sum takes the weight directly."""

    def __init__(self, shape):
        super().__init__()
        self.root = self.params.get("root", shape=shape, init=mx.init.Normal(0.5))

    def hybrid_forward(self, F, weight, root):
        return F.elemwise_add(weight, F.square(root))


@pytest.mark.parametrize("grad_req", ["null", "add"])
@pytest.mark.parametrize("is_table", [False, True], ids=["Dense", "Embedding"])
@pytest.mark.parametrize("is_ours", [True, False], ids=["LowRank", "a user's map"])
def test_a_map_that_adds_to_a_frozen_or_accumulating_weight(is_ours, is_table, grad_req):
    layer = gc.ManifoldEmbedding(8, 8) if is_table else nn.Dense(8, use_bias=False)
    x = array(np.random.randint(8, size=(200, 8)))
    net = after_inference(layer, x=x)
    layer.weight.grad_req = grad_req
    gc.parametrize(net, "0.weight", maps.LowRank(4) if is_ours else PlusSquare((8, 8)))
    assert_matches_float64(net, x, EVERY_WAY)
