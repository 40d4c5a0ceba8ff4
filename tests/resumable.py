"""A small training run that can stop after ten steps and go on in another process.

`python -m tests.resumable release FOLDER` writes the files that a release must keep opening.
"""

import sys
from pathlib import Path

import gluon_cdopt as gc
from gluon_cdopt.manifolds import GeneralizedStiefel, Oblique, Stiefel
from tests import adapted, pickled
from tests.support import array, numpy, ready, snapshot

import mxnet as mx
import numpy as np

BATCHES = np.random.RandomState(0).standard_normal((20, 8, 6))


class Network(mx.gluon.HybridBlock):
    def __init__(self, width):
        super().__init__(prefix="net_")
        metric = {"B": np.diag([1, 2, 3, 4, 5, 6])}
        with self.name_scope():
            self.left = gc.ManifoldDense(3, "tanh", manifold_class=GeneralizedStiefel, manifold_args=metric)
            self.widen = gc.ManifoldDense(width, "tanh", manifold_class=Oblique)
            self.right = gc.ManifoldDense(width, "tanh", manifold_class=Stiefel)
            self.join = gc.ManifoldBilinear(3, width, 2, manifold_class=Stiefel)

    def hybrid_forward(self, F, x):
        return self.join(self.left(x), self.right(self.widen(x)))


def start(width, optimizer, trainer_class=gc.ManifoldTrainer):
    net = ready(Network(width), hybrid=True)
    options = {"lr_scheduler": mx.lr_scheduler.FactorScheduler(3, 0.8), "learning_rate": 0.01}
    momentum = {"momentum": 0.9} if optimizer == "sgd" else {}
    return net, trainer_class(net.collect_params(), optimizer, {**options, **momentum})


def train(net, trainer, batches):
    for x in batches:
        with mx.autograd.record():
            loss = (net(array(x)) - 1) ** 2
        loss.backward()
        trainer.step(len(x))
    return snapshot(net)


def first_half(folder, width=4, optimizer="adam"):
    net, trainer = start(width, optimizer)
    train(net, trainer, BATCHES[:10])
    net.save_parameters(f"{folder}/checkpoint.params")
    trainer.save_states(f"{folder}/trainer.states")
    return net, trainer


def second_half(folder, width=4, optimizer="adam"):
    net, trainer = start(width, optimizer)
    net.load_parameters(f"{folder}/checkpoint.params")
    trainer.load_states(f"{folder}/trainer.states")
    return train(net, trainer, BATCHES[10:])


def penalized():
    """A network that only a weak penalty holds."""
    net = ready(Network(4))
    for layer in net.left, net.widen, net.right, net.join:
        layer.penalty_param, layer.restore = 1e-3, False
    return net


def _release_far_checkpoint(folder):
    net = penalized()
    trainer = mx.gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.03})
    for x in BATCHES:
        with mx.autograd.record():
            loss = (net(array(x)) - 1) ** 2 + gc.get_quad_penalty(net)
        loss.backward()
        trainer.step(len(x))
    net.save_parameters(f"{folder}/far.params")
    np.save(f"{folder}/far-output.npy", numpy(net(array(BATCHES[0]))))


def _release_stock_states(folder):
    net, trainer = start(4, "adam", mx.gluon.Trainer)
    train(net, trainer, BATCHES[:3])
    net.save_parameters(f"{folder}/stock.params")
    trainer.save_states(f"{folder}/stock.states")
    np.savez(f"{folder}/stock-next.npz", **train(net, trainer, BATCHES[3:4]))


def _release_muon_states(folder):
    net, trainer = start(4, "muon")
    train(net, trainer, BATCHES[:3])
    net.save_parameters(f"{folder}/muon.params")
    trainer.save_states(f"{folder}/muon.states")
    np.savez(f"{folder}/muon-next.npz", **train(net, trainer, BATCHES[3:4]))


def release(folder):
    Path(folder).mkdir(parents=True)
    net, trainer = first_half(folder)
    for prefix, model in ("net", net), ("frozen", gc.freeze(net)):
        np.save(f"{folder}/{prefix}-output.npy", numpy(model(array(BATCHES[0]))))
        model.export(f"{folder}/{prefix}")
    np.savez(f"{folder}/final.npz", **train(net, trainer, BATCHES[10:]))
    pickled.write(f"{folder}/pickles")
    _release_stock_states(folder)
    _release_far_checkpoint(folder)
    _release_muon_states(folder)
    adapted.write(f"{folder}/adapted")


if __name__ == "__main__":
    command, folder, *details = sys.argv[1:]
    if command == "release":
        release(folder)
    else:
        width, optimizer, mode = details
        mx.npx.set_np(shape=mode == "np", array=mode == "np")
        np.savez(f"{folder}/final.npz", **second_half(folder, int(width), optimizer))
