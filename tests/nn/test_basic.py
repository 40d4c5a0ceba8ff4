"""The layers of the "Custom Layers" lesson."""

from gluon_cdopt import CenteredLayer, HalfFourier, MyDense, TensorReduction
from tests.nn.cases import half_fourier
from tests.support import array, assert_close, normal, numpy, ready, sequential

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn


def test_the_numbers_printed_in_dive_into_deep_learning(hybrid):
    def stack(*layers):
        net = nn.HybridSequential() if hybrid else nn.Sequential()
        net.add(*layers)
        return ready(net, hybrid)

    mx.npx.set_np()
    mx.random.seed(0)
    uniform = mx.np.random.uniform
    assert_close(CenteredLayer()(mx.np.array([1, 2, 3, 4, 5])), [-2, -1, 0, 1, 2], 0)
    assert abs(stack(nn.Dense(128), CenteredLayer())(uniform(size=(4, 8))).mean()) < 1e-8
    dense = MyDense(units=3, in_units=5)
    shapes = [(name[len(dense.prefix) :], param.shape) for name, param in dense.params.items()]
    assert shapes == [("weight", (5, 3)), ("bias", (3,))]
    assert_close(ready(dense, hybrid)(uniform(size=(2, 5))), [[0, 0.01633355, 0], [0, 0.01581812, 0]], 2e-8)
    net = stack(MyDense(8, in_units=64), MyDense(1, in_units=8))
    assert_close(net(uniform(size=(2, 64))), [[0.06508517], [0.0615553]], 2e-8)


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
@pytest.mark.parametrize("kind", ["int32", "int64", "uint8", "float64"])
def test_centering_along_axes_does_not_truncate(axis, kind, mode, hybrid):
    values = np.random.randint(10, size=(2, 3, 4))
    centered = ready(CenteredLayer(axis), hybrid)(array(values, kind))
    assert_close(centered, values - values.mean(axis, keepdims=True))


@pytest.mark.parametrize("n", [2, 3, 16])
def test_half_fourier_of_a_lone_signal(n, mode, hybrid):
    signal = np.arange(n) ** 2
    assert_close(ready(HalfFourier(n), hybrid)(array(signal, "int32")), half_fourier(signal))


def test_half_fourier_has_nothing_to_train_and_follows_cast():
    net = ready(sequential(HalfFourier(8)), hybrid=True)
    net(normal(2, 8))
    net.cast("float64")
    x = normal(2, 8, dtype="float64")
    assert_close(net(x), half_fourier(numpy(x)), 1e-12)
    assert not net.collect_params().keys()


@pytest.mark.parametrize(
    "build", [lambda: MyDense(3, 4), lambda: TensorReduction(3, 4), lambda: HalfFourier(4)]
)
def test_a_multiple_of_the_width_is_not_reshaped(build, mode, hybrid):
    with pytest.raises(ValueError, match=r"in_units=4, but its input has shape \(2, 8\)"):
        ready(build(), hybrid)(normal(2, 8))
    net = ready(sequential(build()), hybrid)
    net(normal(2, 4))
    with pytest.raises((ValueError, mx.MXNetError), match="in_units=4|input_width_must_match"):
        net(normal(2, 8)).asnumpy()


def test_bad_arguments():
    with pytest.raises(TypeError, match="axis"):
        CenteredLayer(0.5)
    with pytest.raises(ValueError, match="at least 2"):
        HalfFourier(1)
