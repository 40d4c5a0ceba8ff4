"""Our side of the certified classifier, and the same network with stock weights."""

from __future__ import annotations

import gluon_cdopt as gc
from benchmarks.lipschitz import task
from gluon_cdopt import lipschitz
from gluon_cdopt.manifolds import Oblique, Stiefel

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

# A convolution, and the manifolds of the hidden dense layers and of the last.
LAYERS = {
    "gluon_cdopt": (lipschitz.OrthogonalConv2D, Stiefel, Stiefel),
    "gluon_cdopt, unit rows": (lipschitz.OrthogonalConv2D, Stiefel, Oblique),
    "unconstrained": (nn.Conv2D, None, None),
}


def _dense(units: int, manifold_class: type | None) -> nn.Dense:
    return gc.ManifoldDense(units, manifold_class=manifold_class) if manifold_class else nn.Dense(units)


def _network(contestant: str) -> nn.HybridSequential:
    convolution, hidden, last = LAYERS[contestant]
    net = nn.HybridSequential()
    for layer in task.LAYERS:
        block, sizes = nn.HybridSequential(), (layer.outputs, layer.kernel, layer.stride, layer.padding)
        block.add(convolution(*sizes) if layer.kernel else _dense(layer.outputs, hidden))
        if layer.is_centred:
            block.add(lipschitz.BatchCentering())
        block.add(lipschitz.GroupSort())
        net.add(lipschitz.Residual(block) if layer.is_residual else block)
    net.add(_dense(task.CLASSES, last))
    return net


def learner(contestant: str, optimizer: str, seed: int) -> task.Learner:
    mx.random.seed(seed)
    net = _network(contestant)
    loss = lipschitz.MarginLoss(task.MARGIN, task.TEMPERATURE)
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True, static_shape=True)
    loss.hybridize()
    trainer = mx.gluon.Trainer(net.collect_params(), optimizer)

    def step(images: np.ndarray, labels: np.ndarray, share: float) -> None:
        trainer.set_learning_rate(share * task.LEARNING_RATES[optimizer])
        with mx.autograd.record():
            losses = loss(net(mx.nd.array(images)), mx.nd.array(labels))
        losses.backward()
        trainer.step(len(images))
        mx.nd.waitall()

    return task.Learner(
        step,
        logits=lambda images: net(mx.nd.array(images)).asnumpy(),
        bound=lambda: lipschitz.lipschitz_bound(net, (1, *task.IMAGE_SHAPE)),
        certify=lambda images, labels: lipschitz.certify(net, images, labels).asnumpy(),
    )
