"""How often a step stops the engine to read a result."""

from gluon_cdopt import ManifoldConv1D, ManifoldDense, ManifoldLSTM, ManifoldTrainer, feasibility_report
from gluon_cdopt.manifolds import GeneralizedStiefel, Oblique, Sphere, Stiefel, Symmetric
from tests.manifolds.cases import POSITIVE
from tests.support import count_calls, normal, ready, sequential
from tests.training.support import PROBED, TWO_CONTEXTS, backward

import mxnet as mx
import pytest
from mxnet.gluon import nn


def dense(units, cls=Stiefel, **args):
    return ManifoldDense(units, "tanh", flatten=False, manifold_class=cls, manifold_args=args)


UNITS = {
    "equal": lambda i: [dense(6)],
    "growing": lambda i: [dense(6 + i)],
    "probed": lambda i: [dense(PROBED)],
    "mixed": lambda i: [dense(6, cls) for cls in (Sphere, Oblique, Stiefel, Symmetric)],
    "weighted": lambda i: [dense(6, GeneralizedStiefel, B=POSITIVE)],
    "convolution": lambda i: [ManifoldConv1D(3, 3, padding=1, manifold_class=Stiefel), nn.BatchNorm()],
    "gates": lambda i: [ManifoldLSTM(4, layout="NTC", manifold_class=Stiefel)],
}


def reads_by_step(net, optimizer, rate, monkeypatch):
    trainer, x = ManifoldTrainer(net.collect_params(), optimizer, {"learning_rate": rate}), normal(4, 3, 6)
    blocking = (mx.nd.NDArray, "asnumpy"), (mx.nd.NDArray, "wait_to_read"), (mx.nd, "waitall")
    calls, totals = [count_calls(monkeypatch, *where) for where in blocking], []
    for _ in range(6):
        backward(net, x)
        trainer.step(4)
        totals.append(sum(map(len, calls)))
    assert max(row.effective for row in feasibility_report(net).values()) <= 1e-3
    return [after - before for before, after in zip(totals, totals[1:])]


@pytest.mark.parametrize("kind", UNITS)
@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.01), ("adam", 0.003)])
@pytest.mark.parametrize("depth", [1, 8])
def test_an_ordinary_step_reads_at_most_twice(kind, optimizer, rate, depth, monkeypatch):
    net = ready(sequential(*[layer for i in range(depth) for layer in UNITS[kind](i)]), hybrid=True)
    assert max(reads_by_step(net, optimizer, rate, monkeypatch)) <= 2


@pytest.mark.parametrize("contexts", [None, TWO_CONTEXTS])
def test_a_capped_step_of_a_deep_net_reads_at_most_twice(contexts, monkeypatch):
    net = ready(sequential(*[dense(16) for _ in range(30)]), hybrid=True, ctx=contexts)
    assert max(reads_by_step(net, "adam", 0.1, monkeypatch)) <= 2
