"""Manifolds that users write."""

from gluon_cdopt import ManifoldDense, ManifoldTrainer, check_manifold, feasibility_report, freeze
from gluon_cdopt.manifolds import Manifold, Stiefel
from tests.manifolds.cases import OrthonormalByC, ScaledSphere
from tests.support import TOLERANCE, array, assert_close, normal, numpy, ready, sequential

import mxnet as mx
import numpy as np
import pytest


def fit(net, steps=15):
    """The first and the last loss of a short regression."""
    x, target, losses = normal(16, 5), normal(16, 3), []
    net(x)
    trainer = ManifoldTrainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    for _ in range(steps):
        with mx.autograd.record():
            loss = ((net(x) - target) ** 2).sum()
        loss.backward()
        trainer.step(16)
        losses.append(numpy(loss).item())
        assert all(row.effective <= 1e-3 for row in feasibility_report(net).values())
    return losses[0], losses[-1]


def test_with_c_and_a_it_trains_and_freezes(mode, hybrid):
    net = ready(
        sequential(ManifoldDense(3, manifold_class=ScaledSphere, manifold_args={"radius": 3})), hybrid
    )
    first, last = fit(net)
    assert last < first
    assert np.linalg.norm(numpy(freeze(net)[0].weight)) == pytest.approx(3, abs=1e-5)


def test_a_redundant_c_alone_trains_eagerly(mode):
    net = ready(ManifoldDense(3, manifold_class=OrthonormalByC))
    first, last = fit(net)
    assert last < first
    W = numpy(freeze(net).weight)
    assert_close(W @ W.T, np.eye(3))


def test_c_alone_starts_feasible(dtype):
    for _ in range(3):
        X = numpy(OrthonormalByC((5, 3)).Init_point(dtype=dtype))
        assert_close(X.T @ X, np.eye(3), TOLERANCE[dtype])


def test_c_alone_gives_the_riemannian_gradient():
    X, head = Stiefel((5, 3)).Init_point(dtype="float64"), np.random.standard_normal((5, 3))
    X.attach_grad()
    with mx.autograd.record():
        mapped = OrthonormalByC((5, 3)).A(X)
    mapped.backward(array(head, "float64"))
    inner = numpy(X).T @ head
    assert_close(X.grad, head - numpy(X) @ (inner + inner.T) / 2, 1e-9)


@pytest.mark.parametrize("in_units", [0, 5])
def test_c_alone_refuses_to_hybridize_every_time(mode, in_units):
    net = ready(sequential(ManifoldDense(3, in_units=in_units, manifold_class=OrthonormalByC)), hybrid=True)
    for _ in range(2):
        with pytest.raises(TypeError, match="Write A.*or do not hybridize"):
            net(normal(2, 5))
    net.hybridize(False)
    assert net(normal(2, 5)).shape == (2, 3)


def test_c_alone_has_a_size_limit():
    with pytest.raises(ValueError, match="limited to 4096"):
        OrthonormalByC((100, 50))
    with pytest.raises(ValueError, match="limited to 1024"):
        OrthonormalByC((40, 40)).Init_point()


def test_a_manifold_needs_c():
    with pytest.raises(TypeError, match="write C"):
        Manifold((2, 2))


@pytest.mark.parametrize("manifold", [ScaledSphere((4, 3)), OrthonormalByC((4, 2))], ids=repr)
def test_check_manifold_passes_a_sound_one(manifold):
    assert max(check_manifold(manifold).values()) <= 1e-6


@pytest.mark.parametrize(
    ("method", "wrong", "failure"),
    [
        ("A", lambda self, X: X, "J_A J_C = 0 fails by 1$"),
        ("A", lambda self, X: -Stiefel.A(self, X), r"A\(X\) = X fails by 2$"),
        ("project", lambda self, X: X, r"C\(project\(X\)\) = 0 fails"),
    ],
)
def test_check_manifold_says_what_fails(method, wrong, failure):
    with pytest.raises(ValueError, match=failure):
        check_manifold(type("Wrong", (Stiefel,), {method: wrong})((4, 2)))
