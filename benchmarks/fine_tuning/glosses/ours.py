"""The tutorial's Gluon encoder, adapted with gluon_cdopt."""

from __future__ import annotations

from pathlib import Path

import gluon_cdopt as gc
from benchmarks.fine_tuning.glosses import task
from benchmarks.harness import Workload
from tutorials import minilm

import mxnet as mx
import numpy as np

MAPPED = ["*.query.weight", "*.value.weight"]
MAPS = {"LoRA": gc.maps.LowRank(task.RANK, task.ALPHA), "orthogonal": gc.maps.Rotation(task.BLOCK_SIZE)}


def encode(tokens: np.ndarray) -> np.ndarray:
    return minilm.pretrained(task.MODEL)(mx.nd.array(tokens)).asnumpy()


class Learner:
    """See `task.Learner`."""

    def __init__(self, method: str, rate: float, seed: int) -> None:
        mx.random.seed(seed)
        self.method = method
        self.rate = rate
        self.net = minilm.Classifier(minilm.pretrained(task.MODEL), task.CLASSES)
        if method != "all weights":
            self.net.encoder.collect_params().setattr("grad_req", "null")
        head = self.net.head.collect_params()
        head.setattr("lr_mult", task.head_rate(method, rate) / rate)

        if method in MAPS:
            self.trained = gc.parametrize(self.net, MAPPED, MAPS[method])
            self.trained.update(head)
        elif method == "head alone":
            self.trained = head
        else:
            self.trained = self.net.collect_params()
        self.trainer = mx.gluon.Trainer(self.trained, "adam")
        self.loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()
        self.net.hybridize(static_alloc=True, static_shape=True)

    def step(self, batch: task.Data, share: float) -> None:
        self.trainer.set_learning_rate(share * self.rate)
        with mx.autograd.record():
            loss = self.loss(self.net(mx.nd.array(batch.tokens)), mx.nd.array(batch.labels))
        loss.backward()
        self.trainer.step(len(batch.labels))
        mx.nd.waitall()

    def scores(self, tokens: np.ndarray) -> np.ndarray:
        return self.net(mx.nd.array(tokens)).asnumpy()

    def parameter_count(self) -> int:
        return sum(param.data().size for param in self.trained.values())

    def save(self, folder: Path) -> None:
        if self.method in MAPS:
            self.trained.save(folder / "adapter.safetensors")
        elif self.method == "head alone":
            self.net.head.save_parameters(str(folder / "head.params"))
        else:
            self.net.save_parameters(str(folder / "net.params"))


def workload(method: str, data: task.Data) -> Workload:
    return task.workload(Learner(method, task.FIRST_RATES[method], seed=0), data)
