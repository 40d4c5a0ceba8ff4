"""The networks, and one run. Muon's default rate was chosen on the first network alone."""

from __future__ import annotations

import gluon_cdopt as gc
from benchmarks.muon import task
from gluon_cdopt.manifolds import Stiefel

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

NETWORKS = {
    "Stiefel MLP": lambda: [gc.ManifoldDense(64, "tanh", manifold_class=Stiefel) for _ in range(3)],
    "Stiefel conv net": lambda: [
        gc.ManifoldConv2D(channels, 3, 2, 1, activation="relu", manifold_class=Stiefel)
        for channels in (8, 16, 32)
    ],
    "unconstrained MLP": lambda: [nn.Dense(96, "relu"), nn.Dense(48, "relu")],
}


def run(setting: task.Setting) -> dict[str, float]:
    """The accuracy on the validation and the test images."""
    mx.random.seed(setting.seed)
    net = nn.HybridSequential()
    net.add(*NETWORKS[setting.network](), nn.Dense(10))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    trainer = mx.gluon.Trainer(net.collect_params(), setting.optimizer)
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    for images, labels, rate in task.batches(setting):
        trainer.set_learning_rate(rate)
        with mx.autograd.record():
            loss = cross_entropy(net(mx.nd.array(images)), mx.nd.array(labels))
        loss.backward()
        trainer.step(task.BATCH_SIZE)
    return {
        name: float(np.mean(net(mx.nd.array(images)).asnumpy().argmax(1) == labels))
        for name, (images, labels) in task.splits().items()
        if name != "train"
    }
