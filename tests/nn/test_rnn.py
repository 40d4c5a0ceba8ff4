"""What is particular to the recurrent layers and cells."""

import gluon_cdopt as gc
from gluon_cdopt import manifolds as m
from tests.nn.cases import Parent, per_gate, plain_copy
from tests.support import (
    array,
    assert_close,
    assert_current_kind,
    normal,
    nudge,
    nudge_constrained,
    numpy,
    ready,
)

import mxnet as mx
import pytest
from mxnet.gluon import rnn


@pytest.mark.parametrize("stock", [rnn.RNN, rnn.LSTM, rnn.GRU])
def test_stacked_bidirectional_layers_constrain_every_gate(stock, hybrid):
    options = {"hidden_size": 4, "num_layers": 2, "bidirectional": True}
    layer = ready(getattr(gc, f"Manifold{stock.__name__}")(**options, manifold_class=m.Stiefel), hybrid)
    plain, x = ready(stock(**options)), normal(5, 2, 3)
    states = layer.begin_state(2, mx.nd.random.normal)
    layer(x, states), plain(x)
    assert len(gc.feasibility_report(layer)) == 4
    for name, param in layer._reg_params.items():
        nudge(param)
        values = per_gate(m.Stiefel, numpy(param)) if "h2h_weight" in name else numpy(param)
        getattr(plain, name).set_data(array(values))
    (output, last), (expected, expected_last) = layer(x, states), plain(x, states)
    assert_close(output, expected)
    assert_close(last[0], expected_last[0])


class CountingStiefel(m.Stiefel):
    calls = 0

    def A(self, X):
        CountingStiefel.calls += 1
        return super().A(X)


@pytest.mark.parametrize("cls", [gc.ManifoldRNN, gc.ManifoldRNNCell])
def test_a_is_computed_once_for_a_sequence(cls, mode, hybrid):
    net = ready(Parent(cls(4, input_size=3, manifold_class=CountingStiefel)), hybrid)
    CountingStiefel.calls = 0
    net(normal(3, 3, 3))
    assert CountingStiefel.calls == 1


@pytest.mark.parametrize("cls", [gc.ManifoldRNNCell, gc.ManifoldLSTMCell, gc.ManifoldGRUCell])
def test_stepping_a_cell_equals_unrolling_it(cls, mode, hybrid, dtype):
    cell, x = cls(4, manifold_class=m.Stiefel), normal(2, 3, 5, dtype=dtype)
    cell.cast(dtype)
    states = ready(cell, hybrid).begin_state(2)
    cell(x[:, 0], states)
    nudge_constrained(cell)
    for step in range(3):
        output, states = cell(x[:, step], states)
    assert_current_kind(output)
    for other in cell, plain_copy(cell, per_gate):
        assert_close(output, other.unroll(3, x, merge_outputs=False)[0][-1])


def test_cells_stack_and_run_both_ways(hybrid):
    stack = rnn.HybridSequentialRNNCell()
    stack.add(gc.ManifoldGRUCell(4, manifold_class=m.Stiefel))
    stack.add(gc.ManifoldLSTMCell(3, manifold_class=m.Stiefel))
    both_ways = rnn.BidirectionalCell(stack, gc.ManifoldRNNCell(2, manifold_class=m.Stiefel))
    net, x = ready(Parent(both_ways), hybrid), normal(2, 3, 5)
    net(x)
    nudge_constrained(net)
    assert_close(net(x), plain_copy(net, per_gate)(x))
    assert len(gc.feasibility_report(net)) == 3
