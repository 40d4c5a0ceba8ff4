"""ModReLU by itself, and as a recurrent cell's activation."""

import copy
import pickle

from gluon_cdopt import ManifoldRNN, ManifoldRNNCell, ModReLU, freeze
from gluon_cdopt.manifolds import Stiefel
from tests.oracles import effective_rows
from tests.support import (
    TOLERANCE,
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
)

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn, rnn

BIAS = np.array([-0.6, -0.2, 0.1, 0.5])


def modrelu(x, bias=BIAS):
    return np.sign(x) * np.maximum(np.abs(x) + bias, 0)


class Unrolled(nn.HybridBlock):
    def __init__(self, cell, loop):
        super().__init__()
        self.cell, self.loop = cell, loop

    def hybrid_forward(self, F, x, state):
        if self.loop == "foreach":
            return F.contrib.foreach(self.cell, x, [state])[0]
        return self.cell.unroll(3, x, [state], layout="TNC", merge_outputs=True)[0]


def elman(x, state, weights, bias):
    states = []
    for step in x:
        state = modrelu(step @ weights[0].T + state @ weights[1].T, bias)
        states.append(state)
    return np.stack(states)


@pytest.mark.parametrize("shape", [(4,), (2, 3, 4)])
def test_values_and_accumulated_gradients(shape, mode, hybrid, dtype):
    layer, x = ModReLU(dtype=dtype), normal(*shape, dtype=dtype, ctx=mx.cpu(1))
    layer.bias.grad_req = "add"
    ready(layer, hybrid, init=mx.init.Normal(1), ctx=x.ctx)
    assert_close(layer(x), x, 0)
    layer.bias.set_data(array(BIAS, dtype))
    x.attach_grad("add")
    for _ in range(2):
        with mx.autograd.record():
            y = layer(x)
        y.backward()
    assert_current_kind(y)
    assert (y.dtype, y.ctx) == (np.dtype(dtype), x.ctx)
    assert_close(y, modrelu(numpy(x)), TOLERANCE[dtype])
    passes = np.abs(numpy(x)) + BIAS > 0
    assert_close(x.grad, 2.0 * passes)
    assert_close(layer.bias.grad(), 2 * (passes * np.sign(numpy(x))).reshape(-1, 4).sum(axis=0))


def test_zero_stays_zero_and_integers_become_floats(mode, hybrid):
    layer = ready(ModReLU(4), hybrid)
    layer.bias.set_data(array(BIAS))
    assert_close(layer(array([-2, 0, 0, 3], "int32")), [-1.4, 0, 0, 3.5])


def test_the_width_is_inferred_under_a_parent_and_survives_files(mode, hybrid, tmp_path):
    net, x = ready(sequential(nn.Dense(4), ModReLU()), hybrid, init=mx.init.Normal(1)), normal(5, 3)
    net(x)
    assert repr(net[1]) == "ModReLU(4)"
    net[1].bias.set_data(array(BIAS))
    expected = modrelu(numpy(x) @ numpy(net[0].weight).T)
    net.save_parameters(str(tmp_path / "checkpoint"))
    loaded = sequential(nn.Dense(4), ModReLU())
    loaded.load_parameters(str(tmp_path / "checkpoint"))
    loaded.hybridize()
    assert_close(loaded(x), expected)
    loaded.export(str(tmp_path / "net"))
    assert_close(load_export(tmp_path)(x), expected)


@pytest.mark.parametrize(("width", "given"), [(4, 1), (4, 8), (1, 4)])
def test_another_width_is_never_broadcast(width, given, mode, hybrid):
    net = ready(sequential(ModReLU()), hybrid)
    net(normal(given, width))  # As many entries as below, so a hybridized parent reuses its graph.
    with pytest.raises(mx.MXNetError if hybrid else ValueError):
        numpy(net(normal(width, given)))
    with pytest.raises(ValueError, match=f"in_units={width}"):
        ready(sequential(ModReLU(width)), hybrid)(normal(width, given))


def test_bad_arguments_name_their_cause(mode):
    with pytest.raises(ValueError, match="in_units"):
        ModReLU(-1)
    with pytest.raises(ValueError, match="empty"):
        ready(ModReLU())(normal(0, 4))
    with pytest.raises(ValueError, match="astype"):
        ready(ModReLU())(normal(2, 4, dtype="float64"))
    with pytest.raises(ValueError, match=r"hidden_size=4 needs ModReLU\(4\).*got ModReLU\(3\)"):
        ManifoldRNNCell(4, ModReLU(3))
    for args, keywords in ((4, 1, ModReLU()), {}), ((4,), {"activation": ModReLU()}):
        with pytest.raises(ValueError, match="ManifoldRNNCell takes"):
            ManifoldRNN(*args, **keywords)


@pytest.mark.parametrize(
    ("mode", "loop"), [("nd", "unroll"), ("np", "unroll"), ("nd", "foreach")], indirect=["mode"]
)
@pytest.mark.parametrize("compiled", ["nothing", "cell", "parent"])
def test_a_cell_computes_and_trains_with_it(mode, loop, compiled, dtype):
    activation = ModReLU()
    net = Unrolled(ManifoldRNNCell(4, activation, input_size=5, manifold_class=Stiefel), loop)
    net.cast(dtype)
    ready(net, compiled == "parent", init=mx.init.Normal(0.5)).cell.hybridize(compiled != "nothing")
    activation.bias.set_data(array(BIAS, dtype))
    nudge(net.cell.h2h_weight)
    x, state, head = (normal(*shape, dtype=dtype) for shape in [(3, 2, 5), (2, 4), (3, 2, 4)])
    with mx.autograd.record():
        y = net(x, state)
    y.backward(head)

    def expected(raw=numpy(net.cell.h2h_weight), bias=BIAS):  # noqa: B008
        return elman(numpy(x), numpy(state), [numpy(net.cell.i2h_weight), effective_rows(Stiefel, raw)], bias)

    assert_current_kind(y)
    assert_close(y, expected(), TOLERANCE[dtype])
    for name, param in ("raw", net.cell.h2h_weight), ("bias", activation.bias):
        loss = lambda value, name=name: np.vdot(numpy(head), expected(**{name: value}))  # noqa: E731
        assert_gradient(param.grad(), loss, numpy(param), 1e-5)


def test_a_cell_with_it_is_copied_frozen_and_exported(mode, hybrid, tmp_path):
    activation, inputs = ModReLU(), (normal(3, 2, 5), normal(2, 4))
    net = ready(Unrolled(ManifoldRNNCell(4, activation, manifold_class=Stiefel), "unroll"), hybrid)
    activation.bias.set_data(array(BIAS))
    net(*inputs)
    expected = elman(*map(numpy, inputs), [numpy(net.cell.i2h_weight), numpy(net.cell.h2h_weight)], BIAS)
    for cell in copy.deepcopy(net.cell), pickle.loads(pickle.dumps(net.cell)):
        assert_close(cell(inputs[0][0], [inputs[1]])[0], expected[0])
    frozen = freeze(net)
    frozen.hybridize()
    frozen(*inputs)
    frozen.export(str(tmp_path / "net"))
    assert_close(load_export(tmp_path, 2)(*inputs), expected)


def test_a_stock_cell_takes_it_too(hybrid):
    activation, inputs = ModReLU(), (normal(3, 2, 5), normal(2, 4))
    net = ready(Unrolled(rnn.RNNCell(4, activation), "unroll"), hybrid, init=mx.init.Normal(0.5))
    net(*inputs)
    activation.bias.set_data(array(BIAS))
    weights = numpy(net.cell.i2h_weight), numpy(net.cell.h2h_weight)
    assert_close(net(*inputs), elman(*map(numpy, inputs), weights, BIAS))
