"""Our runs on the robustness grid."""

from __future__ import annotations

from types import ModuleType

import gluon_cdopt as gc
from benchmarks import data, grid

import mxnet as mx
from mxnet.gluon import nn
from mxnet.ndarray import NDArray


class Model(nn.HybridBlock):
    def __init__(self, task: grid.Task, penalty_param: float) -> None:
        super().__init__()
        self.kind = task.layer
        units, width = task.weight_shape[:2]
        constraint = {"manifold_class": getattr(gc.manifolds, task.manifold), "penalty_param": penalty_param}
        if task.layer == "bilinear":
            self.layer = gc.ManifoldBilinear(width, width, units, bias=False, **constraint)
        elif task.layer == "convolution":
            self.layer = gc.ManifoldConv2D(units, 3, in_channels=1, use_bias=False, **constraint)
        else:
            self.layer = gc.ManifoldDense(units, in_units=width, use_bias=False, **constraint)
        self.classifier = None if task.is_pca else nn.Dense(10, in_units=task.features)

    def hybrid_forward(self, F: ModuleType, x: NDArray) -> NDArray:
        if self.kind == "bilinear":
            hidden = self.layer(*F.split(x, 2, axis=1))
        else:
            hidden = self.layer(x.reshape((-1, 1, 8, 8)) if self.kind == "convolution" else x)
        return hidden if self.classifier is None else self.classifier(F.relu(hidden))


def run(setting: grid.Setting, method: str) -> grid.Outcome:
    """`method` is "ManifoldTrainer", or anything else for a stock trainer and the penalty."""
    task, use_penalty = grid.TASKS[setting.task], method != "ManifoldTrainer"
    net = Model(task, data.PENALTY if use_penalty else 0)
    net.initialize()
    for block, values in zip([net.layer, net.classifier], grid.start(task, setting.seed)):
        if block is not None:
            block.weight.set_data(mx.nd.array(values))
    net.hybridize()
    options = {"learning_rate": setting.rate}
    if setting.optimizer == "momentum":
        options["momentum"] = grid.MOMENTUM
    trainer_class = mx.gluon.Trainer if use_penalty else gc.ManifoldTrainer
    trainer = trainer_class(net.collect_params(), "adam" if setting.optimizer == "adam" else "sgd", options)
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    for pixels, labels in grid.batches(task, setting.seed):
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
    return grid.judge(task, outputs.asnumpy(), net.layer.A(net.layer.weight.data()).asnumpy())
