"""Random sequences of everything that can happen to a network, held against NumPy after each action."""

import copy
import random

import gluon_cdopt as gc
from gluon_cdopt.manifolds import Euclidean, GeneralizedStiefel, Oblique, Sphere, Stiefel
from tests.manifolds.cases import POSITIVE
from tests.nn.cases import bilinear
from tests.oracles import effective_row_major, effective_rows, formulas, variable_of_rows
from tests.support import (
    TOLERANCE,
    assert_close,
    assert_gradient,
    assert_same_weights,
    load_export,
    normal,
    nudge,
    numpy,
    parameter,
    repickled,
    sequential,
    snapshot,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

WEIGHTS = ["0.weight", "1.weight", "2.weight"]
ARGS = {GeneralizedStiefel: {"B": POSITIVE}}


class Life:
    """A network, and what it should be: its raw weights, their manifolds, its dtype and its context."""

    def __init__(self, choose, folder):
        self.choose, self.folder = choose, folder
        self.manifolds = dict(zip(WEIGHTS, (GeneralizedStiefel, Oblique, Sphere)))
        self.dtype, self.ctx, self.options = "float32", mx.cpu(0), {"active": choose([False, True])}
        self.net = sequential(
            gc.ManifoldDense(5, "tanh", manifold_class=GeneralizedStiefel, manifold_args={"B": POSITIVE}),
            nn.Dense(4),
            gc.ManifoldBilinear(0, 0, 2, manifold_class=Sphere),
        )
        gc.constrain(self.net, "1.weight", Oblique)
        self.net.hybridize(**self.options)
        self.initialize()
        self.save()

    def batch(self):
        return normal(self.choose([1, 3, 200]), 6, dtype=self.dtype, ctx=self.ctx)

    def effective(self, raw, path):
        cls = self.manifolds[path]
        if path == "2.weight":
            return effective_row_major(cls, raw[path])
        return effective_rows(cls, raw[path], **ARGS.get(cls, {}))

    def violation(self, path, weight):
        cls = self.manifolds[path]
        X = weight.reshape(-1, len(weight)) if path == "2.weight" else variable_of_rows(cls, weight)[0]
        return np.linalg.norm(formulas(cls, **ARGS.get(cls, {})).C(X))

    def output(self, x, **changed):
        raw = {**self.raw, **changed}
        first, second, third = (self.effective(raw, path) for path in WEIGHTS)
        hidden = np.tanh(numpy(x) @ first.T + raw["0.bias"]) @ second.T + raw["1.bias"]
        return bilinear(hidden, hidden, third, raw["2.bias"])

    def check(self):
        assert_same_weights(snapshot(self.net), self.raw)
        constrained = [path for path in WEIGHTS if self.manifolds[path] is not Euclidean]
        assert list(gc.feasibility_report(self.net)) == constrained
        x = self.batch()
        output = self.net(x)
        assert (output.dtype, output.ctx) == (np.dtype(self.dtype), self.ctx)
        assert_close(output, self.output(x), TOLERANCE[self.dtype])

    def accept_projected(self, paths):
        """These weights, and no others, have moved onto their manifolds."""
        for path in paths:
            self.raw[path] = numpy(parameter(self.net, path))
            assert self.violation(path, self.raw[path]) < 1e-5

    def set_restore(self, value):
        for path in gc.feasibility_report(self.net):
            parameter(self.net, path).restore = value
        if value:
            gc.project(self.net)
            self.accept_projected(WEIGHTS)

    def backward(self):
        x = self.batch()
        with mx.autograd.record():
            loss = self.net(x).mean()
        loss.backward()
        path = self.choose(WEIGHTS)
        gradient = parameter(self.net, path).grad()
        assert_gradient(gradient, lambda w: self.output(x, **{path: w}).mean(), self.raw[path], 1e-5)

    # The actions

    def initialize(self):
        self.net.initialize(mx.init.Normal(0.4), self.ctx, force_reinit=True)
        self.net(self.batch())
        self.raw = snapshot(self.net)
        self.accept_projected(WEIGHTS)

    def hybridize(self):
        self.options = self.choose([{"active": False}, {}, {"static_alloc": True, "static_shape": True}])
        self.net.hybridize(**self.options)

    def drift(self):
        for path in WEIGHTS:
            if self.violation(path, self.raw[path]) < 0.1:
                nudge(parameter(self.net, path), 0.02)
        self.raw = snapshot(self.net)

    def penalty_step(self):
        self.set_restore(False)
        self.backward()
        for path in self.raw:
            self.raw[path] = self.raw[path] - 0.01 * numpy(parameter(self.net, path).grad())
        mx.gluon.Trainer(self.net.collect_params(), "sgd", {"learning_rate": 0.01}).step(1)
        assert_same_weights(snapshot(self.net), self.raw, 1e-6)
        self.raw = snapshot(self.net)

    def step(self):
        self.set_restore(True)
        self.backward()
        mx.gluon.Trainer(self.net.collect_params(), "adam", {"learning_rate": 0.1}).step(1)
        before, self.raw = self.raw, snapshot(self.net)
        for path in WEIGHTS:
            assert np.any(self.raw[path] != before[path])
            assert self.violation(path, self.effective(self.raw, path)) <= 1e-3

    def constrain(self):
        path = self.choose(WEIGHTS)
        if self.manifolds[path] is not Euclidean:
            self.unconstrain(path)
        cls = self.choose([Sphere, Oblique, Stiefel] + [GeneralizedStiefel] * (path == "0.weight"))
        gc.constrain(self.net, path, cls, manifold_args=ARGS.get(cls))
        self.manifolds[path] = cls
        self.accept_projected([path])

    def unconstrain(self, path=None):
        path = path or self.choose(WEIGHTS)
        if self.manifolds[path] is not Euclidean:
            gc.unconstrain(self.net, path)
            self.accept_projected([path])
            self.manifolds[path] = Euclidean

    def freeze(self):
        frozen, original = gc.freeze(self.net, tolerance=0.5), self.net
        self.check()
        if self.choose([False, False, True]):
            self.net = frozen
            self.accept_projected(WEIGHTS)
            self.manifolds = dict.fromkeys(WEIGHTS, Euclidean)
            original.initialize(force_reinit=True)

    def copy(self):
        original = self.net
        original.hybridize(**self.options)  # Gluon cannot copy a container that holds a compiled graph.
        self.net = self.choose([copy.deepcopy, repickled])(original)
        original.initialize(force_reinit=True)

    def save(self):
        self.net.save_parameters(str(self.folder / "saved"))
        self.saved = dict(self.raw), dict(self.manifolds)

    def load(self):
        raw, manifolds = self.saved
        if all(self.manifolds[path] in (Euclidean, manifolds[path]) for path in WEIGHTS):
            self.set_restore(False)  # It may have been saved far off.
            self.net.load_parameters(str(self.folder / "saved"), self.ctx, cast_dtype=True)
            self.raw = {path: values.astype(self.dtype) for path, values in raw.items()}

    def export(self):
        if self.options.get("active", True):
            self.net.export(str(self.folder / "net"))
            x = self.batch().copyto(mx.cpu())
            assert_close(load_export(self.folder)(x), self.output(x), TOLERANCE[self.dtype])

    def cast(self):
        self.dtype = "float64" if self.dtype == "float32" else "float32"
        self.net.cast(self.dtype)
        self.raw = {path: values.astype(self.dtype) for path, values in self.raw.items()}

    def reset_ctx(self):
        self.ctx = mx.cpu(1 - self.ctx.device_id)
        self.net.collect_params().reset_ctx(self.ctx)


ACTIONS = [Life.initialize, Life.hybridize, Life.drift, Life.penalty_step, Life.step, Life.constrain]
ACTIONS += [Life.unconstrain, Life.freeze, Life.copy, Life.save, Life.load, Life.export, Life.cast]
ACTIONS += [Life.reset_ctx, Life.drift, Life.constrain]


@pytest.mark.parametrize("seed", range(6))
def test_a_random_life(seed, mode, tmp_path):
    choose = random.Random(f"{seed} {mode}").choice
    life = Life(choose, tmp_path)
    for _ in range(40):
        action = choose(ACTIONS)
        print(action.__name__, life.options)  # Shown if the test fails.
        action(life)
        life.raw = {path: numpy(values) for path, values in life.raw.items()}
        life.check()
