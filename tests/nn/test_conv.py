"""What is particular to the convolutions."""

import gluon_cdopt as gc
from gluon_cdopt import manifolds as m
from tests.nn.cases import per_gate, plain_copy, transposed_filters
from tests.oracles import effective_rows
from tests.support import (
    assert_close,
    normal,
    nudge_constrained,
    numpy,
    ready,
    sequential,
)

import numpy as np
import pytest


def test_six_filters_on_one_channel_are_orthonormal(mode):
    layer = ready(gc.ManifoldConv2D(6, 5, manifold_class=m.Stiefel))
    layer(normal(1, 1, 8, 8))
    filters = numpy(layer.weight).reshape(6, 25)
    assert_close(filters @ filters.T, np.eye(6))


@pytest.mark.parametrize(
    ("layer_class", "effective"),
    [
        (gc.ManifoldConv2D, effective_rows),
        (gc.ManifoldConv2DTranspose, transposed_filters),
        (gc.ManifoldLSTM, per_gate),
    ],
)
@pytest.mark.parametrize("static", [False, True])
def test_inference_follows_a_change_of_weights(layer_class, effective, static):
    # MKLDNN keeps reordered weights between calls of a static graph.
    is_recurrent = layer_class is gc.ManifoldLSTM
    layer = layer_class(*((16,) if is_recurrent else (16, 3)), manifold_class=m.Stiefel)
    net, x = ready(sequential(layer)), normal(2, 16, 5, *(() if is_recurrent else (5,)))
    net(x)
    nudge_constrained(net)
    net.hybridize(static_alloc=static, static_shape=static)
    for _ in range(3):
        assert_close(net(x), plain_copy(net, effective)(x))
        for param in net.collect_params().values():
            param.data()[:] *= -1
