"""Printing and casting blocks that hold constrained weights."""

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Oblique, Sphere, Stiefel
from tests.support import ready, sequential

import numpy as np
import pytest
from mxnet.gluon import nn, rnn


def test_printing_a_net_shows_each_constraint_once():
    net = sequential(
        nn.Dense(3, in_units=6),
        sequential(nn.LayerNorm(), rnn.LSTM(3)),
        gc.ManifoldDense(2, manifold_class=Oblique),
    )
    plain = str(net)
    gc.constrain(net, "0.weight", Stiefel)
    gc.constrain(net, "1.0.gamma", Sphere)
    gc.constrain(net, "1.1.*_weight", Oblique)
    gc.constrain(net, "2.bias", Sphere)
    added = [line.removeprefix(before) for line, before in zip(str(net).splitlines(), plain.splitlines())]
    assert list(filter(None, added)) == [
        " [weight on Stiefel]",
        " [gamma on Sphere]",
        " [l0_i2h_weight on Oblique, l0_h2h_weight on Oblique]",
        " [bias on Sphere]",
    ]
    assert "manifold=Oblique" in plain
    gc.unconstrain(net, "[01].*"), gc.unconstrain(net, "2.bias")
    assert str(net) == plain


def test_a_users_own_block_shows_its_constraint_once():
    class Bare(nn.Block):
        def __init__(self):
            super().__init__()
            self.basis = self.params.get("basis", shape=(3, 6))

    class Described(Bare):
        def __repr__(self):
            return f"described {super().__repr__()}"

    for block in Bare(), Described():
        gc.constrain(block, "basis", Stiefel)
        assert str(block).count("[basis on Stiefel]") == 1


def test_a_refused_cast_changes_no_layer():
    net = ready(sequential(nn.Dense(3, in_units=6), gc.ManifoldDense(2, in_units=3, manifold_class=Stiefel)))
    with pytest.raises(ValueError, match="float16"):
        net.cast("float16")
    assert {param.data().dtype for param in net.collect_params().values()} == {np.float32}
