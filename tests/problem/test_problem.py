"""Problem, against closed forms and published values."""

import pickle

from gluon_cdopt import Problem
from gluon_cdopt.manifolds import (
    Euclidean,
    PositiveDefinite,
    SpecialOrthogonal,
    Sphere,
    Stiefel,
    Symmetric,
    SymplecticStiefel,
)
from tests.manifolds.cases import CASES, OrthonormalByC, ScaledSphere, over
from tests.oracles import formulas
from tests.support import ROOT, array, assert_close

import mxnet as mx
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse

METHODS = ["L-BFGS-B", "CG", "BFGS", "Newton-CG", "trust-ncg", "trust-krylov", "trust-constr", "trust-exact"]


def pca(manifold, scale=1.0):
    """The problem, and its optimum by NumPy."""
    n, p = manifold.var_shape
    data = np.random.RandomState(0).standard_normal((3 * n, n)) * np.linspace(0.2, 2, n)
    covariance = scale * data.T @ data / len(data)
    S, dot = array(covariance, "float64"), mx.np.dot if mx.npx.is_np_array() else mx.nd.dot
    return Problem(manifold, lambda X: -(X * dot(S, X)).sum()), -np.linalg.eigh(covariance)[0][-p:].sum()


def tridiagonal(n, diagonal):
    return scipy.sparse.diags([-1.0, diagonal, -1.0], [-1, 0, 1], (n, n))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_pca_from_random_starts(seed, scale):
    mx.random.seed(seed)
    problem, optimum = pca(Stiefel((30, 5)), scale)
    result = problem.solve()
    assert result.success and result.feasibility < 1e-12
    assert result.fun == pytest.approx(optimum, rel=1e-9)
    assert_close(result.x.T @ result.x, np.eye(5), 1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_every_method(method, mode):
    problem, optimum = pca(Stiefel((8, 2)))
    result = problem.solve(method=method)
    assert result.success
    assert result.fun == pytest.approx(optimum, rel=1e-8)


def test_kohn_sham():
    L = tridiagonal(1000, 2)
    bands = np.array([np.full(1000, -1.0), np.full(1000, 2.0)])

    def potential(X):
        return scipy.linalg.solveh_banded(bands, np.sum(X * X, axis=1))

    def energy(X):
        return np.vdot(X, L @ X) / 2 + np.sum(X * X, axis=1) @ potential(X) / 4

    result = Problem(Stiefel((1000, 10)), energy, lambda X: L @ X + potential(X)[:, None] * X).solve()
    assert result.success
    assert result.fun == pytest.approx(35.7086, abs=5e-5)


def test_symplectic_eigenvalues():
    L = tridiagonal(1000, 3)
    result = Problem(SymplecticStiefel((1000, 10)), lambda X: np.vdot(X, L @ X) / 2, lambda X: L @ X).solve()
    assert result.success and result.feasibility < 1e-10
    assert result.fun == pytest.approx(5.002, abs=5e-4)


@over([*CASES, (ScaledSphere, (3, 2), {}), (OrthonormalByC, (4, 2), {})])
def test_the_distance_to_a_feasible_point_goes_to_zero(cls, shape, args):
    manifold = cls(shape, **args)
    target = manifold.Init_point(dtype="float64").asnumpy()
    start = target + 0.1 * np.random.standard_normal(shape)
    result = Problem(manifold, lambda X: np.sum((X - target) ** 2), lambda X: 2 * (X - target)).solve(start)
    assert result.success
    assert_close(result.x, target, 1e-5)


def test_a_list_of_manifolds_finds_the_top_singular_value():
    M = np.random.standard_normal((5, 3))
    matrix = array(M, "float64")

    def objective(points):
        u, v, shift = points
        return -mx.nd.dot(u, mx.nd.dot(matrix, v)) + (shift - 2) ** 2

    result = Problem([Sphere(5), Sphere(3), Euclidean(1)], objective).solve(
        [[1] * 5, np.ones(3), mx.nd.zeros(1)]
    )
    assert result.fun == pytest.approx(-np.linalg.norm(M, 2), rel=1e-9)
    assert [x.shape for x in result.x] == [(5,), (3,), (1,)]


def steep_at_the_optimum(x):
    """-1e4 x[1]^2 on the circle, and falling fast toward the origin from the optimum (0, 1)."""
    return 1e4 * x[1] ** 2 * (2 * (x * x).sum() ** 2 - 3)


def test_auto_raises_a_beta_that_starts_too_small():
    result = Problem(Stiefel((2, 1)), steep_at_the_optimum).solve([[1], [0.01]])
    assert result.success and result.beta > 400  # It starts at 200, the norm of the gradient.
    assert result.fun == pytest.approx(-1e4)


def test_a_fixed_beta_that_is_too_small_is_reported():
    result = Problem(Stiefel((2, 1)), steep_at_the_optimum, beta=1).solve([[1], [0.01]])
    assert not result.success and "left the manifold" in result.message
    assert_close(formulas(Stiefel).C(result.x), [[0]], 1e-12)


@pytest.mark.parametrize("budget", [{"maxiter": 2}, {"maxfun": 5}], ids=str)
def test_running_out_is_reported_as_such(budget):
    problem = pca(Stiefel((30, 5)))[0]
    result = problem.solve(**budget)
    assert (result.success, result.status) == (False, 1) and "maxfun" in result.message
    assert result.nit <= 5


def test_none_means_the_default_budget():
    assert pca(Stiefel((8, 2)))[0].solve(maxiter=None, maxfun=None).success


@pytest.mark.parametrize("loose", [{"ftol": 1e-2}, {"ftol": 1e-5}, {"gtol": 1e-2}], ids=str)
def test_a_loose_tolerance_does_not_buy_success(loose):
    problem, optimum = pca(Stiefel((30, 5)))
    result = problem.solve(**loose)
    assert result.fun > optimum + 1e-6
    assert not result.success and "not stationary" in result.message


def test_a_wrong_gradient_is_no_success():
    assert not Problem(Euclidean(3), lambda x: x @ x, lambda x: -2 * x).solve([1, 2, 3]).success


def test_a_solve_from_its_own_answer_succeeds():
    problem = Problem(Euclidean(2), scipy.optimize.rosen, scipy.optimize.rosen_der)
    again = problem.solve(problem.solve([-1, 1]).x)
    assert again.success
    assert_close(again.x, [1, 1], 1e-5)


COVARIANCE = 0.05 * np.cov(np.random.RandomState(0).standard_normal((4, 30)))


def gaussian_returning_infinity():
    def objective(X):
        if np.linalg.eigvalsh(X)[0] <= 0:
            return np.inf
        return np.linalg.slogdet(X)[1] + np.trace(np.linalg.solve(X, COVARIANCE))

    def grad(X):
        assert np.linalg.eigvalsh(X)[0] > 0
        return np.linalg.inv(X) @ (X - COVARIANCE) @ np.linalg.inv(X)

    return objective, grad


def gaussian_by_cholesky():
    def objective(X):
        return 2 * np.log(np.diag(np.linalg.cholesky(X))).sum() + np.trace(np.linalg.solve(X, COVARIANCE))

    return objective, gaussian_returning_infinity()[1]


def gaussian_in_mxnet():
    def objective(X):
        root = mx.nd.linalg.potrf(X)
        return 2 * mx.nd.linalg.sumlogdiag(root) + (mx.nd.linalg.potri(root) * S).sum()

    S = array(COVARIANCE, "float64")
    return (objective,)


@pytest.mark.parametrize(
    ("functions", "method", "start"),
    [
        *[(gaussian_returning_infinity, method, 1) for method in METHODS],
        (gaussian_returning_infinity, "L-BFGS-B", 1e-5),
        (gaussian_by_cholesky, "L-BFGS-B", 1),
        (gaussian_in_mxnet, "L-BFGS-B", 1),
    ],
)
def test_the_solver_backs_off_where_the_objective_is_undefined(functions, method, start):
    result = Problem(Symmetric((4, 4)), *functions()).solve(start * np.eye(4), method)
    assert result.success
    assert_close(result.x, COVARIANCE, 1e-6)


def likelihood(cls, condition, by_precision, largest=1.0):
    """A Gaussian's, as a function of its covariance or of the inverse; and its optimum."""
    basis = np.linalg.qr(np.random.RandomState(0).standard_normal((4, 4)))[0]
    variances = largest * np.geomspace(1, 1 / condition, 4)
    S = basis * variances @ basis.T

    def objective(X):
        log_det = 2 * np.log(np.diag(np.linalg.cholesky(X))).sum()
        return np.vdot(S, X) - log_det if by_precision else log_det + np.trace(np.linalg.solve(X, S))

    def grad(X):
        inverse = np.linalg.inv(X)
        return S - inverse if by_precision else inverse @ (X - S) @ inverse

    return Problem(cls((4, 4)), objective, grad), 4 + np.log(variances).sum()


@pytest.mark.parametrize("by_precision", [False, True])
@pytest.mark.parametrize(
    ("cls", "condition", "largest", "method"),
    [(PositiveDefinite, 1e5, 1, "L-BFGS-B"), (Symmetric, 1e7, 1e3, "L-BFGS-B"), (Symmetric, 1e5, 1, "BFGS")],
)
def test_an_ill_conditioned_likelihood_is_solved(cls, condition, largest, method, by_precision):
    problem, optimum = likelihood(cls, condition, by_precision, largest)
    result = problem.solve(np.eye(4), method)
    assert result.success and result.fun == pytest.approx(optimum, abs=1e-7)


@pytest.mark.parametrize("by_precision", [False, True])
@pytest.mark.parametrize("maxiter", [20, 40, 60])
def test_a_solve_that_is_cut_short_succeeds_only_at_the_answer(maxiter, by_precision):
    problem, optimum = likelihood(Symmetric, 1e7, by_precision)
    result = problem.solve(np.eye(4), maxiter=maxiter)
    assert result.fun - optimum < 1e-7 if result.success else result.fun - optimum > 1e-10


@pytest.mark.parametrize("offset", [0, 1e14])
@pytest.mark.parametrize("power", [2, 4])
@pytest.mark.parametrize("centre", [0, 3])
def test_a_flat_minimum_or_a_large_constant_is_no_obstacle(centre, power, offset):
    def objective(x):
        return offset + np.sum((x - centre) ** power)

    result = Problem(Euclidean(2), objective, lambda x: power * (x - centre) ** (power - 1)).solve([1, 2])
    assert result.success and np.sum((result.x - centre) ** power) < 1e-8


def test_a_start_at_a_saddle_is_left():
    S = np.diag([1.0, 2, 3])
    result = Problem(Sphere(3), lambda x: x @ S @ x, lambda x: 2 * S @ x).solve([0, 1, 0])
    assert result.success and result.fun == pytest.approx(1)


def nearest(manifold, target):
    return Problem(manifold, lambda X: np.sum((X - target) ** 2), lambda X: 2 * (X - target))


@pytest.mark.parametrize("signs", [[1], [-1], [1, -1], [-1, 1]], ids=str)
def test_both_components_of_each_square_matrix_are_tried(signs):
    mx.random.seed(0)
    target = np.array([np.diag([1.0, 1, sign]) for sign in signs])
    result = nearest(Stiefel(target.shape), target).solve()
    assert result.success
    assert_close(result.x, target, 1e-6)


def test_a_given_start_and_a_rotation_keep_their_component():
    target = np.diag([3.0, 2, -1])
    for result in (
        nearest(Stiefel((3, 3)), target).solve(np.eye(3)),
        nearest(SpecialOrthogonal((3, 3)), target).solve(),
    ):
        assert_close(result.x, np.eye(3), 1e-6)


@pytest.mark.filterwarnings("error::scipy.optimize.OptimizeWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("method", METHODS)
def test_tol_and_options_as_scipy_takes_them(method):
    problem, optimum = pca(Stiefel((5, 2)))
    start = np.eye(5, 2)
    fine, rough = (problem.solve(start, method, tol=tol) for tol in (1e-6, 0.1))
    assert fine.success and fine.fun == pytest.approx(optimum, rel=1e-9) and rough.nit < fine.nit
    short = problem.solve(start, method, options={"maxiter": 2, "maxfun": 1000})
    assert (short.status, short.nit) == (1, 2)


@pytest.mark.parametrize("method", ["L-BFGS-B", "trust-constr"])
def test_callback_and_history_follow_the_iterations(method):
    S, seen = np.diag([5.0, 4, 1, 0.5]), []
    problem = Problem(Stiefel((4, 2)), lambda X: -np.vdot(X, S @ X), lambda X: -2 * S @ X)
    result = problem.solve(method=method, callback=seen.append)
    assert len(seen) == result.nit > 3 and seen[0].shape == (4, 2)
    assert_close(result.history, [-np.vdot(X, S @ X) for X in seen], 1e-12)
    assert result.history[0] > -8.99 and result.history[-1] == pytest.approx(-9)


def test_the_callback_can_stop_the_solve():
    def stop(X):
        raise StopIteration

    result = pca(Stiefel((30, 5)))[0].solve(callback=stop)
    assert (result.success, result.nit) == (False, 1) and "callback" in result.message


def test_a_problem_pickled_by_the_first_release_solves():
    problem = pickle.loads((ROOT / "tests/released/0.1.0/problem.pickle").read_bytes())
    assert_close(problem.solve([0.5, 0.5]).x, [0.7864, 0.6177], 1e-4)  # Rosenbrock on the unit circle.


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: Problem(Sphere, sum), "Manifold instance"),
        (lambda: Problem(Sphere(2), sum, beta=-1), "beta"),
        (lambda: Problem(Sphere(2), sum).solve(method="Powell"), "method must be one of"),
        (lambda: Problem(Sphere(2), sum).solve(bounds=[(0, 1)] * 2), "not take bounds"),
        (lambda: Problem(Sphere(2), sum).solve(options={"constraints": []}), "not take constraints"),
        (lambda: Problem(Sphere(2), sum).solve(options={"maxiter": 1}, maxiter=2), "twice"),
        (lambda: Problem(Sphere(2), sum).solve(options=3), "must be a dict"),
        (lambda: Problem(Sphere(2), sum).solve(tol=-1), "tol"),
        (lambda: Problem(Sphere(20_000), sum).solve(method="trust-exact"), "has 20,000"),
        (lambda: Problem(Sphere(20_000), sum).solve(method="BFGS"), "has 20,000"),
        (lambda: Problem(Sphere(2), sum).solve([1, 2, 3]), "x0 must have"),
        (lambda: Problem(Sphere(2), lambda x: x).solve(), "one number"),
        (lambda: Problem(Sphere(2), sum, lambda x: x[:1]).solve(), r"grad\(X\) must have"),
        (lambda: Problem(Sphere(2), lambda x: x.sum() / 0).solve(), "not finite"),
        (lambda: Problem(Sphere(2), sum).solve(callback=1), "callback"),
        (lambda: Problem(Sphere(2), lambda x: (mx.nd.ones(2) * x).sum()).solve(), "dtype='float64'"),
        (lambda: Problem(Sphere(2), lambda x: mx.nd.dot(mx.nd.ones(2), x)).solve(), "dtype='float64'"),
        (lambda: Problem(Sphere(2), lambda x: np.sum(np.eye(2) @ x)).solve(), "NumPy needs grad"),
        (lambda: Problem(Sphere(2), lambda x: np.linalg.norm(x.asnumpy())).solve(), "NumPy needs grad"),
        (lambda: Problem(Sphere(2), lambda x: mx.nd.array(x.asnumpy()[:1])).solve(), "NumPy needs grad"),
    ],
)
def test_bad_input(attempt, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        attempt()
