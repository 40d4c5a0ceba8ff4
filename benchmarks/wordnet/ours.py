"""Our side of the WordNet embedding."""

from __future__ import annotations

import gluon_cdopt as gc
from benchmarks.wordnet import task

import mxnet as mx
import numpy as np


def embed(setting: task.Setting) -> np.ndarray:
    start, model = task.start(setting), getattr(gc.manifolds, setting.model)
    table = gc.ManifoldEmbedding(*start.shape, dtype="float64", manifold_class=model)
    table.initialize()
    table.weight.set_data(start)
    trainer = mx.gluon.Trainer(table.collect_params(), "sgd")
    for nouns, rate in task.batches(setting):
        trainer.set_learning_rate(rate)
        with mx.autograd.record():
            noun, others = (table(mx.nd.array(part)) for part in np.split(nouns, [1], axis=1))
            loss = -mx.nd.log_softmax(-table.manifold.dist(noun, others))[:, 0]
        loss.backward()
        trainer.step(len(nouns))
    return table.weight.data().asnumpy()
