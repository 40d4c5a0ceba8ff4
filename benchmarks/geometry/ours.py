"""Our side of both tasks."""

from __future__ import annotations

from benchmarks.geometry import task
from gluon_cdopt import geometry

import mxnet as mx
import numpy as np
from mxnet.gluon import nn


def _learner(net: nn.HybridBlock, rate: float) -> task.Learner:
    loss_function = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    for block in net, loss_function:
        block.hybridize(static_alloc=True, static_shape=True)
    trainer = mx.gluon.Trainer(net.collect_params(), "adam", {"learning_rate": rate})

    def step(inputs: np.ndarray, labels: np.ndarray) -> None:
        with mx.autograd.record():
            loss = loss_function(net(mx.nd.array(inputs)), mx.nd.array(labels))
        loss.backward()
        trainer.step(len(inputs))
        mx.nd.waitall()

    return task.Learner(step, lambda inputs: net(mx.nd.array(inputs)).asnumpy().argmax(axis=1))


def matrix_network(side: int, units: int, with_reeig: bool, seed: int) -> task.Learner:
    mx.random.seed(seed)
    net = nn.HybridSequential()
    net.add(geometry.BiMap(units, side))
    if with_reeig:
        net.add(geometry.ReEig(task.FLOOR))
    net.add(geometry.LogEig(task.FLOOR), nn.Dense(task.SPEAKERS))
    net.initialize()
    return _learner(net, task.SPEAKER_RATE)


def flat_classifier(width: int, classes: int, rate: float, seed: int) -> task.Learner:
    """A stock dense layer. Its time shows what any step costs in Gluon."""
    net = nn.Dense(classes, in_units=width)
    net.initialize()
    return _learner(net, rate)


def ball_classifier(width: int, classes: int, rate: float, seed: int) -> task.Learner:
    net = geometry.PoincareLogits(classes, width)
    net.initialize()
    net.weight.set_data(mx.nd.array(task.start_normals(width, classes, seed)))
    return _learner(net, rate)
