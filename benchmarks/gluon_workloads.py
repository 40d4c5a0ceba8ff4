"""Our side of the speed jobs. With `manifold=None`, each is its unconstrained Gluon counterpart."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import gluon_cdopt as gc
from benchmarks import data
from benchmarks.harness import Workload

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

Shape = tuple[int, ...]


def cycle(batches: np.ndarray) -> Iterator[mx.nd.NDArray]:
    return itertools.cycle([mx.nd.array(batch) for batch in batches])


def batch(*shape: int) -> mx.nd.NDArray:
    return mx.nd.array(data.inputs(*shape, batches=1)[0])


def compiled(net: nn.HybridBlock) -> nn.HybridBlock:
    net.hybridize(static_alloc=True, static_shape=True)
    mx.nd.waitall()
    return net


def worst_violation(net: nn.Block) -> float | None:
    return max((row.effective for row in gc.feasibility_report(net).values()), default=None)


def running(net: nn.HybridBlock, *inputs: mx.nd.NDArray) -> Workload:
    return Workload(lambda: net(*inputs).wait_to_read())


def differentiating(net: nn.HybridBlock, *inputs: mx.nd.NDArray) -> Workload:
    def step() -> None:
        with mx.autograd.record():
            output = net(*inputs)
        output.backward()
        mx.nd.waitall()

    return Workload(step, lambda: worst_violation(net))


def bilinear(shape: Shape, manifold: str | None, frozen: bool = False) -> Workload:
    layer = gc.ManifoldBilinear(*shape[1:], manifold_class=getattr(gc.manifolds, manifold or "Euclidean"))
    layer.initialize()
    inputs = [batch(shape[0], width) for width in shape[1:3]]
    if frozen:
        return running(compiled(gc.freeze(layer)), *inputs)
    for x in inputs:
        x.attach_grad()
    return differentiating(compiled(layer), *inputs)


def lenet(convolution: Any) -> nn.HybridBlock:
    net = nn.HybridSequential()
    net.add(convolution(6, 5, padding=2, activation="relu"), nn.MaxPool2D())
    net.add(convolution(16, 5, activation="relu"), nn.MaxPool2D())
    net.add(nn.Dense(120, "relu"), nn.Dense(84, "relu"), nn.Dense(10))
    return net


def build(model: str, shape: Shape, manifold: str | None, beta: float = 0) -> tuple[nn.HybridBlock, Shape]:
    """The initialized network, and the shape of its input."""

    def layer(stock: type) -> Any:
        if manifold is None:
            return stock
        twin = getattr(gc, f"Manifold{stock.__name__}")
        return functools.partial(twin, manifold_class=getattr(gc.manifolds, manifold), penalty_param=beta)

    if model == "dense":
        net, shape = layer(nn.Dense)(shape[2]), shape[:2]
    elif model == "LeNet":
        net = lenet(layer(nn.Conv2D))
    elif model == "LSTM":
        net = layer(mx.gluon.rnn.LSTM)(shape[2])
    else:
        net = mx.gluon.model_zoo.vision.resnet18_v1()
        for name in net.collect_params(".*conv.*weight") if manifold else ():
            gc.constrain(net, name, getattr(gc.manifolds, manifold))
    net.initialize(mx.init.Xavier())
    return net, shape


def training(
    model: str, shape: Shape, manifold: str | None, optimizer: str, penalty: bool = False
) -> Workload:
    net, input_shape = build(model, shape, manifold, data.PENALTY if penalty else 0)
    batches, batch_size = cycle(data.inputs(*input_shape)), input_shape[model == "LSTM"]
    heads = cycle(data.output_gradients(*compiled(net)(next(batches)).shape))
    trainer_class = gc.ManifoldTrainer if manifold and not penalty else mx.gluon.Trainer
    trainer = trainer_class(
        net.collect_params(), optimizer, {"learning_rate": data.LEARNING_RATES[optimizer]}
    )
    once_per_sample = mx.nd.array([batch_size])

    def step() -> None:
        with mx.autograd.record():
            outputs = [net(next(batches)), *([gc.get_quad_penalty(net)] if penalty else [])]
        mx.autograd.backward(outputs, [next(heads), once_per_sample][: len(outputs)])
        trainer.step(batch_size)
        mx.nd.waitall()

    return Workload(step, lambda: worst_violation(net))


def inference(model: str, shape: Shape, manifold: str | None) -> Workload:
    net, input_shape = build(model, shape, manifold)
    x = batch(*input_shape)
    net(x)
    return running(compiled(gc.freeze(net) if manifold else net), x)
