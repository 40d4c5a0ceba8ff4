"""The layers of the "Custom Layers" lesson."""

import pickle

import gluon_cdopt as gc
from gluon_cdopt import CenteredLayer, HalfFourier, MyDense, TensorReduction
from gluon_cdopt.constraint import ConstraintKeywords
from gluon_cdopt.nn._base import ConstrainedLayer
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


@pytest.mark.parametrize("n", [1050, 1089, 1031, 2062], ids=["oblong", "square", "prime", "twice a prime"])
def test_half_fourier_in_stages_and_its_gradient(n, mode, hybrid, dtype):
    x, head = normal(2, 3, n, dtype=dtype), normal(2, 3, n // 2, 2, dtype=dtype)
    x.attach_grad()
    with mx.autograd.record():
        result = ready(HalfFourier(n), hybrid)(x)
    result.backward(head)
    limit = 1e-5 if dtype == "float32" else 1e-12
    assert_close(numpy(result) / n**0.5, half_fourier(numpy(x)) / n**0.5, limit)
    assert_close(numpy(x.grad) / n**0.5, np.fft.ifft(numpy(head) @ [1, 1j], n).real * n**0.5, limit)


@pytest.mark.parametrize("n", [44_100, 48_017])
def test_a_second_of_audio_needs_a_few_megabytes(n):
    layer, x = HalfFourier(n), normal(n)
    assert len(pickle.dumps(layer)) < 8e6
    assert_close(numpy(layer(x)) / n**0.5, half_fourier(numpy(x)) / n**0.5, 1e-5)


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


class WithOneParameter(ConstrainedLayer):
    def __init__(self, name):
        super().__init__()
        setattr(self, name, self.params.get(name, shape=(2, 3)))
        self._constrain(ConstraintKeywords(gc.manifolds.Stiefel))


def test_a_new_layer_with_nothing_to_constrain_is_refused():
    with pytest.raises(TypeError, match="WithOneParameter has no parameter whose name ends in 'weight'"):
        WithOneParameter("basis")


def test_a_new_layer_prints_its_manifold():
    assert repr(WithOneParameter("weight")) == "WithOneParameter(manifold=Stiefel)"
