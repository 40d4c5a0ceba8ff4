"""Embedding a ternary tree of 121 nodes in five hyperbolic dimensions (after Nickel and Kiela, 2017)."""

from gluon_cdopt import ManifoldEmbedding, ManifoldTrainer
from gluon_cdopt.manifolds import Lorentz
from tests.support import array, numpy

import mxnet as mx
import numpy as np
from sklearn.metrics import average_precision_score

NODES, STEPS, RATE = 121, 300, 0.2
ADJACENT = np.zeros((NODES, NODES), bool)
ADJACENT[np.arange(1, NODES), np.arange(NODES - 1) // 3] = True
ADJACENT |= ADJACENT.T


def batches(seed=0, size=120, negatives=20):
    """Rows of a node, one of its neighbours, and other nodes that are not; and the share of the top rate."""
    random, edges = np.random.RandomState(seed), np.argwhere(ADJACENT)
    excluded = ADJACENT | np.eye(NODES, dtype=bool)
    for step in range(STEPS):
        pairs = edges[random.permutation(len(edges))[:size]]
        order = np.argsort(random.uniform(size=(size, NODES)) + excluded[pairs[:, 0]], axis=1)
        yield np.hstack([pairs, order[:, :negatives]]), 1 - abs(2 * step / STEPS - 1)


def mean_average_precision(distances):
    others = ~np.eye(NODES, dtype=bool)
    return np.mean([average_precision_score(a[o], -d[o]) for a, d, o in zip(ADJACENT, distances, others)])


def distances(cls, table):
    """By the textbook formulas, in float64."""
    if cls is Lorentz:
        space = table[:, 1:]
        height = np.sqrt(1 + np.sum(space**2, axis=1))
        return np.arccosh(np.maximum(np.outer(height, height) - space @ space.T, 1))
    room = 1 - np.sum(table**2, axis=1)
    return np.arccosh(1 + 2 * np.sum((table[:, None] - table) ** 2, axis=2) / np.outer(room, room))


def embed(cls, seed=0):
    """The mean average precision after training."""
    mx.random.seed(seed)
    table = ManifoldEmbedding(NODES, 6 if cls is Lorentz else 5, manifold_class=cls, sparse_grad=True)
    table.initialize()
    trainer = ManifoldTrainer(table.collect_params(), "adam")
    for batch, share in batches(seed):
        trainer.set_learning_rate(RATE * share)
        with mx.autograd.record():
            points = table(array(batch))
            loss = -mx.nd.log_softmax(-table.manifold.dist(points[:, :1], points[:, 1:]))[:, 0]
        loss.backward()
        assert table.weight.grad().stype == "row_sparse"
        trainer.step(len(batch))
    return mean_average_precision(distances(cls, numpy(table.weight)))
