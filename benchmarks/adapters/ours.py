"""One training step, by Adam, of a hybridized stack of layers."""

from __future__ import annotations

from typing import Any

import gluon_cdopt as gc
from benchmarks.adapters.task import BLOCK_SIZE, RANK, STACKS, VOCABULARY, Stack
from benchmarks.harness import Workload

import mxnet as mx
from mxnet.gluon import nn


def _layer(stack: Stack, units: int, use_bias: bool = True) -> nn.HybridBlock:
    if stack.kind == "embedding":
        return nn.Embedding(VOCABULARY, units)
    if stack.kind == "dense":
        return nn.Dense(units, use_bias=use_bias, flatten=False, in_units=stack.width)
    return nn.Conv2D(
        units, stack.kernel, padding=stack.kernel // 2, use_bias=use_bias, in_channels=stack.width
    )


class SidePath(nn.HybridBlock):
    """LoRA as one writes it by hand, from stock layers."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.base = _layer(stack, stack.width)
        self.base.collect_params().setattr("grad_req", "null")
        self.down = _layer(stack, RANK, use_bias=False)
        options = {"use_bias": False, "weight_initializer": "zeros"}
        if stack.kind == "convolution":
            self.up = nn.Conv2D(stack.width, 1, in_channels=RANK, **options)
        else:
            self.up = nn.Dense(stack.width, flatten=False, in_units=RANK, **options)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self.base(x) + self.up(self.down(x))


def training(stack_name: str, method: str, without_side_paths: bool = False) -> Workload:
    stack, net = STACKS[stack_name], nn.HybridSequential()
    mx.random.seed(0)
    for _ in range(stack.layers):
        net.add(SidePath(stack) if method == "side path by hand" else _layer(stack, stack.width))
        net.add(nn.Activation("relu"))
    has_maps = method.startswith(("LowRank", "Rotation"))
    if has_maps:
        net.collect_params().setattr("grad_req", "null")
    net.initialize(mx.init.Xavier())
    if has_maps:
        weight_map = gc.maps.LowRank(RANK) if method.startswith("LowRank") else gc.maps.Rotation(BLOCK_SIZE)
        gc.parametrize(net, "*.weight", weight_map)
    if without_side_paths:  # This process runs nothing else.
        gc.maps.side_paths.maps_on_activations = lambda *args, **kwargs: []
    net.hybridize()
    trainer = mx.gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 1e-4})
    if stack.kind == "embedding":
        x = mx.nd.random.randint(0, VOCABULARY, stack.shape).astype("float32")
    else:
        x = mx.nd.random.normal(shape=stack.shape)
    # A fixed gradient for the output keeps a loss, which no method changes, out of the time.
    gradient = mx.nd.random.normal(
        shape=(*stack.shape, stack.width) if stack.kind == "embedding" else x.shape
    )

    def step() -> None:
        with mx.autograd.record():
            y = net(x)
        y.backward(gradient)
        trainer.step(len(x))
        mx.nd.waitall()

    return Workload(step)
