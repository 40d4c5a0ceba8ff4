"""Reading a weight while a stock transposed convolution holds it."""

import copy

from gluon_cdopt import ManifoldConv2DTranspose, constrain, freeze, transfers
from gluon_cdopt.manifolds import Sphere
from tests.support import array, assert_close, ready, repickled

import mxnet as mx
import numpy as np
import pytest


def on_the_sphere(layer):
    constrain(layer, "weight", Sphere, weight_var_transfer=transfers.identity)
    return layer


@pytest.mark.parametrize("read", [on_the_sphere, freeze, copy.deepcopy, repickled])
def test_a_weight_is_read_only_after_running_operators_end(read, monkeypatch):
    """`Deconvolution` swaps its weight's axes in place while the engine thinks that it only reads.

    Only waiting for every operator is then safe. Here the weight stays swapped until someone does.
    """
    layer = ready(ManifoldConv2DTranspose(4, 3, in_channels=2))
    weight = np.random.standard_normal(layer.weight.shape)
    weight /= np.linalg.norm(weight)
    storage, waitall = layer.weight.data(), mx.nd.waitall
    storage[:] = array(weight.swapaxes(0, 1).reshape(weight.shape))

    def let_the_operator_end():
        monkeypatch.undo()
        storage[:] = array(weight)
        waitall()

    monkeypatch.setattr(mx.nd, "waitall", let_the_operator_end)
    result = read(layer)
    monkeypatch.undo()
    assert_close(result.weight, weight)
