"""What every exported manifold promises."""

import pickle

from gluon_cdopt import InfeasibleWeightError, check_manifold, manifolds
from tests.manifolds.cases import CASES, NOT_NEAREST, PROJECTS_ZERO, over
from tests.oracles import formulas
from tests.support import TOLERANCE, array, assert_close, assert_current_kind, assert_gradient, numpy

import mxnet as mx
import numpy as np
import pytest


def nearby_point(manifold, distance=0.05):
    """A point just off the set; for one with inequalities, by its boundary."""
    start, noise = np.random.standard_normal((2, *manifold.var_shape))
    point = manifold.project(start) if manifold.has_inequalities else manifold.Init_point(dtype="float64")
    return numpy(point) + distance * noise


class Applying(mx.gluon.HybridBlock):
    def __init__(self, method):
        super().__init__()
        self.method = method

    def hybrid_forward(self, F, X):
        return self.method(X) * 1  # A graph cannot differentiate an output that is its input.


def test_every_exported_manifold_has_a_case():
    exported = [getattr(manifolds, name) for name in manifolds.__all__]
    classes = {item for item in exported if isinstance(item, type) and issubclass(item, manifolds.Manifold)}
    assert classes - {manifolds.Manifold} == {cls for cls, _, _ in CASES}, "see tests/manifolds/cases.py"


@over(CASES)
@pytest.mark.parametrize("method", ["C", "A"])
def test_values_and_gradients_follow_the_formulas(cls, shape, args, method, mode, hybrid, dtype):
    manifold, formula = cls(shape, **args), getattr(formulas(cls, **args), method)
    block = Applying(getattr(manifold, method))
    block.hybridize(hybrid)
    X = array(nearby_point(manifold), dtype, mx.cpu(1))
    X.attach_grad()
    with mx.autograd.record():
        result = block(X)
    assert_current_kind(result)
    assert (result.dtype, result.ctx) == (np.dtype(dtype), mx.cpu(1))
    assert_close(result, formula(numpy(X)), TOLERANCE[dtype])
    head = np.random.standard_normal(result.shape)
    result.backward(array(head, dtype, mx.cpu(1)))
    assert_gradient(X.grad, lambda x: np.vdot(head, formula(x)), numpy(X), max(TOLERANCE[dtype], 1e-8))


@over(CASES)
def test_random_points_are_feasible_and_follow_the_seed(cls, shape, args, mode, dtype):
    manifold, points = cls(shape, **args), []
    for seed in [*range(10), 0]:
        mx.random.seed(seed)
        point = manifold.Init_point(dtype=dtype)
        assert_current_kind(point)
        points.append(numpy(point))
        violation = np.linalg.norm(formulas(cls, **args).C(points[-1]))
        assert violation <= TOLERANCE[dtype] * max(1, np.linalg.norm(points[-1]))
    assert np.array_equal(points[0], points[-1])
    assert not np.allclose(points[0], points[1])


@over(CASES)
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_projection_is_feasible_and_idempotent(cls, shape, args, scale):
    manifold = cls(shape, **args)
    point = manifold.project(scale * np.random.standard_normal(shape))
    assert np.linalg.norm(formulas(cls, **args).C(point)) <= 1e-10 * max(1, np.linalg.norm(point))
    assert_close(manifold.project(point), point, 1e-9)


@over(CASES)
def test_projection_of_a_nearby_point_stays_near(cls, shape, args):
    manifold = cls(shape, **args)
    X = nearby_point(manifold, 1e-3)
    assert np.linalg.norm(manifold.project(X) - X) <= 5e-3 * np.sqrt(X.size)


@over([case for case in CASES if case[0] not in NOT_NEAREST])
def test_no_neighbour_of_the_projection_is_nearer(cls, shape, args):
    manifold, X = cls(shape, **args), np.random.standard_normal(shape)
    nearest = manifold.project(X)
    for noise in 0.01 * np.random.standard_normal((20, *shape)):
        assert np.linalg.norm(manifold.project(nearest + noise) - X) > np.linalg.norm(nearest - X) - 1e-12


@over(CASES)
def test_passes_check_manifold(cls, shape, args, mode):
    assert max(check_manifold(cls(shape, **args)).values()) <= 1e-6


@over(CASES)
def test_survives_pickling(cls, shape, args):
    manifold, X = cls(shape, **args), np.random.standard_normal(shape)
    assert_close(manifold.A(X), pickle.loads(pickle.dumps(manifold)).A(X), 0)


@over(CASES)
def test_refuses_nan_and_a_wrong_shape(cls, shape, args):
    manifold = cls(shape, **args)
    with pytest.raises(InfeasibleWeightError, match="NaN"):
        manifold.project(np.full(shape, np.nan))
    with pytest.raises(ValueError, match="needs shape"):
        manifold.A(np.ones((*shape, 2)))


@over([case for case in CASES if not case[0].has_inequalities and case[0] not in PROJECTS_ZERO])
def test_refuses_to_project_zero(cls, shape, args):
    with pytest.raises(InfeasibleWeightError, match="zero|rank-deficient") as caught:
        cls(shape, **args).project(np.zeros(shape))
    assert caught.value.violation == pytest.approx(np.linalg.norm(formulas(cls, **args).C(np.zeros(shape))))
