"""Sets with a boundary: optima on it, strictness in training, and their form of check_manifold."""

from gluon_cdopt import (
    ManifoldTrainer,
    Problem,
    check_manifold,
    constrain,
    effective_weight,
    get_quad_penalty,
    transfers,
)
from gluon_cdopt import manifolds as m
from tests.manifolds.cases import CASES, over
from tests.oracles import formulas
from tests.support import array, assert_close, normal, numpy

import mxnet as mx
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize

BOUNDED = [case for case in CASES if case[0].has_inequalities]


class Weights(mx.gluon.Block):
    def __init__(self, cls, shape, args, dtype="float32", beta=0):
        super().__init__()
        self.a, self.b = (self.params.get(name, shape=shape, dtype=dtype) for name in "ab")
        for name in "ab":
            layout = {"weight_var_transfer": transfers.identity, "manifold_args": args, "restore": not beta}
            constrain(self, name, cls, penalty_param=beta, **layout)
        self.initialize()

    def forward(self, target):
        return ((self.a.data() - target) ** 2 + (self.b.data() + target) ** 2).sum() / 2


def fit(net, trainer, target, steps, penalty=lambda net: 0):
    for _ in range(steps):
        with mx.autograd.record():
            loss = net(target) + penalty(net)
        loss.backward()
        trainer.step(1)


@over(BOUNDED)
def test_a_subclass_with_another_constraint_loses_the_short_cuts(cls, shape, args):
    class Shifted(cls):
        def C(self, X):
            return super().C(X - 1)

    assert cls.any_batch and cls.restore is not m.Manifold.restore
    assert not Shifted.any_batch and Shifted.restore is m.Manifold.restore


@over(BOUNDED)
def test_problem_reaches_an_optimum_on_the_boundary(cls, shape, args):
    manifold, target = cls(shape, **args), 2 * np.random.standard_normal(shape)
    result = Problem(manifold, lambda X: np.sum((X - target) ** 2), lambda X: 2 * (X - target)).solve()
    assert result.success
    assert_close(result.x, manifold.project(target), 1e-6)


@pytest.mark.parametrize("method", ["L-BFGS-B", "CG", "trust-ncg"])
@pytest.mark.parametrize("beta", ["auto", 5])
def test_a_linear_objective_ends_exactly_at_a_vertex(method, beta):
    costs = np.random.standard_normal((6, 6))
    problem = Problem(m.DoublyStochastic((6, 6)), lambda X: np.vdot(costs, X), lambda X: costs, beta)
    result = problem.solve(method=method)
    assert result.success
    assert_close(result.x, np.eye(6)[scipy.optimize.linear_sum_assignment(costs)[1]], 1e-12)


def test_equalities_and_inequalities_share_a_problem():
    M = array([[1, 0], [3, 4], [0, 2]], "float64")
    result = Problem([m.Simplex(3), m.Sphere(2)], lambda X: -mx.nd.dot(X[0], mx.nd.dot(M, X[1]))).solve()
    assert result.success and result.fun == pytest.approx(-5, abs=1e-9)


def test_an_unbounded_objective_ends_early_and_says_so():
    functions = (lambda X: -np.linalg.slogdet(X)[1]), (lambda X: -np.linalg.inv(X))
    result = Problem(m.PositiveDefinite((2, 2)), *functions).solve()
    assert not result.success and "without bound" in result.message and result.nit < 200


@over([case for case in BOUNDED if case[0] is not m.PoincareBall])  # Its rim is infinitely far away.
def test_the_trainer_reaches_the_boundary_and_resumes_without_moving(cls, shape, args, dtype):
    net, target = Weights(cls, shape, args, dtype), 0.7 * normal(*shape, dtype=dtype)
    fit(net, ManifoldTrainer(net.collect_params(), "sgd", {"learning_rate": 0.5}, max_step=0.5), target, 60)
    ends = [numpy(net.a), numpy(net.b)]
    for end, sign in zip(ends, (1, -1)):
        assert np.linalg.norm(formulas(cls, **args).C(end)) <= (1e-3 if cls is m.SpectralBall else 1e-5)
        assert_close(end, cls(shape, **args).project(sign * numpy(target)), 1e-3)
        if cls is m.PositiveDefinite:
            assert np.linalg.eigvalsh(end).min() >= args.get("min_eigenvalue", 1e-6)
        assert end.min() >= 0 or cls not in (m.Simplex, m.DoublyStochastic)
    for param, end in zip((net.a, net.b), ends):  # A check of these values leaves them as they are.
        param.set_data(array(end, dtype))
        effective_weight(param)
    assert_close([numpy(net.a), numpy(net.b)], ends, 0)


@over(BOUNDED[::2])
def test_the_penalty_holds_a_weight_near_the_set(cls, shape, args, mode):
    net, target = Weights(cls, shape, args, beta=100), normal(*shape)
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-3, "momentum": 0.9})
    fit(net, trainer, target, 80, get_quad_penalty)
    C = formulas(cls, **args).C
    assert np.linalg.norm(C(numpy(net.a))) <= 0.05 * np.linalg.norm(C(numpy(target)))


def test_a_large_definite_matrix_keeps_its_floor_in_float32():
    point = m.PositiveDefinite((30, 30)).project(100 * normal(30, 30))
    assert np.linalg.eigvalsh(numpy(point))[0] >= 1e-6


def test_drawn_weights_start_inside():
    assert np.linalg.eigvalsh(numpy(Weights(m.PositiveDefinite, (6, 6), {}).a))[0] > 1e-4
    assert numpy(Weights(m.Simplex, (4, 500), {}).a).min() > 0
    assert np.linalg.norm(numpy(Weights(m.PoincareBall, (4, 2000), {}).a), axis=1).max() < 0.6


@pytest.mark.parametrize("shape", [(300, 260), (260, 300)], ids=str)
@pytest.mark.parametrize("others", [0, 0.3, 0.9, 0.998, 1])
@pytest.mark.parametrize("top", [1.002, 1.5, 50])
def test_one_singular_value_above_the_radius_is_found_and_clipped_alone(shape, others, top):
    left, _, right = np.linalg.svd(np.random.standard_normal(shape), full_matrices=False)
    values = np.array([top, *[others] * 130, *np.linspace(others, 0, 129)])
    net = Weights(m.SpectralBall, shape, {})
    net.a.set_data(array(left * values @ right))
    effective_weight(net.a)
    assert np.linalg.norm(numpy(net.a) - left * np.minimum(values, 1) @ right, 2) <= 1e-3


def test_a_large_matrix_well_inside_its_radius_needs_no_eigendecomposition(monkeypatch):
    net = Weights(m.SpectralBall, (300, 300), {"radius": 1.6})
    start = numpy(net.a)
    monkeypatch.delattr(scipy.linalg, "eigh")
    net.a.set_data(array(start))
    effective_weight(net.a)
    assert 1.3 < np.linalg.norm(start, 2) < 1.5
    assert_close(net.a, start, 0)


@pytest.mark.parametrize("scale", [0, 1e-3, 1, 1e6])
@pytest.mark.parametrize("n", [1, 2, 30])
def test_the_doubly_stochastic_projection_is_nearest(scale, n):
    """No vertex, and so no feasible point, lies at an acute angle with the way back."""
    X = scale * np.random.randint(-3, 4, (n, n))  # Ties make the Newton system singular.
    point = m.DoublyStochastic((n, n)).project(X.astype(float))
    vertex = np.eye(n)[scipy.optimize.linear_sum_assignment(X - point, maximize=True)[1]]
    assert np.linalg.norm(formulas(m.DoublyStochastic).C(point)) <= 1e-11
    assert np.vdot(X - point, vertex - point) <= 1e-9 * max(1, scale)


@over(BOUNDED)
def test_nan_shows_in_the_residual(cls, shape, args):
    X = np.ones(shape)
    X.flat[1] = np.nan
    assert np.isnan(cls(shape, **args).C(X)).any()


class Rescaling(m.SpectralBall):
    def closed_form_projection(self, values):
        return values / max(1, np.linalg.norm(values, 2))


class Blind(m.Simplex):
    def C(self, X):
        return X.sum() * 0


@pytest.mark.parametrize(("cls", "cause"), [(Rescaling, "project is nearest"), (Blind, "!= 0 outside")])
def test_check_manifold_names_the_fault(cls, cause):
    with pytest.raises(ValueError, match=cause):
        check_manifold(cls((3, 4)))
