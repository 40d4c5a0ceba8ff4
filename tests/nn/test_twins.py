"""What is particular to the dense, embedding, convolution and recurrent layers."""

import gluon_cdopt as gc
from gluon_cdopt import manifolds as m
from tests.manifolds.cases import POSITIVE
from tests.nn.cases import Parent, per_gate
from tests.oracles import effective_rows
from tests.support import (
    array,
    assert_close,
    assert_current_kind,
    assert_gradient,
    load_export,
    normal,
    nudge,
    numpy,
    ready,
    sequential,
    snapshot,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn, rnn

# For a dense layer with six inputs: the manifold, the units and the manifold's arguments.
CATALOGUE = [
    *[(cls, 2, {}) for cls in (m.Grassmann, m.Hyperbolic, m.SymplecticStiefel, m.StiefelRange)],
    *[(cls, 6, {}) for cls in (m.SpecialOrthogonal, m.Symmetric, m.SkewSymmetric, m.SymplecticStiefel)],
    (m.GeneralizedStiefel, 3, {"B": POSITIVE}),
    (m.StiefelRange, 8, {"e_vec": list(range(8))}),
]


@pytest.mark.parametrize(("cls", "units", "args"), CATALOGUE)
def test_every_manifold_defers_casts_moves_and_exports(cls, units, args, mode, tmp_path):
    layer = gc.ManifoldDense(units, use_bias=False, manifold_class=cls, manifold_args=args)
    net = ready(sequential(layer), hybrid=True)
    with mx.autograd.record():
        output = net(normal(4, 6))
    output.backward()
    assert list(net.collect_params().values()) == [layer.weight]
    assert layer.feasibility() <= 1e-5 * np.linalg.norm(numpy(layer.weight))
    nudge(layer.weight)
    for dtype, ctx, tolerance in ("float32", mx.cpu(0), 1e-5), ("float64", mx.cpu(1), 1e-12):
        if dtype == "float64":
            net.cast(dtype)
            net.collect_params().reset_ctx(ctx)
        x = normal(4, 6, dtype=dtype, ctx=ctx)
        expected = numpy(x) @ effective_rows(cls, numpy(layer.weight), **args).T
        assert_close(net(x), expected, tolerance)
        net.export(str(tmp_path / "net"))
        assert_close(load_export(tmp_path)(x.copyto(mx.cpu())), expected, tolerance)


DENSE_SHAPES = [(2, 200, 150), (2, 150, 200), (400, 60, 8), (400, 8, 60), (40, 1024, 30), (2, 150, 1024)]
DENSE_SHAPES += [(64, 200, 150), (400, 100, 70), (400, 70, 100)]


@pytest.mark.parametrize("shape", DENSE_SHAPES, ids=str)
@pytest.mark.parametrize("cls", [m.Sphere, m.Oblique, m.Stiefel])
@pytest.mark.parametrize("flatten", [True, False])
def test_every_dense_fast_path_equals_the_plain_formula(shape, cls, flatten, hybrid, processor):
    batch, width, units = shape
    layer = gc.ManifoldDense(units, flatten=flatten, in_units=width, dtype="float64", manifold_class=cls)
    nudge(ready(layer, hybrid).weight)
    layer.bias.set_data(normal(units, dtype="float64"))
    x = normal(*((batch,) if flatten else (2, batch // 2)), width, dtype="float64")
    with mx.autograd.record():
        output = layer(x)
    head = np.random.standard_normal(output.shape)
    output.backward(array(head, "float64"))

    def plain(weight):
        return numpy(x) @ effective_rows(cls, weight).T + numpy(layer.bias)

    assert_close(output, plain(numpy(layer.weight)), 1e-10)
    assert_gradient(layer.weight.grad(), lambda w: np.vdot(head, plain(w)), numpy(layer.weight), 1e-7)
    assert_close(layer.bias.grad(), head.reshape(-1, units).sum(axis=0), 1e-10)


@pytest.mark.parametrize("width", [6, 1024])
@pytest.mark.parametrize("flatten", [True, False])
def test_a_dense_layer_refuses_a_multiple_of_its_width(width, flatten, hybrid, processor):
    net = ready(sequential(gc.ManifoldDense(3, flatten=flatten, manifold_class=m.Stiefel)), hybrid)
    net(normal(4, width))
    for shape in (4, 2 * width), (4, 2, width if flatten else width // 2):
        with pytest.raises((ValueError, mx.MXNetError)):
            net(normal(*shape)).asnumpy()


def test_a_deferred_shape_with_no_feasible_point_is_refused_every_time(hybrid):
    net = ready(sequential(gc.ManifoldDense(3, manifold_class=m.SymplecticStiefel)), hybrid)
    for _ in range(2):
        with pytest.raises(ValueError, match="cannot constrain .*weight.*must be even"):
            net(normal(2, 6))


def test_a_tall_embedding_forms_only_its_small_gram_matrix():
    # The large Gram matrix would take 40 GB.
    layer = ready(gc.ManifoldEmbedding(100_000, 64, manifold_class=m.Stiefel))
    assert layer.C(layer.weight.data()).shape == (64, 64)
    assert layer.feasibility() < 1e-4
    assert layer(array([[5, 99_999]], "int32")).shape == (1, 2, 64)


def test_a_constrained_embedding_with_sparse_grad_trains():
    layer = ready(gc.ManifoldEmbedding(9, 3, sparse_grad=True, manifold_class=m.Oblique), hybrid=True)
    before, trainer = numpy(layer.weight), gc.ManifoldTrainer(layer.collect_params(), "sgd")
    with mx.autograd.record():
        output = layer(array([2]))
    output.backward()
    trainer.step(1)
    assert np.flatnonzero(np.abs(numpy(layer.weight) - before).max(axis=1) > 1e-6).tolist() == [2]


def test_six_filters_on_one_channel_are_orthonormal(mode):
    layer = ready(gc.ManifoldConv2D(6, 5, manifold_class=m.Stiefel))
    layer(normal(1, 1, 8, 8))
    filters = numpy(layer.weight).reshape(6, 25)
    assert_close(filters @ filters.T, np.eye(6))


@pytest.mark.parametrize("layer_class", [gc.ManifoldConv2D, gc.ManifoldConv2DTranspose, gc.ManifoldLSTM])
@pytest.mark.parametrize("static", [False, True])
def test_inference_follows_a_change_of_weights(layer_class, static):
    # MKLDNN keeps reordered weights between calls of a static graph.
    is_recurrent = layer_class is gc.ManifoldLSTM
    layer = layer_class(*((16,) if is_recurrent else (16, 3)), manifold_class=m.Stiefel)
    net, x = ready(sequential(layer)), normal(2, 16, 5, *(() if is_recurrent else (5,)))
    net(x)
    eager = gc.freeze(net)
    net.hybridize(static_alloc=static, static_shape=static)
    for _ in range(3):
        assert_close(net(x), eager(x))
        for param in net.collect_params().values():
            param.data()[:] *= -1
        eager = gc.freeze(net)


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
    for step in range(3):
        output, states = cell(x[:, step], states)
    assert_current_kind(output)
    assert_close(output, cell.unroll(3, x, merge_outputs=False)[0][-1])


def test_cells_stack_and_run_both_ways(hybrid):
    stack = rnn.HybridSequentialRNNCell()
    stack.add(gc.ManifoldGRUCell(4, manifold_class=m.Stiefel))
    stack.add(gc.ManifoldLSTMCell(3, manifold_class=m.Stiefel))
    both_ways = rnn.BidirectionalCell(stack, gc.ManifoldRNNCell(2, manifold_class=m.Stiefel))
    net, x = ready(Parent(both_ways), hybrid), normal(2, 3, 5)
    assert_close(net(x), gc.freeze(net)(x))
    assert len(gc.feasibility_report(net)) == 3


def test_layers_that_share_a_weight_share_its_constraint(mode, hybrid):
    first = gc.ManifoldDense(4, manifold_class=m.Sphere, penalty_param=2)
    net = ready(
        sequential(first, gc.ManifoldDense(4, params=first.params), nn.Dense(4, params=first.params)), hybrid
    )
    x = normal(2, 4)
    net(x)
    nudge(first.weight)
    W = effective_rows(m.Sphere, snapshot(first)["weight"])
    assert_close(net(x), numpy(x) @ W.T @ W.T @ W.T)
    assert_close(gc.get_quad_penalty(net), 2 * first.quad_penalty())
    with pytest.raises(ValueError, match="already on Sphere"):
        gc.ManifoldDense(4, params=first.params, manifold_class=m.Stiefel)
