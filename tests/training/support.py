"""Small networks and loops for the trainer's tests."""

from gluon_cdopt import ManifoldDense, constrain, transfers
from gluon_cdopt._kernels import MAX_COLUMNS_WITHOUT_PROBES
from gluon_cdopt.manifolds import Stiefel
from tests.oracles import effective_rows, formulas
from tests.support import array, numpy, ready, sequential

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

OPTIMIZERS = sorted(set(mx.optimizer.Optimizer.opt_registry) - {"test", "groupadagrad"})
TWO_CONTEXTS = [mx.cpu(0), mx.cpu(1)]
# A Stiefel matrix with this many columns has its drift estimated, not computed.
PROBED = MAX_COLUMNS_WITHOUT_PROBES + 2


class Holder(nn.Block):
    def __init__(self, cls, shape, args, dtype="float32"):
        super().__init__()
        self.weight = self.params.get("weight", shape=shape, dtype=dtype)
        constrain(self, "weight", cls, weight_var_transfer=transfers.identity, manifold_args=args)
        self.initialize()

    def forward(self, direction):
        return self.weight.data() * direction


def network(ctx=None, cls=Stiefel, **keywords):
    mx.random.seed(1)
    return ready(
        sequential(
            ManifoldDense(4, "tanh", in_units=6, manifold_class=cls, **keywords), nn.Dense(2, in_units=4)
        ),
        ctx=ctx,
    )


def backward(net, x):
    contexts = next(iter(net.collect_params().values())).list_ctx()
    with mx.autograd.record():
        losses = [(net(shard) - 1) ** 2 for shard in mx.gluon.utils.split_and_load(x, contexts)]
    mx.autograd.backward(losses)


def train(net, trainer, steps=4):
    for x in np.random.RandomState(0).standard_normal((steps, 8, 6)):
        backward(net, array(x))
        trainer.step(8)


def violation(weight, cls=Stiefel):
    W = effective_rows(cls, numpy(weight))
    return np.linalg.norm(formulas(cls).C(W.T if cls is Stiefel and len(W) <= W.shape[1] else W))


def descend(block, trainer, loss_of_weight):
    """One step of a `Holder` on a function of its effective weight."""
    with mx.autograd.record():
        loss = loss_of_weight(block(1))
    loss.backward()
    trainer.step(1)
