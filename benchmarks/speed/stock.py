"""The parts of the Gluon workloads that run without gluon_cdopt, and what its patches cost them."""

from __future__ import annotations

import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import data
from benchmarks.harness import Workload

import numpy as np

# From Python 3.12 on, MXNet needs this alias, which importing gluon_cdopt would otherwise supply.
vars(np).setdefault("bool", bool)

import mxnet as mx  # noqa: E402
from mxnet.gluon import nn  # noqa: E402

Shape = tuple[int, ...]


def cycle(batches: np.ndarray) -> Iterator[mx.nd.NDArray]:
    return itertools.cycle([mx.nd.array(batch) for batch in batches])


def batch(*shape: int) -> mx.nd.NDArray:
    return mx.nd.array(data.inputs(*shape, batches=1)[0])


def compiled(net: nn.HybridBlock) -> nn.HybridBlock:
    net.hybridize(static_alloc=True, static_shape=True)
    mx.nd.waitall()
    return net


def deep(dense: Callable[..., nn.HybridBlock], width: int, layers: int) -> nn.HybridBlock:
    """It uses tanh, because a hundred ReLUs would shrink the gradients into slow denormal numbers."""
    net = nn.HybridSequential()
    net.add(*(dense(width, activation="tanh", in_units=width) for _ in range(layers)))
    return net


def make_trainer(net: nn.Block, optimizer: str, rate: float) -> Any:
    options = {"learning_rate": rate, **({"momentum": data.MOMENTUM} if optimizer == "momentum" else {})}
    return mx.gluon.Trainer(net.collect_params(), "adam" if optimizer == "adam" else "sgd", options)


def sgd_by_hand(net: nn.Block, batch_size: int) -> None:
    """The update of Dive into Deep Learning's `sgd`."""
    for param in net.collect_params().values():
        param.data()[:] = param.data() - data.LEARNING_RATES["sgd"] * param.grad() / batch_size


def training_step(
    net: nn.Block,
    inputs: np.ndarray,
    batch_size: int,
    optimizer: str,
    penalty: Callable[[nn.Block], mx.nd.NDArray] | None = None,
) -> Callable[[], None]:
    batches = cycle(inputs)
    heads = cycle(data.output_gradients(*net(next(batches)).shape))
    if optimizer == "by hand":
        update = functools.partial(sgd_by_hand, net)
    else:
        update = make_trainer(net, optimizer, data.LEARNING_RATES[optimizer]).step
    once_per_sample = mx.nd.array([batch_size])

    def step() -> None:
        with mx.autograd.record():
            outputs = [net(next(batches)), *([penalty(net)] if penalty else [])]
        mx.autograd.backward(outputs, [next(heads), once_per_sample][: len(outputs)])
        update(batch_size)
        mx.nd.waitall()

    return step


def unconstrained(shape: Shape, hybrid: bool, patched: bool) -> Workload:
    """Train a stock network, in a process that may also have built a constrained layer."""
    if patched:  # Importing alone replaces nothing in MXNet.
        package = importlib.import_module("gluon_cdopt")
        package.ManifoldDense(2, manifold_class=package.manifolds.Stiefel)
    assert ("gluon_cdopt" in sys.modules) == patched
    net = deep(nn.Dense, *shape[1:])
    net.initialize(mx.init.Xavier())
    return Workload(training_step(compiled(net) if hybrid else net, data.inputs(*shape[:2]), shape[0], "sgd"))
