"""Residual and BatchCentering, against NumPy."""

import gluon_cdopt as gc
from gluon_cdopt.lipschitz import BatchCentering, GroupSort, OrthogonalConv1D, OrthogonalConv2D, Residual
from tests.support import (
    array,
    assert_close,
    assert_current_kind,
    assert_gradient,
    load_export,
    normal,
    numpy,
    ready,
    repickled,
    sequential,
)

import mxnet as mx
import numpy as np
import onnxruntime
import pytest
from mxnet.gluon import nn
from scipy.special import expit


@pytest.mark.parametrize("shape", [(3, 4), (3, 16, 2, 2)])
def test_a_residual_and_its_gradients(shape, mode, hybrid, dtype):
    body = nn.Dense(4) if len(shape) == 2 else nn.Conv2D(16, 1)
    block, x, slopes = Residual(body), normal(*shape, dtype=dtype), np.random.standard_normal(shape)
    ready(block)(x.astype("float32"))
    block.cast(dtype)
    block.hybridize(hybrid, static_alloc=True)
    block.gate.set_data(array([0.7], dtype))
    block.gate.grad_req, matrix = "add", numpy(body.weight).squeeze()

    def expected(inputs, gate=0.7):
        return (1 - expit(gate)) * inputs + expit(gate) * np.einsum("oi,ni...->no...", matrix, inputs)

    x.attach_grad("add")
    for _ in range(2):
        with mx.autograd.record():
            y = block(x)
        y.backward(array(slopes / 2, dtype))
    assert_current_kind(y)
    assert_close(y, expected(numpy(x)))
    assert_gradient(x.grad, lambda z: np.vdot(expected(z), slopes), numpy(x), 1e-5)
    assert_gradient(
        block.gate.grad(), lambda g: np.vdot(expected(numpy(x), g), slopes), np.array([0.7]), 1e-5
    )


def test_a_residual_refuses_a_body_that_changes_the_shape(hybrid):
    with pytest.raises(ValueError, match=r"must keep the shape \(2, 4\), but gives \(2, 1\)"):
        ready(Residual(nn.Dense(1)), hybrid)(normal(2, 4))
    with pytest.raises(TypeError, match="HybridBlock"):
        Residual(np.tanh)


@pytest.mark.parametrize(
    ("shape", "axis"), [((5, 3), 1), ((5, 16, 2, 2), 1), ((5, 2, 3), -1), ((5, 3, 2), 1)]
)
def test_centering_in_training_and_in_inference(shape, axis, mode, hybrid, dtype):
    layer, x = BatchCentering(axis, momentum=0.75), 1e3 * normal(*shape, dtype=dtype) + 500
    ready(layer, hybrid, init=mx.init.One()).cast(dtype)
    others = tuple(np.delete(range(len(shape)), axis))
    mean, slopes = numpy(x).mean(axis=others, keepdims=True), np.random.standard_normal(shape)
    tolerance, trainer = (
        1e-5 if dtype == "float32" else 1e-13,
        mx.gluon.Trainer(layer.collect_params(), "adam"),
    )
    for _ in range(2):  # The input wants no gradient at first, as in a first layer.
        with mx.autograd.record():
            y = layer(x)
        y.backward(array(slopes, dtype))
        trainer.step(1)
        assert_close(y, numpy(x) - mean, tolerance)
        gradient = x.grad
        x.attach_grad()
    assert_current_kind(y)
    assert_close(gradient, slopes - slopes.mean(axis=others, keepdims=True), tolerance)
    for rows in slice(None), slice(1):
        assert_close(layer(x[rows]), (numpy(x) - (1 - 0.75**2) * mean)[rows], tolerance)


@pytest.mark.parametrize(("arguments", "error"), [({"axis": 1.5}, TypeError), ({"momentum": 2}, ValueError)])
def test_centering_refuses_bad_arguments(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        BatchCentering(**arguments)


@pytest.mark.parametrize(("Conv", "shape"), [(OrthogonalConv1D, (3, 6)), (OrthogonalConv2D, (3, 4, 4))])
def test_they_freeze_pickle_and_export(Conv, shape, mode, tmp_path):
    body = sequential(Conv(4, 3, padding=1, padding_mode="circular"), BatchCentering(), GroupSort())
    net = sequential(Conv(4, 2, 2), Residual(body), nn.Dense(4), BatchCentering(), Residual(GroupSort()))
    x, trainer = normal(5, *shape) + 1, gc.ManifoldTrainer(ready(net, hybrid=True).collect_params(), "adam")
    with mx.autograd.record():
        loss = net(x) ** 2
    loss.backward()
    trainer.step(5)
    frozen = gc.freeze(net)
    frozen(x[:2])
    frozen.export(str(tmp_path / "net"))
    for other in frozen, load_export(tmp_path), repickled(gc.freeze(frozen)):
        assert_close(other(x), net(x), 1e-4)
    gc.export_onnx(net, path := str(tmp_path / "net.onnx"), x[:2])
    assert_close(onnxruntime.InferenceSession(path).run(None, {"data": x.asnumpy()})[0], frozen(x))
