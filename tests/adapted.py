"""A network with every ready-made map, and the files that a release saves of it."""

import pickle
from pathlib import Path

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Oblique, Stiefel
from tests.support import array, numpy, ready

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

IMAGES = np.random.RandomState(0).standard_normal((8, 2, 5, 5))


def base():
    net = nn.HybridSequential(prefix="base_")
    with net.name_scope():
        net.add(nn.Conv2D(4, 3), nn.BatchNorm(), nn.Dense(8, "tanh"), nn.Dense(6, "tanh"))
        net.add(gc.ManifoldDense(6, "tanh", manifold_class=Oblique), nn.Dense(3))
    ready(net, init=mx.init.Xavier())(array(IMAGES))
    return net


def adapt(net):
    """Freeze all but the last bias, and map the weights. Returns the adapters by name."""
    net.collect_params().setattr("grad_req", "null")
    net[5].bias.grad_req = "write"
    adapters = {
        "low-rank": gc.parametrize(net, ["0.weight", "2.weight"], gc.maps.LowRank(2, alpha=6)),
        "rotation": gc.parametrize(net, "3.weight", gc.maps.Rotation(4)),
        "stacked": gc.parametrize(net, "3.weight", gc.maps.LowRank(2, manifold_class=Stiefel)),
        "scale": gc.parametrize(net, "4.weight", gc.maps.Scale(2)),
        "with-bias": gc.parametrize(net, "5.weight", gc.maps.WeightNorm()),
    }
    adapters["with-bias"].update(net[5].collect_params(".*bias"))
    return adapters


def write(folder):
    folder, net = Path(folder), base()
    folder.mkdir()
    with mx.autograd.record():
        net(array(IMAGES)).backward()  # This moves the running statistics.
    net.save_parameters(str(folder / "base.params"))
    adapters = adapt(net)
    trained = [param for adapter in adapters.values() for param in adapter.values()]
    trainer = mx.gluon.Trainer(trained, "adam", {"learning_rate": 0.02})
    for _ in range(5):
        with mx.autograd.record():
            loss = (net(array(IMAGES)) - 1) ** 2
        loss.backward()
        trainer.step(len(IMAGES))
    np.save(folder / "output.npy", numpy(net(array(IMAGES))))
    for name, adapter in adapters.items():
        adapter.save(folder / f"{name}.adapter")
    net.save_parameters(str(folder / "mapped.params"))
    (folder / "mapped.pickle").write_bytes(pickle.dumps(net, protocol=4))
    (folder / "with-adapters.pickle").write_bytes(pickle.dumps((net, adapters), protocol=4))
    waiting = nn.Dense(3)
    gc.parametrize(waiting, "weight", gc.maps.LowRank(2))
    (folder / "deferred.pickle").write_bytes(pickle.dumps(waiting, protocol=4))
