"""The smallest network of each family in Gluon's model zoo, from `constrain` to an ONNX file."""

import itertools

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Oblique, Stiefel
from tests.support import normal, numpy, parameter

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

# The side of the smallest image that each takes. The last four pad any image, even one pixel; at 32,
# each of their strides still halves it.
SIDES = {
    "alexnet": 63,
    "densenet121": 221,
    "inceptionv3": 299,
    "squeezenet1.1": 209,
    "vgg11": 32,
    "mobilenet0.25": 32,
    "mobilenetv2_0.25": 32,
    "resnet18_v1": 32,
    "resnet18_v2": 32,
}
# Larger weights go on a set whose projection needs no decomposition.
MAX_ENTRIES_ON_STIEFEL = 50_000
# What one step is to take off the loss: little enough for the gradient to predict it.
DECREASE = 0.01


def stock_network(name):
    def keep_the_last_batch(block):
        # With the initial statistics, the output of a deep random network hardly depends on its input.
        if isinstance(block, nn.BatchNorm):
            block._kwargs["momentum"] = 0

    net = vision.get_model(name, classes=10).apply(keep_the_last_batch)
    net.initialize(mx.init.Xavier(factor_type="in", magnitude=6))
    net.hybridize()
    return net


def loss_and_backward(net, images, labels):
    mx.random.seed(0)  # Every pass drops the same units.
    with mx.autograd.record():
        losses = mx.gluon.loss.SoftmaxCrossEntropyLoss()(net(images), labels)
    losses.backward()
    return numpy(losses).sum()


def constrain_and_map(net):
    """Of every three weights, the first gets a set, the second a map, and the third both."""
    paths = [path for path in net._collect_params_with_prefix() if path.endswith("weight")]
    for path in paths[0::3] + paths[2::3]:
        is_small = np.prod(parameter(net, path).shape) <= MAX_ENTRIES_ON_STIEFEL
        gc.constrain(net, path, Stiefel if is_small else Oblique)
    weight_maps = itertools.cycle([gc.maps.LowRank(2), gc.maps.WeightNorm(), gc.maps.Scale()])
    for path, weight_map in zip(paths[1::3] + paths[2::3], weight_maps):
        gc.parametrize(net, path, weight_map)


def descend(net, trainer, decrease):
    """Take the step of SGD that, by the gradient, lowers the loss by `decrease`."""
    trained = [param for param in net.collect_params().values() if param.grad_req != "null"]
    squared_norm = sum(param.grad().norm().asscalar() ** 2 for param in trained)
    trainer.set_learning_rate(decrease / squared_norm)
    trainer.step(1)


def assert_same_logits(actual, expected):
    """They agree to a small part of what tells the samples apart."""
    actual, expected = numpy(actual), numpy(expected)
    assert np.abs(actual - expected).max() < 0.01 * np.abs(expected[0] - expected[1]).max()


@pytest.mark.parametrize("name", SIDES)
def test_from_constrain_to_onnx(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    net, side = stock_network(name), SIDES[name]
    batch = 8 if side == 32 else 2  # Small images end as one pixel, and BatchNorm needs more than two values.
    images, labels = normal(batch, 3, side, side), mx.nd.arange(batch)
    try:
        loss_and_backward(net, images, labels)
    except mx.MXNetError as error:
        pytest.skip(f"the stock {name} does not train on this processor: {str(error).splitlines()[-1]}")
    net(images).wait_to_read()  # Inference leaves the kernels in MKLDNN's layouts.

    constrain_and_map(net)
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
    before = loss_and_backward(net, images, labels)
    descend(net, trainer, DECREASE)
    after = loss_and_backward(net, images, labels)
    assert before - after == pytest.approx(DECREASE, rel=0.3)
    assert max(row.effective for row in gc.feasibility_report(net).values()) < 1e-3

    logits, frozen = net(images), gc.freeze(net)
    assert not gc.feasibility_report(frozen)
    assert_same_logits(frozen(images), logits)

    gc.export_onnx(net, tmp_path / "net.onnx", normal(1, *images.shape[1:]))
    session = onnxruntime.InferenceSession(str(tmp_path / "net.onnx"))
    assert_same_logits(session.run(None, {"data": images.asnumpy()})[0], logits)
