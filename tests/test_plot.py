"""What the plots draw."""

from gluon_cdopt import ManifoldConv2D, ManifoldLSTM, ManifoldLSTMCell, feasibility_report, plot
from gluon_cdopt.manifolds import Stiefel
from tests.support import assert_close, nudge, numpy, ready, sequential

import matplotlib.pyplot as plt
import numpy as np
import pytest
from mxnet.gluon import nn


@pytest.fixture
def layer(mode):
    layer = ready(ManifoldConv2D(3, 2, in_channels=2, manifold_class=Stiefel))
    nudge(layer.weight)
    return layer


def test_violation_draws_the_effective_and_the_raw_weight(layer):
    ax, report = plt.subplots()[1], feasibility_report(layer)
    assert plot.violation([report, report], ax) is ax
    assert [line.get_ydata()[1] for line in ax.lines] == [report["weight"].effective, report["weight"].raw]
    with pytest.raises(ValueError, match="empty"):
        plot.violation([])


def test_a_layer_a_parameter_and_an_array_draw_alike(layer):
    filters = numpy(layer.weight).reshape(3, 8)
    for weight in layer, layer.weight, layer.weight.data(), numpy(layer.weight).tolist():
        assert_close(plot.singular_values(weight).lines[0].get_ydata(), np.linalg.svd(filters)[1])
        assert_close(plot.gram(weight).images[0].get_array(), filters @ filters.T)


def test_gates_are_drawn_side_by_side():
    cell = ready(ManifoldLSTMCell(3, input_size=2, manifold_class=Stiefel))
    assert_close(plot.gram(cell.h2h_weight).images[0].get_array(), np.hstack([np.eye(3)] * 4))


def test_a_block_gets_a_line_for_each_weight(mode):
    lstm = ManifoldLSTM(3, input_size=2, manifold_class=Stiefel)
    net = ready(sequential(nn.Dense(2, in_units=5), nn.Activation("relu"), lstm))
    lines = {line.get_label(): line.get_ydata() for line in plot.singular_values(net, label="run").lines}
    assert set(lines) == {"run 0.weight", "run 2.l0_i2h_weight", "run 2.l0_h2h_weight"}
    assert_close(lines["run 0.weight"], np.linalg.svd(numpy(net[0].weight))[1])
    assert_close(lines["run 2.l0_h2h_weight"], np.ones(12))
    assert len(plot.singular_values(lstm).lines) == 2
    with pytest.raises(ValueError, match="one weight.*l0_h2h_weight"):
        plot.gram(lstm)
    with pytest.raises(ValueError, match="no weight"):
        plot.singular_values(net[1])
