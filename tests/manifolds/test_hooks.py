"""Each optional member of a user's manifold is used as the manual says, and training ends at the optimum.

Most tests minimize the distance from a weight to a target, so the optimum is the target's projection.
"""

import gluon_cdopt as gc
from gluon_cdopt.manifolds import (
    Manifold,
    Oblique,
    SpectralBall,
    Sphere,
    Stiefel,
    in_numpy,
    operators,
)
from tests.manifolds.cases import CASES, over
from tests.support import array, assert_close, normal, numpy, ready

import mxnet as mx
import numpy as np
import pytest

TARGET = np.array([[3.0, -1, 0.5, 2], [0.5, 2, 1, -1], [-1, 0.5, 2, 0.25]])


def unit_rows(values):
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


def polar(values):
    left, _, right = np.linalg.svd(values, full_matrices=False)
    return left @ right


class UnitRows(Manifold):
    """A user's own `Oblique`, with none of the optional members."""

    def C(self, X):
        return X.square().sum(axis=-1, keepdims=True) - 1

    def A(self, X):
        return operators(X).broadcast_div(2 * X, 2 + self.C(X))


class UnitBall(Manifold):
    """A user's own set with a boundary: rows of norm at most one."""

    has_inequalities = True
    block_axes = 1

    def C(self, X):
        return operators(X).relu(X.square().sum(axis=-1, keepdims=True) - 1)

    def A(self, X):
        return X

    def closed_form_projection(self, values):
        return values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), 1)


def dense(cls, shape=TARGET.shape, hybrid=False, init=None, **keywords):
    layer = gc.ManifoldDense(shape[0], in_units=shape[1], use_bias=False, manifold_class=cls, **keywords)
    return ready(layer, hybrid, init=init or mx.init.Normal(0.5))


def train(layers, steps=150, target=TARGET, optimizer="sgd", **options):
    """Pull each layer's weight toward `target`, through its forward pass. Returns the effective weights."""
    params = [layer.weight for layer in layers]
    trainer = mx.gluon.Trainer(params, optimizer, {"learning_rate": 0.2, **options})
    inputs = array(np.eye(target.shape[1]))
    outputs = array(target.T)
    for _ in range(steps):
        with mx.autograd.record():
            losses = [((layer(inputs) - outputs) ** 2).sum() / 2 for layer in layers]
        mx.autograd.backward(losses)
        trainer.step(1)
    return [numpy(gc.effective_weight(param)) for param in params]


def test_the_trainer_keeps_what_restore_returns_in_mxnet(mode, hybrid):
    class Normalizing(UnitRows):
        def restore(self, X, tolerance):
            assert type(X) is mx.nd.NDArray and X.shape == self.var_shape and tolerance == 1e-3
            return X / X.norm(axis=-1, keepdims=True)

    layer = dense(Normalizing, hybrid=hybrid)
    train([layer], steps=1, learning_rate=0.005)
    # The default would leave so short a step alone, about 1e-4 off the manifold.
    assert_close(np.linalg.norm(numpy(layer.weight), axis=1), np.ones(3), 3e-7)
    assert_close(train([layer])[0], unit_rows(TARGET), 1e-4)


@pytest.mark.parametrize("in_place", [False, True])
def test_the_trainer_keeps_what_restore_returns_in_numpy(in_place):
    class Normalizing(UnitRows):
        @in_numpy
        def restore(self, X, tolerance):
            assert type(X) is np.ndarray and X.shape == self.var_shape
            return np.divide(X, np.linalg.norm(X, axis=-1, keepdims=True), out=X if in_place else None)

    layer = dense(Normalizing)
    train([layer], steps=1, learning_rate=0.005)
    assert_close(np.linalg.norm(numpy(layer.weight), axis=1), np.ones(3), 3e-7)
    assert_close(train([layer])[0], unit_rows(TARGET), 1e-4)

    point = array(TARGET)
    assert_close(layer.manifold.restore(point, 1e-3), unit_rows(TARGET))
    assert_close(point, TARGET, 0)


@pytest.mark.parametrize("hooks", [["restore"], ["restore", "retract"]], ids="+".join)
def test_hooks_that_return_none_leave_the_work_to_the_projection(hooks):
    projected = []

    class Projecting(UnitRows):
        def closed_form_projection(self, values):
            projected.append(values)
            return unit_rows(values)

    layer = dense(type("Declining", (Projecting,), dict.fromkeys(hooks, lambda self, *args: None)))
    projected.clear()
    train([layer], steps=1)
    assert projected
    assert gc.feasibility_report(layer)["weight"].effective <= 1e-3
    assert_close(train([layer], steps=100)[0], unit_rows(TARGET), 1e-3)


def test_retract_replaces_the_cap_and_restore(mode, hybrid):
    calls = []

    class Uncapped(UnitRows):
        def retract(self, old, new, fraction, tolerance):
            calls.append((old.copy(), fraction, tolerance))
            return unit_rows(new)

    layer = dense(Uncapped, hybrid=hybrid)
    start = numpy(layer.weight)
    train([layer], steps=1)
    ((old, fraction, tolerance),) = calls
    assert_close(old, start, 0)
    assert (fraction, tolerance) == (0.05, 1e-3)
    tangent = TARGET - start * (TARGET * start).sum(axis=1, keepdims=True)
    assert_close(layer.weight, unit_rows(start + 0.2 * tangent))
    assert_close(train([layer])[0], unit_rows(TARGET), 1e-4)


@pytest.mark.parametrize("kind", ["mxnet", "numpy"])
def test_cap_step_sets_the_length_of_a_step(kind):
    def clip_each_entry(self, old, new, fraction):
        assert type(new) is (np.ndarray if kind == "numpy" else mx.nd.NDArray)
        return old + (new - old).clip(-fraction / 100, fraction / 100)

    cap_step = in_numpy(clip_each_entry) if kind == "numpy" else clip_each_entry
    layer = dense(type("Cautious", (UnitRows,), {"cap_step": cap_step}))
    start = unit_rows(TARGET + 0.05)
    layer.weight.set_data(array(start))
    train([layer], steps=1)
    assert np.abs(numpy(layer.weight) - start).max() == pytest.approx(5e-4, rel=1e-2)
    assert_close(train([layer])[0], unit_rows(TARGET), 1e-4)


@over(CASES)
@pytest.mark.parametrize("hook", ["cap_step", "restore", "retract"])
def test_a_subclass_of_any_built_in_can_override_a_hook_and_call_its_parent(cls, shape, args, hook):
    calls = []

    def counting(self, *arguments):
        calls.append(hook)
        return getattr(cls, hook)(self, *arguments)

    manifold = type("Counting", (cls,), {hook: counting})(shape, **args)
    old = manifold.Init_point().asnumpy()
    new = old + 0.01 * np.random.standard_normal(shape).astype("float32")
    expected = cls(shape, **args).retract(old, new.copy(), 0.05, 1e-3)
    assert_close(manifold.retract(old, new.copy(), 0.05, 1e-3), expected, 2e-3)
    assert calls == [hook]


def test_an_override_of_retract_is_never_handed_a_stack():
    class Normalizing(Sphere):
        def retract(self, old, new, fraction, tolerance):
            assert new.shape == TARGET.shape  # The next line would be wrong for several weights at once.
            return new / np.linalg.norm(new)

    for weight in train([dense(Normalizing) for _ in range(4)], steps=60):
        assert_close(weight, TARGET / np.linalg.norm(TARGET), 1e-4)


def test_an_override_of_retract_is_never_handed_the_transpose():
    class ByQR(Stiefel):
        def retract(self, old, new, fraction, tolerance):
            q, r = np.linalg.qr(new)  # It would be wrong for a wide matrix.
            return q * np.sign(np.diag(r))

    assert_close(train([dense(ByQR)])[0], polar(TARGET), 1e-4)


@pytest.mark.parametrize("hook", ["riemannian_gradient", "start_from", "squared_violation", "fold"])
def test_other_overrides_on_stiefel_are_handed_one_tall_matrix(hook):
    shapes = set()

    def watching(self, X, *arguments):
        shapes.add(X.shape)
        return getattr(Stiefel, hook)(self, X, *arguments)

    cls = type("Watching", (Stiefel,), {hook: watching, "has_own_metric": hook == "riemannian_gradient"})
    layers = [dense(cls, penalty_param=1) for _ in range(4)]
    train(layers, steps=1)
    gc.get_quad_penalty(layers[0])
    assert shapes == {(4, 3)}


def test_the_optimizer_gets_the_riemannian_gradient():
    class Halving(UnitRows):
        has_own_metric = True

        def riemannian_gradient(self, X, gradient):
            return gradient / 2

    halving, plain = dense(Halving), dense(UnitRows)
    plain.weight.set_data(halving.weight.data())
    assert_close(train([halving], 1, learning_rate=0.01)[0], train([plain], 1, learning_rate=0.005)[0], 1e-6)
    assert_close(train([halving])[0], unit_rows(TARGET), 1e-4)


def test_closed_form_projection_replaces_the_search():
    class Upper(UnitRows):
        def closed_form_projection(self, values):
            return unit_rows(np.abs(values))

    assert_close(Upper(TARGET.shape).project(TARGET), unit_rows(np.abs(TARGET)), 1e-12)
    assert (numpy(dense(Upper).weight) >= 0).all()


def test_start_from_chooses_the_first_weight(mode):
    class Opposite(UnitRows):
        def start_from(self, drawn):
            return -drawn / drawn.norm(axis=-1, keepdims=True)

    assert_close(dense(Opposite, init=mx.init.One()).weight, np.full(TARGET.shape, -0.5))


def test_squared_violation_is_the_penalty(mode):
    class Tripled(UnitRows):
        def squared_violation(self, X):
            return 3 * super().squared_violation(X)

    layer = dense(Tripled, restore=False, penalty_param=2)
    layer.weight.set_data(array(TARGET))
    expected = 2 * 3 * (((TARGET**2).sum(axis=1) - 1) ** 2).sum()
    assert numpy(gc.get_quad_penalty(layer)).item() == pytest.approx(expected)


def test_a_layer_applies_what_fold_returns_to_its_outputs(mode, hybrid):
    scaled = []

    class Folding(UnitRows):
        def fold(self, X, rows, axis):
            if axis != 0:
                return None
            factors = (2 / (2 + self.C(X))).reshape((1, -1))

            def scale(outputs):
                scaled.append(outputs)
                return operators(X).broadcast_mul(outputs, factors)

            return scale

    layer = dense(Folding, hybrid=hybrid)
    assert_close(train([layer])[0], unit_rows(TARGET), 1e-4)
    assert scaled

    layer.restore = False
    layer.weight.set_data(array(TARGET))
    x = normal(5, 4)
    effective = 2 * TARGET / (1 + (TARGET**2).sum(axis=1, keepdims=True))
    assert_close(layer(x), numpy(x) @ effective.T)


def test_for_transpose_does_the_work_where_the_layout_would_transpose():
    shapes = set()

    class Watched(UnitRows):
        def A(self, X):
            shapes.add(X.shape)
            return super().A(X)

    class UnitColumns(Manifold):
        tall = True

        def C(self, X):
            return X.square().sum(axis=0, keepdims=True) - 1

        def A(self, X):
            return operators(X).broadcast_div(2 * X, 2 + self.C(X))

        def for_transpose(self):
            return Watched(self.var_shape[::-1])

    layer = dense(UnitColumns)
    assert layer.manifold.var_shape == (4, 3)
    assert_close(train([layer])[0], unit_rows(TARGET), 1e-4)
    assert shapes == {(3, 4)}


@pytest.mark.parametrize(("tall", "var_shape"), [(None, (3, 4)), (False, (3, 4)), (True, (4, 3))])
def test_tall_decides_whether_a_wide_weight_is_transposed(tall, var_shape):
    layer = dense(type("Oriented", (UnitRows,), {"tall": tall}))
    assert layer.manifold.var_shape == var_shape
    assert_close(np.linalg.norm(numpy(layer.weight), axis=0 if tall else 1), np.ones(var_shape[0]))


@pytest.mark.parametrize(("block_axes", "length"), [(1, 0.05), (None, 0.05 * 3**0.5)])
def test_block_axes_decides_what_is_capped_together(block_axes, length):
    layer = dense(type("Blocked", (UnitRows,), {"block_axes": block_axes}))
    start = np.eye(3, 4)
    layer.weight.set_data(array(start))
    target = start.copy()
    target[0, 3] = 100  # Only the first row wants to move.
    assert train([layer], 1, target)[0][0, 3] == pytest.approx(length, rel=0.01)


@pytest.mark.parametrize(("any_batch", "shape"), [(False, (3, 4)), (True, (4, 3, 4))])
def test_any_batch_lets_the_trainer_stack_weights(any_batch, shape):
    shapes = set()

    def retract(self, old, new, fraction, tolerance):
        shapes.add(new.shape)
        return UnitRows.retract(self, old, new, fraction, tolerance)

    cls = type("Stacking", (UnitRows,), {"any_batch": any_batch, "block_axes": 1, "retract": retract})
    for weight in train([dense(cls) for _ in range(4)], steps=100):
        assert_close(weight, unit_rows(TARGET), 1e-4)
    assert shapes == {shape}


def test_has_constant_norm_skips_weight_decay():
    class Shifted(Manifold):
        """A sphere that is not centred at zero, so that decay shows."""

        def C(self, X):
            return Oblique(self.var_shape).C(X - 1)

        def A(self, X):
            return Oblique(self.var_shape).A(X - 1) + 1

    skipping = type("Skipping", (Shifted,), {"has_constant_norm": True})
    decayed, skipped = train([dense(Shifted), dense(skipping)], wd=1.0, learning_rate=0.1)
    assert_close(decayed, 1 + unit_rows(TARGET / 2 - 1), 1e-3)
    assert_close(skipped, 1 + unit_rows(TARGET - 1), 1e-3)


def test_has_inequalities_keeps_a_weight_inside_and_reaches_the_boundary():
    target = TARGET * [[1], [1], [0.1]]  # The last row is inside.
    expected = np.vstack([unit_rows(target[:2]), target[2:]])
    (weight,) = train([dense(UnitBall)], target=target)
    assert_close(weight, expected, 1e-3)


@pytest.mark.parametrize("one_rate", [True, False])
def test_one_rate_per_block_keeps_adam_at_an_optimum_on_the_boundary(one_rate):
    layer = dense(type("Ball", (UnitBall,), {"one_rate_per_block": one_rate}))
    layer.weight.set_data(array(unit_rows(TARGET)))
    (weight,) = train([layer], 30, optimizer="adam", learning_rate=0.01)
    error = np.abs(weight - unit_rows(TARGET)).max()
    assert error < 1e-3 if one_rate else error > 0.05


@pytest.mark.parametrize("is_spectral", [True, False])
def test_is_spectral_lets_muon_orthogonalize_the_step(is_spectral):
    layer = dense(type("Ball", (SpectralBall,), {"is_spectral": is_spectral}), init=mx.init.Zero())
    target = np.eye(3, 4) * [[4], [2], [1]]
    singular_values = np.diag(train([layer], 1, target, "muon", learning_rate=0.02)[0])
    ratio = singular_values[0] / singular_values[2]
    assert ratio < 2 if is_spectral else ratio == pytest.approx(4, rel=1e-3)
