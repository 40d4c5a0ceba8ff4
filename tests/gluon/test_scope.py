"""Who gets the effective weight, and who the raw one."""

import threading

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Oblique, Sphere, Stiefel
from tests.nn.cases import WEIGHTED, Parent, over
from tests.oracles import effective_rows
from tests.support import (
    array,
    assert_close,
    assert_current_kind,
    assert_gradient,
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


def product(x, weight):
    """``x @ weight.T`` for arrays and symbols of either mode."""
    F = mx.sym if isinstance(x, mx.sym.Symbol) else mx.nd
    y = F.dot(x.as_nd_ndarray(), weight.as_nd_ndarray(), transpose_b=True)
    return y.as_np_ndarray() if mx.npx.is_np_array() else y


class Owner:
    def __init__(self):
        super().__init__()
        self.weight = self.params.get("weight", shape=(3, 6))


def drifted(block, hybrid=False, cls=Stiefel, **options):
    gc.constrain(block, "weight", cls)
    nudge(ready(block, hybrid, **options).weight)
    return block


def assert_sees_a(call, param, cls=Stiefel):
    """`call(x)` is ``x @ A(W).T``, in its value and in its gradient."""
    x, head, W = normal(2, 6), np.random.standard_normal((2, 3)), numpy(param)
    with mx.autograd.record():
        output = call(x)
    output.backward(array(head))
    assert_close(output, numpy(x) @ effective_rows(cls, W).T)
    assert_gradient(param.grad(), lambda w: np.vdot(head, numpy(x) @ effective_rows(cls, w).T), W, 1e-5)


class Aliased(Owner, nn.Block):
    def predict(self, x):
        return product(x, self.weight.data())

    forward = predict


class This(Owner, nn.Block):
    def forward(this, x):
        return product(x, this.weight.data())


class Variadic(Owner, nn.Block):
    def forward(*arguments):
        return product(arguments[1], arguments[0].weight.data())


class Lambda(Owner, nn.Block):
    forward = lambda self, x: product(x, self.weight.data())  # noqa: E731


class ByName(Owner, nn.Block):
    def forward(self, x):
        return product(x, self.params[self.weight.name].data(x.ctx))


class ReadsAfterAChild(Owner, nn.Block):
    def __init__(self):
        super().__init__()
        self.child = nn.HybridLambda(lambda F, x: x * 1)
        self.child.hybridize()

    def forward(self, x):
        return product(self.child(x), self.weight.data())


@pytest.mark.parametrize("cls", [Aliased, This, Variadic, Lambda, ByName, ReadsAfterAChild])
def test_a_forward_pass_gets_a_however_it_is_spelled(cls, mode):
    block = cls()
    gc.constrain(block, "weight", Stiefel)
    block.initialize()
    nudge(block.weight)
    assert_sees_a(block, block.weight)


def test_calling_forward_directly_gets_a(mode, hybrid):
    for block in drifted(This()), drifted(nn.Dense(3, in_units=6), hybrid):
        assert_sees_a(block.forward, block.weight)


def test_a_block_assigned_its_forward_later_gets_a():
    block = drifted(This())
    block.forward = lambda x: product(x, block.weight.data())
    assert_sees_a(block, block.weight)


def test_a_users_own_unroll_gets_a_fresh_a_with_a_gradient(mode):
    class Model(This):
        def unroll(self, x):
            with mx.autograd.pause():
                self(x)
            return self(x)

    block = drifted(Model())
    assert_sees_a(block.unroll, block.weight)


def test_a_read_under_pause_does_not_cost_a_later_read_its_gradient(mode):
    class Model(Owner, nn.Block):
        def forward(self, x):
            with mx.autograd.pause():
                self.weight.data()
            return product(x, self.weight.data())

    block = drifted(Model())
    assert_sees_a(block, block.weight)


def test_a_forward_pass_that_trains_a_child_sees_each_new_weight():
    class InnerLoop(nn.Block):
        def __init__(self):
            super().__init__()
            self.layer = drifted(This())
            self.trainer = gc.ManifoldTrainer(self.layer.collect_params(), "sgd", {"learning_rate": 0.1})

        def forward(self, x):
            for _ in range(3):
                assert_sees_a(self.layer, self.layer.weight)
                self.trainer.step(1)
            return x

    InnerLoop()(normal(1))


def test_an_exception_in_a_forward_pass_ends_the_scope():
    class Failing(Owner, nn.Block):
        def forward(self, x):
            self.weight.data()
            raise KeyboardInterrupt

    block = drifted(Failing())
    with pytest.raises(KeyboardInterrupt):
        block(normal(2, 6))
    assert_close(block.weight.data(), block.weight, 0)


def test_a_forward_pass_does_not_reach_into_another_thread():
    seen = []

    class Spawning(Owner, nn.Block):
        def forward(self, x):
            thread = threading.Thread(target=lambda: seen.append(self.weight.data()))
            thread.start()
            thread.join()
            return product(x, self.weight.data())

    block = drifted(Spawning())
    assert_sees_a(block, block.weight)
    assert_close(seen[0], block.weight, 0)


@over([case for case in WEIGHTED if "hidden_size" not in case.arguments])
def test_a_subclass_that_overrides_hybrid_forward_is_handed_a(case, mode, hybrid):
    class Echo(case.cls):
        def hybrid_forward(self, F, *inputs, weight, **others):
            return weight * 1, super().hybrid_forward(F, *inputs, weight=weight, **others)

    inputs, subclass = case.inputs(), case._replace(cls=Echo).build()
    net, plain = ready(Parent(subclass), hybrid), Parent(case.build(params=subclass.params))
    net(*inputs)
    nudge(subclass.weight)
    weight, output = net(*inputs)
    assert_close(weight, case.effective(Stiefel, numpy(subclass.weight)))
    assert_close(output, plain(*inputs))  # The parent's code does not apply A again.


@pytest.mark.parametrize("base", [gc.ManifoldDense, nn.Dense])
@pytest.mark.parametrize("cls", [Sphere, Stiefel])
def test_a_subclass_may_hand_its_parent_another_weight(base, cls, mode, hybrid):
    class Masked(base):
        def hybrid_forward(self, F, x, weight, bias):
            return super().hybrid_forward(F, x, weight * weight, bias)

    layer, x = drifted(Masked(40, in_units=300), hybrid, cls), normal(2, 300)
    assert_close(layer(x), numpy(x) @ (effective_rows(cls, numpy(layer.weight)) ** 2).T)


def test_a_parent_that_reads_the_weight_of_a_folding_child_gets_a(mode, hybrid):
    class Autoencoder(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.encoder = gc.ManifoldDense(40, in_units=300, manifold_class=Stiefel)

        def hybrid_forward(self, F, x):
            weight = self.encoder.weight.var() if F is mx.sym else self.encoder.weight.data()
            return product(self.encoder(x), weight.transpose((1, 0)))

    net, x = ready(Autoencoder(), hybrid), normal(2, 300)
    nudge(net.encoder.weight)
    W = effective_rows(Stiefel, numpy(net.encoder.weight))
    assert_close(net(x), numpy(x) @ W.T @ W)


class Reading(nn.HybridBlock):
    """Passes the input through whatever `read` makes of a child's weight."""

    def __init__(self, read, cls=gc.ManifoldDense, **keywords):
        super().__init__()
        self.read, self.layer = read, cls(3, use_bias=False, in_units=6, **keywords)

    def hybrid_forward(self, F, x):
        return product(x, self.read(self.layer.weight))


def test_effective_weight_and_raw_weight_inside_a_forward_pass(mode, hybrid):
    for read, cls in (gc.effective_weight, Stiefel), (gc.raw_weight, gc.manifolds.Euclidean):
        net = ready(Reading(read, manifold_class=Stiefel), hybrid)
        nudge(net.layer.weight)
        assert_sees_a(net, net.layer.weight, cls)


def test_effective_weight_and_raw_weight_outside_a_forward_pass(mode):
    weight = drifted(This()).weight
    assert_sees_a(lambda x: product(x, gc.effective_weight(weight)), weight)
    assert_sees_a(lambda x: product(x, gc.raw_weight(weight)), weight, gc.manifolds.Euclidean)
    assert_current_kind(gc.effective_weight(weight)), assert_current_kind(gc.raw_weight(weight))


def test_both_functions_give_an_unconstrained_parameter_its_value(mode, hybrid):
    for read in gc.effective_weight, gc.raw_weight:
        stock = ready(nn.Dense(3, in_units=6))
        assert_close(read(stock.weight), stock.weight, 0)
        net = Reading(read, nn.Dense)
        assert_sees_a(ready(net, hybrid), net.layer.weight, gc.manifolds.Euclidean)


def test_both_functions_take_a_context():
    weight = drifted(This(), ctx=[mx.cpu(0), mx.cpu(1)]).weight
    effective, raw = gc.effective_weight(weight, mx.cpu(1)), gc.raw_weight(weight, mx.cpu(1))
    assert (effective.ctx, raw.ctx) == (mx.cpu(1), mx.cpu(1))
    assert_close(effective, effective_rows(Stiefel, numpy(weight)))


def test_both_functions_refuse_what_has_no_weight():
    layer = gc.ManifoldDense(3, in_units=6, manifold_class=Stiefel)
    for read in gc.effective_weight, gc.raw_weight:
        with pytest.raises(TypeError, match="Parameter"):
            read(layer)
        with pytest.raises((ValueError, RuntimeError), match="initialize"):
            read(layer.weight)


def test_a_recorded_read_outside_a_forward_pass_is_effective(mode):
    block = This()
    gc.constrain(block, "weight", Stiefel)
    weight = ready(block).weight
    assert_sees_a(lambda x: product(x, weight.data()), weight)
    assert_sees_a(lambda x: product(x, weight.list_data()[0]), weight)


def test_without_restoring_a_read_outside_a_forward_pass_is_raw(mode):
    weight = drifted(This()).weight
    assert_sees_a(lambda x: product(x, weight.data()), weight, gc.manifolds.Euclidean)


def test_pca_through_a_method_of_the_model_reaches_the_optimum():
    class Model(Owner, nn.Block):
        def encode(self, x):
            return product(x, self.weight.data())

    x = np.random.standard_normal((200, 6)) * [3, 2.5, 2, 1, 0.5, 0.1]
    model = Model()
    gc.constrain(model, "weight", Stiefel)
    trainer = mx.gluon.Trainer(ready(model).collect_params(), "adam", {"learning_rate": 0.03})
    for _ in range(150):
        with mx.autograd.record():
            loss = -(model.encode(array(x)) ** 2).sum()
        loss.backward()
        trainer.step(len(x))
    assert -loss.asscalar() == pytest.approx(np.linalg.eigvalsh(x.T @ x)[-3:].sum(), rel=5e-3)


class Regularized(mx.gluon.loss.Loss):
    def __init__(self, read):
        super().__init__(None, 0)
        self.read = read

    def hybrid_forward(self, F, y):
        return (y * 0).sum() + (self.read() ** 2).sum()


def test_a_loss_that_reads_another_blocks_weight_gets_a(mode):
    layer = drifted(nn.Dense(3, in_units=6), cls=Sphere)
    with mx.autograd.record():
        loss = Regularized(layer.weight.data)(layer(normal(2, 6)))
    assert numpy(loss).item() == pytest.approx(np.sum(effective_rows(Sphere, numpy(layer.weight)) ** 2))


def test_a_loss_that_asks_for_the_raw_weight_gets_its_gradient(mode):
    layer = drifted(nn.Dense(3, in_units=6), cls=Sphere)
    with mx.autograd.record():
        loss = Regularized(lambda: gc.raw_weight(layer.weight))(layer(normal(2, 6)))
        Regularized(lambda: gc.effective_weight(layer.weight))(normal(2))
    loss.backward()
    assert_close(layer.weight.grad(), 2 * numpy(layer.weight))


def test_a_loss_with_constrained_weights_of_its_own_gets_a(mode, hybrid):
    class Prototypes(mx.gluon.loss.Loss):
        def __init__(self):
            super().__init__(None, 0)
            self.weight = self.params.get("weight", shape=(3, 6))
            self.head = gc.ManifoldDense(2, in_units=3, manifold_class=Stiefel)

        def hybrid_forward(self, F, x, weight):
            y = product(x, weight)
            return y + 0 * self.head(y).sum(axis=1, keepdims=True).repeat(3, axis=1)

    loss = drifted(Prototypes(), hybrid, Oblique)
    assert_sees_a(loss, loss.weight, Oblique)


def assign_all(weight):
    weight[:] = 0.5


def scale_in_place(weight):
    weight *= 0.5


def assign_a_row(weight):
    weight[0][:] = 0.5


def copy_into(weight):
    normal(3, 6).copyto(weight)


def compute_into(weight):
    (mx.np if mx.npx.is_np_array() else mx.nd).abs(normal(3, 6), out=weight)


class Writing(Owner, nn.Block):
    def forward(self, x):
        self.write(self.weight)
        return product(x, self.weight.data())


@pytest.mark.parametrize("write", [assign_all, scale_in_place, assign_a_row, copy_into, compute_into])
def test_a_write_to_the_effective_weight_is_refused(write, mode):
    block = drifted(Writing())
    block.write, before = lambda param: write(param.data()), numpy(block.weight)
    with pytest.raises(ValueError, match="raw_weight"):
        block(normal(2, 6))
    assert_close(block.weight, before, 0)


@pytest.mark.parametrize(
    "write",
    [
        lambda param: assign_all(gc.raw_weight(param)),
        lambda param: param.set_data(array(np.full((3, 6), 0.5))),
    ],
)
def test_a_write_to_the_raw_weight_is_seen_by_the_same_forward_pass(write, mode):
    block, x = drifted(Writing(), cls=Sphere), normal(2, 6)
    block.write = lambda param: (param.data(), write(param))
    assert_close(block(x), numpy(x) @ effective_rows(Sphere, np.full((3, 6), 0.5)).T)
    assert_close(block.weight, np.full((3, 6), 0.5), 0)


def test_a_forward_hook_that_saves_or_reports_sees_the_raw_weight(tmp_path):
    layer = ready(gc.ManifoldDense(3, in_units=6, manifold_class=Stiefel))
    nudge(layer.weight, 0.01)
    reports = []
    layer.register_forward_hook(lambda *_: layer.save_parameters(str(tmp_path / "layer")))
    layer.register_forward_hook(lambda *_: reports.append(gc.feasibility_report(layer)))
    sequential(layer)(normal(2, 6))
    assert_close(mx.nd.load(str(tmp_path / "layer"))["weight"], layer.weight, 0)
    assert reports[0]["weight"].raw == gc.feasibility_report(layer)["weight"].raw


def test_summary_counts_a_constrained_weight(capsys):
    net = ready(sequential(gc.ManifoldDense(3, manifold_class=Stiefel)))
    net.summary(normal(2, 6))
    assert "Total params: 21" in capsys.readouterr().out
