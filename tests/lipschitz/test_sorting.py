"""GroupSort, against NumPy's sort."""

from gluon_cdopt.lipschitz import GroupSort, sorting
from tests.lipschitz.jacobians import jacobian
from tests.support import (
    array,
    assert_close,
    assert_current_kind,
    exported_operators,
    normal,
    numpy,
    ready,
    sequential,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn


def order(x, size, axis):
    """For each output, the index along `axis` of the input that it is."""
    runs = np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis] // size, size)
    indices = runs.argsort() + np.arange(0, x.shape[axis], size)[:, None]
    return np.moveaxis(indices.reshape(np.moveaxis(x, axis, -1).shape), -1, axis)


@pytest.mark.parametrize(
    ("shape", "size", "axis"),
    [
        ((3, 4), 2, 1),
        ((2, 6, 3, 5), 2, 1),
        ((2, 6, 3, 5), 3, 1),
        ((2, 3, 4), 2, -1),
        ((2, 3, 4, 2), 4, -2),
        ((2, 3, 3, 4), 2, 3),
        ((6,), 2, 0),
        ((6,), 3, -1),
        ((2, 3), 1, 1),
    ],
    ids=str,
)
def test_it_sorts_exactly_and_hands_each_gradient_back(shape, size, axis, mode, hybrid, dtype):
    layer, x, slopes = ready(GroupSort(size, axis), hybrid), *(normal(*shape, dtype=dtype) for _ in range(2))
    x.attach_grad("add")
    for _ in range(2):
        with mx.autograd.record():
            y = layer(x)
        y.backward(slopes)
    indices = order(numpy(x), size, axis)
    assert_current_kind(y)
    assert_close(y, np.take_along_axis(numpy(x), indices, axis), 0)
    assert_close(np.take_along_axis(numpy(x.grad), indices, axis), 2 * numpy(slopes), 0)


@pytest.mark.parametrize("size", [2, 3])
def test_the_jacobian_is_a_permutation_at_ties(size, hybrid):
    matrix = jacobian(ready(GroupSort(size), hybrid), np.zeros(6))
    assert_close(matrix @ matrix.T, np.eye(6), 0)


@pytest.mark.parametrize(("size", "by_convolution"), [(2, False), (2, True), (4, False)])
@pytest.mark.parametrize(
    "flags", [{}, {"static_alloc": True, "static_shape": True}], ids=["dynamic", "static"]
)
def test_between_convolutions_wide_enough_for_mkldnns_own_layout(
    size, by_convolution, flags, mode, monkeypatch, tmp_path
):
    monkeypatch.setattr(sorting, "MIN_ENTRIES_TO_CONVOLVE", 0 if by_convolution else 2**30)
    net = ready(sequential(nn.Conv2D(32, 3), GroupSort(size), nn.Conv2D(16, 3)), ctx=mx.cpu(1))
    x, slopes = np.random.standard_normal((2, 16, 7, 6)), np.random.standard_normal((2, 16, 3, 2))
    x[0] = 0  # Nothing but ties.

    def results(dtype):
        inputs = array(x, dtype, mx.cpu(1))
        inputs.attach_grad()
        net.cast(dtype)
        with mx.autograd.record():
            y = net(inputs)
        y.backward(array(slopes, dtype, mx.cpu(1)))
        return [numpy(z) for z in (y, net(inputs), inputs.grad, net[0].weight.grad())]

    eager = results("float32")
    net.hybridize(**flags)
    results("float32")  # Inference leaves weights in MKLDNN's layout.
    traced = results("float32")
    assert exported_operators(net, tmp_path).count("Convolution") == 2 + 2 * by_convolution
    traced_double = results("float64")
    net.hybridize(False)
    for *others, expected in zip(eager, traced, traced_double, results("float64")):  # MKLDNN has no float64.
        for other in others:
            assert_close(other, expected)


@pytest.mark.parametrize("axis", [1, -1])
def test_groups_never_reach_across_samples(axis, hybrid):
    layer = ready(GroupSort(axis=axis), hybrid)
    with pytest.raises(ValueError, match=r"multiple of group_size=2.*\(4, 5\)"):
        layer(normal(4, 5))
    layer(normal(4, 6))
    with pytest.raises(mx.MXNetError if hybrid else ValueError):
        layer(normal(4, 5)).wait_to_read()


def test_bad_arguments():
    with pytest.raises(ValueError, match="group_size"):
        GroupSort(0)
    with pytest.raises(TypeError, match="axis"):
        GroupSort(axis=1.0)
    with pytest.raises(ValueError, match="axis 2"):
        GroupSort(axis=2)(normal(2, 2))
