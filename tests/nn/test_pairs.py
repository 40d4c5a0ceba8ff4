"""The two halves of a split reach a bilinear layer as a pair, though a symbol holds them as one."""

import gluon_cdopt as gc
from tests.support import assert_close, normal, numpy, ready, sequential

import numpy as np
from mxnet.gluon import nn


def test_a_split_feeds_a_bilinear_layer(mode, hybrid):
    halves = nn.HybridLambda(lambda F, x: (F.np if mode == "np" else F).split(x, 2, axis=1))
    net, x = ready(sequential(halves, gc.ManifoldBilinear(out_features=2, bias=False)), hybrid), normal(5, 6)
    y, (left, right) = net(x), np.split(numpy(x), 2, axis=1)
    assert_close(y, np.einsum("ni,kij,nj->nk", left, numpy(net[1].weight), right))
