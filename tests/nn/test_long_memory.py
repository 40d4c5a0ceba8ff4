"""The copying task: ten symbols, a delay of 100 steps, and then the same ten are due."""

from gluon_cdopt import ManifoldRNNCell, ManifoldTrainer, ModReLU, feasibility_report
from gluon_cdopt.manifolds import Stiefel
from tests.support import ready, sequential

import mxnet as mx
import numpy as np
from mxnet.gluon import nn, rnn

SYMBOLS, SHOWN, DELAY = 8, 10, 100
LENGTH = DELAY + 2 * SHOWN
# The least cross-entropy without memory: blanks, and then ten uniform guesses.
BASELINE = SHOWN * np.log(SYMBOLS) / LENGTH


class Unrolled(nn.HybridBlock):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def hybrid_forward(self, F, x):
        return self.cell.unroll(LENGTH, x, merge_outputs=True)[0]


def loss_on(net, count):
    shown = np.random.randint(1, SYMBOLS + 1, size=(count, SHOWN))
    inputs, targets = np.zeros((2, count, LENGTH))
    inputs[:, :SHOWN], inputs[:, -SHOWN - 1], targets[:, -SHOWN:] = shown, SYMBOLS + 1, shown
    scores = net(mx.nd.one_hot(mx.nd.array(inputs), SYMBOLS + 2))
    return mx.gluon.loss.SoftmaxCrossEntropyLoss()(scores, mx.nd.array(targets))


def share_of_baseline(recurrent, steps=250, batch_size=32):
    """Trains a read-out and `recurrent`, and measures them on new sequences."""
    net = ready(sequential(recurrent, nn.Dense(SYMBOLS + 1, flatten=False)), True, init=mx.init.Xavier())
    trainer = ManifoldTrainer(net.collect_params(), "adam", {"learning_rate": 0.01, "beta2": 0.99})
    for _ in range(steps):
        with mx.autograd.record():
            loss = loss_on(net, batch_size)
        loss.backward()
        trainer.step(batch_size)
    return loss_on(net, 256).mean().asscalar() / BASELINE


def orthogonal():
    activation = ModReLU()
    cell = ManifoldRNNCell(96, activation, manifold_class=Stiefel)
    cell.h2h_weight.lr_mult = activation.bias.lr_mult = 0.02  # They act at every step of the sequence.
    return Unrolled(cell)


def test_an_orthogonal_cell_with_modrelu_copies():
    recurrent = orthogonal()
    assert share_of_baseline(recurrent) < 0.1
    assert feasibility_report(recurrent)["cell.h2h_weight"].effective <= 1e-3


def test_a_stock_lstm_of_as_many_weights_does_not_pass_the_baseline():
    assert 0.9 < share_of_baseline(rnn.LSTM(45, layout="NTC")) < 3  # Untrained, it is above 12.
