"""Our runs on the robustness grids."""

from __future__ import annotations

from types import ModuleType

import gluon_cdopt as gc
from benchmarks import data
from benchmarks.robustness import task as grid

import mxnet as mx
from mxnet.gluon import nn
from mxnet.ndarray import NDArray


def _layer(task: grid.Task, shape: tuple[int, ...], penalty_param: float) -> nn.HybridBlock:
    units, width, *kernel = shape
    manifold = getattr(gc.manifolds, task.manifold)
    constraint = {"manifold_class": manifold, "penalty_param": penalty_param, "restore": not penalty_param}
    if task.layer == "bilinear":
        return gc.ManifoldBilinear(width, width, units, bias=task.use_bias, **constraint)
    if task.layer == "convolution":
        return gc.ManifoldConv2D(
            units, tuple(kernel), task.stride, in_channels=width, use_bias=task.use_bias, **constraint
        )
    return gc.ManifoldDense(units, in_units=width, use_bias=task.use_bias, **constraint)


class Model(nn.HybridBlock):
    def __init__(self, task: grid.Task, seed: int, penalty_param: float) -> None:
        super().__init__()
        self.task, self.layers = task, nn.HybridSequential()
        self.layers.add(*(_layer(task, shape, penalty_param) for shape in task.weight_shapes))
        self.classifier = None if task.is_pca else nn.Dense(10, in_units=task.features)
        self.initialize()
        weights, classifier_weight = grid.start(task, seed)
        for block, values in zip([*self.layers, self.classifier], [*weights, classifier_weight]):
            if block is not None:
                block.weight.set_data(mx.nd.array(values))

    def hybrid_forward(self, F: ModuleType, x: NDArray) -> NDArray:
        for layer in self.layers:
            x = layer(*F.split(x, 2, axis=1)) if self.task.layer == "bilinear" else layer(x)
            x = x if self.task.is_pca else getattr(F, self.task.activation)(x)
        return x if self.task.is_pca else self.classifier(x)


def run(setting: grid.Setting, method: str) -> grid.Outcome:
    task, use_penalty = grid.TASKS[setting.task], method == "our penalty"
    net = Model(task, setting.seed, data.PENALTY if use_penalty else 0)
    net.hybridize()
    options = {"momentum": grid.MOMENTUM} if setting.optimizer == "momentum" else {}
    optimizer = "sgd" if setting.optimizer == "momentum" else setting.optimizer
    trainer = mx.gluon.Trainer(net.collect_params(), optimizer, options)
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    for pixels, labels, rate in grid.schedule(setting):
        trainer.set_learning_rate(rate)
        with mx.autograd.record():
            outputs = net(mx.nd.array(pixels))
            loss = -outputs.square().sum(1) if task.is_pca else cross_entropy(outputs, mx.nd.array(labels))
            total = loss + gc.get_quad_penalty(net) if use_penalty else loss
        total.backward()
        try:
            trainer.step(grid.BATCH_SIZE)
        except FloatingPointError:
            return grid.DIVERGED  # Skipping the batch would flatter us: the peers get no second chance.
    outputs = net(mx.nd.array(grid.examples(task)[1]))
    weights = [gc.effective_weight(layer.weight).asnumpy() for layer in net.layers]
    return grid.judge(task, outputs.asnumpy(), weights)
