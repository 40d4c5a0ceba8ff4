"""Our side of the speed jobs. With `manifold=None`, each is its unconstrained Gluon counterpart."""

from __future__ import annotations

import functools
from typing import Any

import gluon_cdopt as gc
from benchmarks import data
from benchmarks.harness import Workload
from benchmarks.speed.stock import Shape, batch, compiled, deep, training_step

import mxnet as mx
from mxnet.gluon import nn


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


def twin(stock: type, manifold: str | None, beta: float = 0) -> Any:
    if manifold is None:
        return stock
    cls = getattr(gc, f"Manifold{stock.__name__}")
    options = {"penalty_param": beta, "restore": not beta}
    return functools.partial(cls, manifold_class=getattr(gc.manifolds, manifold), **options)


def build(model: str, shape: Shape, manifold: str | None, beta: float = 0) -> tuple[nn.HybridBlock, Shape]:
    """The initialized network, and the shape of its input."""
    layer = functools.partial(twin, manifold=manifold, beta=beta)
    if model == "dense":
        net, shape = layer(nn.Dense)(shape[2]), shape[:2]
    elif model == "mlp":
        net = nn.HybridSequential()
        net.add(*(layer(nn.Dense)(units, "tanh") for units in shape[2:-1]), layer(nn.Dense)(shape[-1]))
        shape = shape[:2]
    elif model == "deep":
        net, shape = deep(layer(nn.Dense), *shape[1:]), shape[:2]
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
    inputs, batch_size = data.inputs(*input_shape), input_shape[model == "LSTM"]
    extra_loss = gc.get_quad_penalty if penalty else None
    step = training_step(compiled(net), inputs, batch_size, optimizer, extra_loss)
    return Workload(step, lambda: worst_violation(net))


def table(shape: Shape, manifold: str | None, sparse: bool) -> Workload:
    batch_size, rows, width = shape
    net = twin(nn.Embedding, manifold)(rows, width, sparse_grad=sparse)
    net.initialize()
    step = training_step(compiled(net), data.indices(batch_size, rows), batch_size, "sgd")
    return Workload(step, lambda: worst_violation(net))


def inference(model: str, shape: Shape, manifold: str | None) -> Workload:
    net, input_shape = build(model, shape, manifold)
    x = batch(*input_shape)
    net(x)
    return running(compiled(gc.freeze(net) if manifold else net), x)
