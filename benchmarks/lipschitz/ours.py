"""Our side of the certified classifier, and the same network built from stock layers."""

from __future__ import annotations

import gluon_cdopt as gc
from benchmarks.lipschitz import task
from gluon_cdopt.lipschitz import GroupSort, MarginLoss, OrthogonalConv2D, lipschitz_bound
from gluon_cdopt.manifolds import Stiefel

import mxnet as mx
import numpy as np
from mxnet.gluon import nn


def _stiefel_dense(units: int) -> nn.Dense:
    return gc.ManifoldDense(units, manifold_class=Stiefel)


LAYERS = {
    "gluon_cdopt": (OrthogonalConv2D, _stiefel_dense, GroupSort, gc.ManifoldTrainer),
    "unconstrained": (nn.Conv2D, nn.Dense, GroupSort, mx.gluon.Trainer),
    "unconstrained, ReLU": (nn.Conv2D, nn.Dense, lambda: nn.Activation("relu"), mx.gluon.Trainer),
}


def learner(contestant: str, seed: int) -> task.Learner:
    mx.random.seed(seed)
    convolution, dense, activation, trainer_class = LAYERS[contestant]
    net, loss = nn.HybridSequential(), MarginLoss(task.MARGIN, task.TEMPERATURE)
    for _, *sizes in task.CONVOLUTIONS:
        net.add(convolution(*sizes), activation())
    net.add(dense(task.HIDDEN), activation(), dense(task.CLASSES))
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True, static_shape=True)
    loss.hybridize()
    trainer = trainer_class(net.collect_params(), "adam")

    def step(images: np.ndarray, labels: np.ndarray, rate: float) -> None:
        trainer.set_learning_rate(rate)
        with mx.autograd.record():
            losses = loss(net(mx.nd.array(images)), mx.nd.array(labels))
        losses.backward()
        trainer.step(len(images))
        mx.nd.waitall()

    def logits(images: np.ndarray) -> np.ndarray:
        return net(mx.nd.array(images)).asnumpy()

    return task.Learner(step, logits, bound=lambda: lipschitz_bound(net, (1, *task.IMAGE_SHAPE)))
