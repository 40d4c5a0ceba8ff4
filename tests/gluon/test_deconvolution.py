"""Transposed convolutions against the adjoint of a convolution, and reading their weights."""

import copy
import time

import gluon_cdopt as gc
from gluon_cdopt import ManifoldConv2DTranspose, constrain, freeze, transfers
from gluon_cdopt.manifolds import Euclidean, Sphere
from tests.support import array, assert_close, normal, numpy, ready, repickled

import mxnet as mx
import numpy as np
import pytest


def adjoint(x, weight, bias, strides, padding, output_padding, dilation, groups):
    """Each tap sends each input pixel back to the place that a convolution would have read it from."""
    kernel, lengths = np.array(weight.shape[2:]), np.array(x.shape[2:])
    spans = (lengths - 1) * strides + 1
    y = np.zeros((len(x), len(bias), *(spans + (kernel - 1) * dilation + output_padding)))
    for tap in np.ndindex(*kernel):
        starts, pairs = np.multiply(tap, dilation), zip(np.split(x, groups, 1), np.split(weight, groups))
        parts = [np.einsum("ni...,io->no...", pixels, filters[(..., *tap)]) for pixels, filters in pairs]
        y[(..., *map(slice, starts, starts + spans, strides))] += np.concatenate(parts, axis=1)
    return (y[(..., *map(slice, padding, np.subtract(y.shape[2:], padding)))].T + bias[:, None]).T


# The kernel, strides, padding, output padding, dilation and groups.
GEOMETRIES = [
    ((2,), (3,), (2,), (0,), (1,), 1),
    ((3,), (2,), (3,), (1,), (3,), 2),
    ((2, 2), (2, 2), (0, 0), (0, 0), (2, 2), 1),
    ((1, 3), (3, 1), (1, 0), (2, 0), (1, 2), 2),
    ((2, 1, 2), (3, 2, 1), (2, 1, 0), (1, 0, 0), (1, 1, 1), 2),
]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_trained_frozen_and_free_layers_are_the_adjoint_of_a_convolution(geometry, mode, hybrid, dtype):
    layer_class = getattr(gc, f"ManifoldConv{len(geometry[0])}DTranspose")
    x = normal(2, 4, *(6, 3, 2)[: len(geometry[0])], dtype=dtype)
    for manifold_class in Sphere, Euclidean:
        layer = layer_class(6, *geometry, bias_initializer="uniform", manifold_class=manifold_class)
        layer.cast(dtype)
        ready(layer, hybrid)(x)
        expected = adjoint(numpy(x), numpy(layer.weight), numpy(layer.bias), *geometry[1:])
        for net in layer, freeze(layer):
            x.attach_grad()
            with mx.autograd.record():
                y = net(x)
            y.backward(y)
            assert_close(y, expected)
            linear_part = (expected.T - numpy(layer.bias)[:, None]).T
            assert_close(np.vdot(numpy(x.grad), numpy(x)), np.vdot(expected, linear_part), 1e-4)


def test_a_stock_layer_stays_right_once_it_is_frozen_and_cast():
    layer, x = ready(mx.gluon.nn.Conv1DTranspose(2, 2, 2, dilation=2, in_channels=3), True), normal(1, 3, 4)
    constrain(layer, "weight", Sphere)
    frozen = freeze(layer)
    frozen(x)
    frozen.cast("float64")
    assert_close(frozen(x.astype("float64")), layer(x))


def on_the_sphere(layer):
    constrain(layer, "weight", Sphere, weight_var_transfer=transfers.identity)
    return layer


@pytest.mark.parametrize("read", [on_the_sphere, freeze, copy.deepcopy, repickled])
def test_a_weight_is_read_only_after_running_operators_end(read, monkeypatch):
    """`Deconvolution` swaps its weight's axes in place while the engine thinks that it only reads.

    Only waiting for every operator is then safe. Here the weight stays swapped until someone does.
    """
    layer = ready(ManifoldConv2DTranspose(4, 3, in_channels=2))
    weight = np.random.standard_normal(layer.weight.shape)
    weight /= np.linalg.norm(weight)
    storage, waitall = layer.weight.data(), mx.nd.waitall
    storage[:] = array(weight.swapaxes(0, 1).reshape(weight.shape))

    def let_the_operator_end():
        monkeypatch.undo()
        storage[:] = array(weight)
        waitall()

    monkeypatch.setattr(mx.nd, "waitall", let_the_operator_end)
    result = read(layer)
    monkeypatch.undo()
    assert_close(result.weight, weight)


def frozen_twin():
    return freeze(ready(ManifoldConv2DTranspose(32, 3, in_channels=16, manifold_class=Sphere)))


def free_twin():
    return ready(ManifoldConv2DTranspose(32, 3, in_channels=16))


def stock_layer_with_a_merged_map():
    layer = ready(mx.gluon.nn.Conv2DTranspose(32, 3, in_channels=16))
    gc.parametrize(layer, "weight", gc.maps.Scale(2))
    gc.unparametrize(layer, "weight")
    return layer


READS = [lambda param: param.data(), lambda param: param.list_data()[0], gc.raw_weight, gc.effective_weight]


@pytest.mark.parametrize("is_recorded", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("build", [frozen_twin, free_twin, stock_layer_with_a_merged_map])
def test_a_plain_weight_reads_right_just_after_a_call(build, is_recorded, hybrid):
    layer, x = build(), normal(8, 16, 64, 64)
    layer.hybridize(hybrid)
    weight = numpy(layer.weight)
    for read in READS * 3:
        with mx.autograd.record() if is_recorded else mx.autograd.pause():
            layer(x)
        time.sleep(0.001)  # Let the operator start.
        np.testing.assert_array_equal(read(layer.weight).asnumpy(), weight)
