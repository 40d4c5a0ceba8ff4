"""What the plots draw."""

from gluon_cdopt import ManifoldConv2D, ManifoldLSTMCell, feasibility_report, plot
from gluon_cdopt.manifolds import Stiefel
from tests.support import assert_close, nudge, numpy, ready

import matplotlib.pyplot as plt
import numpy as np
import pytest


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
