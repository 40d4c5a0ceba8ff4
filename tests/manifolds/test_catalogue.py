"""What is particular to single manifolds."""

from gluon_cdopt import InfeasibleWeightError
from gluon_cdopt import manifolds as m
from tests.manifolds.cases import INDEFINITE, POSITIVE, over
from tests.oracles import formulas
from tests.support import array, assert_close, numpy

import mxnet as mx
import numpy as np
import pytest


@over(
    [
        (m.Stiefel, (3, 4), {}),
        (m.Stiefel, (3,), {}),
        (m.SpecialOrthogonal, (4, 3), {}),
        (m.Hyperbolic, (32, 32), {}),
        (m.Hyperbolic, (5, 2), {}),
        (m.Hyperbolic, (6, 5), {"B": INDEFINITE}),
        (m.SymplecticStiefel, (6, 3), {}),
        (m.SymplecticStiefel, (5, 2), {}),
        (m.StiefelRange, (2, 3), {}),
        (m.Symmetric, (2, 3), {}),
        (m.SkewSymmetric, (3,), {}),
        (m.PositiveDefinite, (2, 3), {}),
        (m.FixedRank, (3,), {"rank": 1}),
        (m.FixedRank, (3, 4), {"rank": 4}),
        (m.SpectralBall, (3,), {}),
        (m.DoublyStochastic, (2, 3), {}),
        (m.Lorentz, (4, 1), {}),
        (m.ComplexStiefel, (6, 3), {}),
        (m.ComplexStiefel, (4, 6), {}),
    ]
)
def test_a_shape_with_no_feasible_point_is_refused(cls, shape, args):
    with pytest.raises(ValueError, match=cls.__name__):
        cls(shape, **args)


@pytest.mark.parametrize("value", [-1, float("nan"), "1"])
@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (m.PositiveDefinite, "min_eigenvalue"),
        (m.FixedRank, "rank"),
        (m.SpectralBall, "radius"),
        (m.Lorentz, "curvature"),
        (m.PoincareBall, "curvature"),
    ],
)
def test_a_bad_number_is_refused(cls, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        cls((3, 3), **{name: value})


@pytest.mark.parametrize("shape", [(), (0, 2), (-1,), (2.5,), "3"])
def test_sizes_must_be_positive_integers(shape):
    with pytest.raises((TypeError, ValueError), match="var_shape"):
        m.Sphere(shape)


@over([(m.SymplecticStiefel, (64, 64), {}), (m.Hyperbolic, (64, 32), {}), (m.StiefelRange, (64, 64), {})])
def test_the_fullest_shapes_start_feasible(cls, shape, args):
    for _ in range(10):
        X = numpy(cls(shape).Init_point())
        assert np.linalg.norm(formulas(cls).C(X)) <= 1e-5 * np.linalg.norm(X)


def test_rotations_have_determinant_one():
    assert_close(np.linalg.det(numpy(m.SpecialOrthogonal((50, 3, 3)).Init_point())), np.ones(50))


@pytest.mark.parametrize("cls", [m.Stiefel, m.SymplecticStiefel, m.StiefelRange, m.Hyperbolic])
def test_a_rank_deficient_point_is_refused(cls, dtype):
    with pytest.raises(InfeasibleWeightError, match="rank-deficient"):
        cls((6, 2)).project(array(np.outer(np.random.standard_normal(6), [1, 3]), dtype))


@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.asarray, mx.nd.array, mx.np.array])
def test_constants_come_in_any_kind_of_array(convert):
    B, e, X = np.diag([1, 2, 3]), np.array([1, 0, 2]), np.random.standard_normal((3, 2))
    assert_close(m.GeneralizedStiefel((3, 2), convert(B)).C(X), X.T @ B @ X - np.eye(2), 1e-12)
    assert_close(m.StiefelRange((3, 2), convert(e)).C(X), formulas(m.StiefelRange, e_vec=e).C(X), 1e-12)


@pytest.mark.parametrize(
    ("cls", "constant", "cause"),
    [
        (m.GeneralizedStiefel, np.eye(5), r"B must have shape \(6, 6\)"),
        (m.GeneralizedStiefel, np.triu(POSITIVE), "symmetric"),
        (m.GeneralizedStiefel, INDEFINITE, "positive definite"),
        (m.GeneralizedStiefel, POSITIVE * np.nan, "finite"),
        (m.GeneralizedStiefel, "identity", "real numbers"),
        (m.Hyperbolic, -POSITIVE, "0 positive"),
        (m.StiefelRange, np.zeros(6), "nonzero"),
        (m.StiefelRange, np.ones(5), r"e_vec must have shape \(6,\)"),
    ],
)
def test_constants_are_validated(cls, constant, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        cls((6, 2), constant)


def test_lists_and_integer_arrays_are_points(mode):
    for point in [3, 4], np.array([3, 4]), array([3, 4], "int32"):
        assert_close(m.Sphere(2).project(point), [0.6, 0.8])


@pytest.mark.parametrize(
    "shape", [(1, 2**20), (1, 2**21), (1, 2**21 + 5), (1, 2**24), (2, 2**18), (2, 2**22)], ids=str
)
def test_a_norm_over_millions_of_entries_is_accurate_in_float32(shape):
    manifold = (m.Sphere if shape[0] == 1 else m.Oblique)(shape)
    X = manifold.project(np.random.uniform(-1, 1, shape).astype("float32"))
    assert np.abs(manifold.C(X)).max() <= 1e-5


@pytest.mark.parametrize("shape", [(1, 2**20 + 5), (2, 2**18 + 5)], ids=str)
def test_a_long_norm_has_the_right_gradient(shape):
    X = mx.nd.random.normal(shape=shape)
    X.attach_grad()
    with mx.autograd.record():
        residual = m.Oblique(shape).C(X)
    residual.backward()
    np.testing.assert_allclose(X.grad.asnumpy(), 2 * X.asnumpy(), rtol=1e-6)
