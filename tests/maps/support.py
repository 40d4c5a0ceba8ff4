"""The ready-made maps with their formulas in NumPy, and a short training."""

from gluon_cdopt import maps
from gluon_cdopt.manifolds import Stiefel

import mxnet as mx
import numpy as np
import pytest
import scipy.linalg
from mxnet.gluon import Trainer

MAPS = {
    "LowRank": (lambda: maps.LowRank(2, alpha=3), lambda W, u, v: W + 1.5 * u @ v.T),
    "Stiefel": (lambda: maps.LowRank(2, manifold_class=Stiefel), lambda W, u, v, s: W + u @ s @ v.T),
    "Rotation": (lambda: maps.Rotation(2), lambda W, blocks: W @ scipy.linalg.block_diag(*blocks)),
    "WeightNorm": (maps.WeightNorm, lambda W, length: W * (length / np.linalg.norm(W, axis=1))[:, None]),
    "Scale": (maps.Scale, lambda W, scale: W * scale[:, None]),
}
over_maps = pytest.mark.parametrize("kind", MAPS)


def adapt(net, adapter, x, steps=3):
    trainer = Trainer(adapter, "adam", {"learning_rate": 0.05})
    for _ in range(steps):
        with mx.autograd.record():
            loss = (net(x) - 1) ** 2
        loss.backward()
        trainer.step(len(x))


def freeze_all(net):
    net.collect_params().setattr("grad_req", "null")
    return net
