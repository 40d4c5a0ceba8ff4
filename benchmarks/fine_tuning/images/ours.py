"""The network, and the ways to adapt it. Each also trains a new last layer."""

from __future__ import annotations

import gluon_cdopt as gc
from benchmarks.fine_tuning.images import task

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

# The first convolution has too few inputs to be worth a map.
MAPPED = "0.[123].0.weight"
MAPS = {
    "LowRank(4)": gc.maps.LowRank(4),
    "LowRank(8)": gc.maps.LowRank(8),
    "Rotation(8)": gc.maps.Rotation(8),
}
METHODS = ("last layer", "all weights", *MAPS)


def _with_head(features: nn.Block) -> nn.HybridSequential:
    net = nn.HybridSequential()
    net.add(features, nn.Dense(task.CLASSES, in_units=128))
    net[1].initialize(mx.init.Xavier())
    net.hybridize()
    return net


def trained_features(data: task.Data, seed: int) -> nn.Block:
    mx.random.seed(seed)
    features = nn.HybridSequential()
    convolutions = [nn.Conv2D(channels, 3, strides=2, padding=1) for channels in (16, 32, 64)]
    for layer in [*convolutions, nn.Dense(128)]:
        block = nn.HybridSequential()
        block.add(layer, nn.BatchNorm(), nn.Activation("relu"))
        features.add(block)
    features.initialize(mx.init.Xavier())
    learner = Learner(_with_head(features), 0.003)
    for batch in task.batches(data, task.BASE_STEPS, seed):
        learner.step(*batch)
    return features


def adapting(features: nn.Block, method: str, rate: float, seed: int) -> Learner:
    mx.random.seed(seed)
    net = _with_head(gc.freeze(features))
    if method != "all weights":
        net[0].collect_params().setattr("grad_req", "null")
    if method in MAPS:
        gc.parametrize(net, MAPPED, MAPS[method])
    return Learner(net, rate, fixed=net[0] if method == "last layer" else None)


class Learner:
    """It trains all that is not frozen. The `fixed` part of `net` runs as in inference."""

    def __init__(self, net: nn.HybridSequential, rate: float, fixed: nn.Block | None = None) -> None:
        self.net, self.rate, self.fixed = net, rate, fixed
        self.trainer = mx.gluon.Trainer(net.collect_params(), "adam")
        self.loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()

    def step(self, images: np.ndarray, labels: np.ndarray, share: float) -> None:
        self.trainer.set_learning_rate(share * self.rate)
        x, rest = mx.nd.array(images), self.net
        if self.fixed is not None:
            x, rest = self.fixed(x), self.net[1]
        with mx.autograd.record():
            loss = self.loss(rest(x), mx.nd.array(labels))
        loss.backward()
        self.trainer.step(len(labels))
        mx.nd.waitall()

    def accuracy(self, data: task.Data) -> float:
        images, labels = data
        scores = self.net(mx.nd.array(images)).asnumpy()
        return 100 * float(np.mean(scores.argmax(axis=1) == labels))

    def count(self) -> int:
        return sum(p.data().size for p in self.net.collect_params().values() if p.grad_req != "null")
