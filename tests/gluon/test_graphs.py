"""Traced graphs: subgraphs, staleness, constants and the cost of tracing."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import gluon_cdopt as gc
from gluon_cdopt.manifolds import GeneralizedStiefel, Sphere, Stiefel, StiefelRange
from tests.manifolds.cases import POSITIVE
from tests.nn.forms import choosing
from tests.oracles import effective_row_major, effective_rows
from tests.support import (
    array,
    assert_close,
    assert_gradient,
    leave_to_the_penalty,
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
from mxnet.gluon import nn

SQUARE_LAYERS = {
    "twin": lambda cls, args: gc.ManifoldDense(6, in_units=6, manifold_class=cls, manifold_args=args),
    "lesson": lambda cls, args: gc.MyDense(6, 6, manifold_class=cls, manifold_args=args),
}
MANIFOLDS = [(Sphere, {}), (Stiefel, {}), (GeneralizedStiefel, {"B": POSITIVE})]


class Branching(nn.HybridBlock):
    """Reads the weight in both branches and, if `outside`, before and after them."""

    def __init__(self, layer, outside):
        super().__init__()
        self.layer, self.outside = layer, layer if outside else lambda x: x

    def hybrid_forward(self, F, x, flag):
        x = self.outside(x)
        return self.outside(F.contrib.cond(flag > 0, lambda: self.layer(x), lambda: 3 * self.layer(-x)))


class Looping(Branching):
    def hybrid_forward(self, F, x, steps):
        def body(step, state):
            y = self.layer(F.broadcast_add(state, step))
            return y, y

        first, last = F.contrib.foreach(body, steps, self.outside(x))
        second, _ = F.contrib.foreach(body, steps, last)
        return self.outside(F.sum(first + second, axis=0))


def output_and_gradient(net, inputs, head):
    with mx.autograd.record():
        output = net(*inputs)
    output.backward(head)
    return numpy(output), numpy(net.layer.weight.grad())


@pytest.mark.parametrize("kind", SQUARE_LAYERS)
@pytest.mark.parametrize(("cls", "args"), MANIFOLDS)
# MXNet's cond gets the gradient of any weight wrong, if that is also read outside it.
@pytest.mark.parametrize(("flow", "outside"), [(Branching, False), (Looping, False), (Looping, True)])
def test_control_flow_in_a_graph_equals_the_eager_run(flow, outside, cls, args, kind):
    net = ready(flow(SQUARE_LAYERS[kind](cls, args), outside))
    nudge(net.layer.weight)
    x, head = normal(4, 6), normal(4, 6)
    controls = [array([1]), array([-1])] if flow is Branching else [normal(3, 1, 6)]
    expected = [output_and_gradient(net, (x, control), head) for control in controls]
    for static in False, True:
        net.hybridize(static_alloc=static)
        for control, (output, gradient) in zip(controls, expected):
            actual = output_and_gradient(net, (x, control), head)
            assert_close(actual[0], output), assert_close(actual[1], gradient)


def test_a_weight_read_directly_in_both_branches():
    class Direct(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.layer = gc.ManifoldDense(6, use_bias=False, in_units=6, manifold_class=Stiefel)

        def hybrid_forward(self, F, x, flag):
            def branch(scale):
                return lambda: scale * F.dot(x, gc.effective_weight(self.layer.weight))

            return F.contrib.cond(flag > 0, branch(1), branch(3))

    net, x, head = ready(Direct(), hybrid=True), normal(4, 6), normal(4, 6)
    nudge(net.layer.weight)
    for flag, scale in (1, 1), (-1, 3):
        _, gradient = output_and_gradient(net, (x, array([flag])), head)

        def loss(w):
            return np.vdot(numpy(head), numpy(x) @ effective_rows(Stiefel, w))

        assert_gradient(gradient / scale, loss, numpy(net.layer.weight), 1e-5)


def test_every_graph_that_holds_a_weight_follows_its_constraint(tmp_path):
    layer, x = nn.Dense(6, use_bias=False), normal(2, 6)
    nets = [
        ready(sequential(layer), hybrid=True),
        sequential(nn.Dense(6, use_bias=False, params=layer.params)),
    ]
    nets[1].hybridize(static_alloc=True, static_shape=True)
    for net in nets:
        net(x)
    gc.constrain(layer, "weight", Sphere)
    nudge(layer.weight, 0.02)
    expected = numpy(x) @ effective_rows(Sphere, numpy(layer.weight)).T
    with pytest.raises(RuntimeError, match="run forward"):  # Rather than write the stale graph.
        nets[0].export(str(tmp_path / "net"))
    for net in nets:
        assert_close(net(x), expected)


def with_constants(prefix=None):
    net = nn.HybridSequential(prefix)
    with net.name_scope():
        net.add(
            gc.ManifoldDense(4, in_units=6, manifold_class=GeneralizedStiefel, manifold_args={"B": POSITIVE}),
            gc.ManifoldDense(2, in_units=4, manifold_class=StiefelRange),
            gc.HalfFourier(2),
        )
    return net


def drifted_with_constants(hybrid=False, prefix=None):
    net = ready(with_constants(prefix), hybrid)
    nudge(net[0].weight, 0.01), nudge(net[1].weight, 0.01)
    return net


def test_a_symbol_block_made_from_a_net_keeps_its_constants(mode, tmp_path):
    net, x = drifted_with_constants(), normal(3, 6)
    data = mx.sym.var("data").as_np_ndarray() if mode == "np" else mx.sym.var("data")
    block = nn.SymbolBlock(net(data), data, params=net.collect_params())
    gradients = []
    for model in net, block:
        with mx.autograd.record():
            output = model(x)
        output.backward()
        gradients.append(numpy(net[0].weight.grad()))
    assert_close(output, net(x))
    assert_close(*gradients)
    block.export(str(tmp_path / "net"))
    assert_close(load_export(tmp_path)(x), output)
    assert list(gc.feasibility_report(net)) == ["0.weight", "1.weight"]


def test_a_symbol_block_runs_inside_a_parent(hybrid):
    net, x, data = drifted_with_constants(), normal(3, 6), mx.sym.var("data")
    parent = sequential(nn.SymbolBlock(net(data), data, params=net.collect_params()))
    expected = numpy(net(x))
    parent.hybridize(hybrid)
    assert_close(parent(x), expected)


@pytest.mark.parametrize("prefix", ["same_", None])
def test_save_and_load_keep_the_constants(prefix, hybrid, tmp_path):
    net, x = drifted_with_constants(hybrid, prefix), normal(3, 6)
    expected = numpy(net(x))
    net.save(str(tmp_path / "net"))
    loaded = with_constants(prefix)
    loaded.load(str(tmp_path / "net"))
    leave_to_the_penalty(loaded)
    assert_close(loaded(x), expected)
    assert_close(loaded[0].weight, net[0].weight, 0)


@pytest.mark.parametrize("in_units", [6, 0])
def test_the_first_calls_inference_grows_linearly_with_depth(in_units, monkeypatch):
    def inferences(depth):
        def unit():
            return [
                gc.ManifoldDense(6, in_units=in_units, manifold_class=Stiefel),
                gc.ManifoldDense(
                    6, in_units=in_units, manifold_class=GeneralizedStiefel, manifold_args={"B": POSITIVE}
                ),
                gc.MyDense(6, 6, manifold_class=Sphere),
            ]

        net = ready(sequential(*[layer for _ in range(depth) for layer in unit()]), hybrid=True)
        sizes = []

        def measured(infer):
            return lambda graph, *a, **k: sizes.append(len(graph.list_inputs())) or infer(graph, *a, **k)

        with monkeypatch.context() as patch:
            for name in "_infer_shape_impl", "_infer_type_impl":
                patch.setattr(mx.sym.Symbol, name, measured(getattr(mx.sym.Symbol, name)))
            net(normal(2, 6)).wait_to_read()
        return sum(sizes)

    assert 0 < inferences(12) <= 4.5 * inferences(3)


@pytest.mark.parametrize("first", [1, 4096])
def test_the_form_for_the_first_batch_serves_every_other(first):
    net = ready(sequential(gc.ManifoldBilinear(1024, 16, 128, False, manifold_class=Stiefel)), hybrid=True)
    nudge(net[0].weight)
    W = effective_row_major(Stiefel, numpy(net[0].weight))
    for turn, rows in enumerate([first, 1, 4096]):
        x1, x2 = normal(rows, 1024), normal(rows, 16)
        with choosing() as chosen:
            assert_close(net((x1, x2))[-1], W @ numpy(x2)[-1] @ numpy(x1)[-1])
        assert bool(chosen) == (turn == 0)


@pytest.mark.parametrize("in_units", [6, 0])
def test_the_users_code_is_traced_once(in_units, mode):
    class Counting(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.layer = gc.ManifoldDense(6, in_units=in_units, manifold_class=Stiefel)
            self.numbers = itertools.count(1)

        def hybrid_forward(self, F, x):
            return self.layer(x) * 0 + next(self.numbers)

    net = ready(Counting(), hybrid=True)
    assert [numpy(net(normal(rows, 6))).mean() for rows in (1, 300, 1)] == [1, 1, 1]


@pytest.mark.parametrize("start", ["warm", "cold", "frozen", "written"])
def test_threads_share_one_graph_at_any_batch(start):
    net = ready(sequential(*[gc.ManifoldDense(64, manifold_class=Stiefel) for _ in range(2)]))
    batches = [normal(rows, 64) for rows in (1, 4, 300, 32)]
    expected = [numpy(net(x)) for x in batches]
    net = gc.freeze(net) if start == "frozen" else net
    net.hybridize()
    if start != "cold":
        net(normal(8, 64)).wait_to_read()
    if start == "written":
        net[0].weight.data()[:] *= 3

    def serve(x):
        return [net(x).asnumpy() for _ in range(25)]

    with ThreadPoolExecutor(4) as pool:
        for outputs, output in zip(pool.map(serve, batches), expected):
            assert_close(outputs, [output] * 25)


def test_an_unused_output_costs_no_other_layer_its_gradient():
    class Two(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.used, self.spare = (gc.ManifoldDense(6, in_units=6, manifold_class=Stiefel) for _ in "ab")

        def hybrid_forward(self, F, x):
            return self.used(x), self.spare(x)

    net, x, head, gradients = ready(Two()), normal(4, 6), normal(4, 6), []
    for hybrid in False, True:
        net.hybridize(hybrid)
        with mx.autograd.record():
            output = net(x)[0]
        output.backward(head)
        gradients.append(numpy(net.used.weight.grad()))
    assert np.abs(gradients[0]).max() > 0.1
    assert_close(*gradients)


@pytest.mark.parametrize("holds_student", [False, True])
def test_one_graph_does_not_take_a_copys_weight_for_the_originals(holds_student):
    student = ready(gc.ManifoldDense(3, in_units=6, manifold_class=Stiefel))
    teacher = gc.freeze(student)
    nudge(student.weight)

    def difference(F, x):
        ours = (
            student(x) if holds_student else F.dot(x, gc.effective_weight(student.weight), transpose_b=True)
        )
        return ours - F.dot(x, gc.effective_weight(teacher.weight), transpose_b=True)

    net = nn.HybridLambda(difference)
    if holds_student:
        net.student = student
    expected = effective_rows(Stiefel, numpy(student.weight)) - numpy(teacher.weight)
    assert_close(net(array(np.eye(6))), expected.T)
    net.hybridize()
    with pytest.raises(ValueError, match=f"two parameters are named {student.weight.name}"):
        net(array(np.eye(6)))
