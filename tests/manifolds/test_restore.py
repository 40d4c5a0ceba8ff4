"""The short cuts by which the sphere and Stiefel restore a point agree with the definitions, in float64."""

from gluon_cdopt._kernels import LONGEST_ACCURATE_VECTOR, MAX_COLUMNS_WITHOUT_PROBES
from gluon_cdopt.manifolds import Oblique, SpecialOrthogonal, Sphere, Stiefel

import numpy as np
import pytest

TOLERANCE = 1e-3
PROBED = MAX_COLUMNS_WITHOUT_PROBES + 1
MANIFOLDS = {
    "vector": Stiefel((5, 1)),
    "tall": Stiefel((40, 12)),
    "wide": Stiefel((40, 12)).for_transpose(),
    "batch": Stiefel((3, 8, 8)),
    "probed": Stiefel((PROBED + 9, PROBED)),
    "probed, wide": Stiefel((PROBED + 9, PROBED)).for_transpose(),
    "sphere": Sphere((6, 5)),
    "oblique": Oblique((300, 70)),
}
over_manifolds = pytest.mark.parametrize("manifold", MANIFOLDS.values(), ids=MANIFOLDS)


def factors(manifold, X):
    """`X` as ``left * singular values @ right``, block by block."""
    if isinstance(manifold, Stiefel):
        return np.linalg.svd(X.astype(np.float64), full_matrices=False)
    rows = X.astype(np.float64).reshape(-1, 1, X.shape[-1] if isinstance(manifold, Oblique) else X.size)
    norms = np.linalg.norm(rows, axis=2)
    return np.ones((len(rows), 1, 1)), norms, rows / norms[..., None]


def excess(manifold, X):
    """The larger of ``||C(A(X))||`` and ``||X - A(X)|| / ||X||``, over the tolerance."""
    s = factors(manifold, X)[1]
    mapped = s * (3 - s**2) / 2 if isinstance(manifold, Stiefel) else 2 * s / (1 + s**2)
    return max(np.linalg.norm(mapped**2 - 1), np.linalg.norm(s - mapped) / np.linalg.norm(s)) / TOLERANCE


def drifted(manifold, scales, dtype, seed=0):
    """A point whose singular values are off by `scales` in three ways, each with its projection."""
    random = np.random.RandomState(seed)
    left, s, right = factors(manifold, random.standard_normal(manifold.var_shape))
    one = np.arange(s.size).reshape(s.shape) == 0
    for scale in scales:
        for change in one * scale, one * -scale, random.uniform(-scale, scale, s.shape):
            X = (left * np.exp(change)[..., None, :]) @ right
            yield X.reshape(manifold.var_shape).astype(dtype), (left @ right).reshape(manifold.var_shape)


@over_manifolds
def test_a_point_stays_only_within_tolerance_and_else_goes_to_its_projection(manifold, dtype):
    is_probed, outcomes = min(manifold.var_shape) >= PROBED, set()
    for X, projection in drifted(manifold, [1e-4, 8e-4, 2e-3, 5e-3, 0.02, 0.04, 0.3, 1], dtype):
        end, before = manifold.restore(X.copy(), TOLERANCE), excess(manifold, X)
        stays = np.array_equal(end, X)
        outcomes.add(stays)
        assert end.dtype == dtype
        if stays:
            assert before <= 1
            continue
        assert before > (0.1 if is_probed else 0.95)
        assert np.linalg.norm(end - projection) <= TOLERANCE / 16 * np.linalg.norm(projection)
        assert np.array_equal(manifold.restore(end.copy(), TOLERANCE), end)
    assert outcomes == {False, True}


@over_manifolds
def test_a_step_ends_within_tolerance_where_a_later_check_leaves_it(manifold, dtype):
    for X, projection in drifted(manifold, [2e-3, 0.01, 0.02, 0.04, 0.1, 0.3], dtype):
        end = manifold.retract(projection.astype(dtype), X, 10, TOLERANCE)
        assert excess(manifold, end) <= 1
        assert np.linalg.norm(end - projection) <= TOLERANCE * np.linalg.norm(projection)
        assert np.array_equal(manifold.restore(end.copy(), TOLERANCE), end)


@over_manifolds
@pytest.mark.parametrize("fault", [0, np.nan, np.inf, 1e30])
def test_a_point_with_no_cheap_way_is_left_unharmed(manifold, fault):
    X = np.full(manifold.var_shape, fault, "float32")
    with np.errstate(all="ignore"):
        assert manifold.restore(X, TOLERANCE) is None
    np.testing.assert_array_equal(X, np.float32(fault))


@pytest.mark.parametrize("name", ["tall", "batch", "probed, wide", "sphere", "oblique"])
def test_each_member_of_a_stack_is_judged_alone(name):
    manifold = MANIFOLDS[name]
    points, projections = zip(*drifted(manifold, [1e-5, 0.05, 0.8], "float32"))
    ends = manifold._batch_of(len(points), manifold.var_shape).restore(np.stack(points), TOLERANCE)
    np.testing.assert_array_equal(ends[:3], points[:3])
    for end, projection in zip(ends[3:], projections[3:]):
        assert np.linalg.norm(end - projection) <= TOLERANCE / 16 * np.linalg.norm(projection)


def test_a_point_that_only_looks_feasible_through_a_is_not_kept():
    np.testing.assert_allclose(Stiefel((3, 3)).restore(2 * np.eye(3), TOLERANCE), np.eye(3), atol=1e-4)
    assert SpecialOrthogonal((3, 3)).restore(np.diag([1.0, 1, -1]), TOLERANCE) is None


def test_a_very_long_vector_is_measured_accurately():
    size = 16 * LONGEST_ACCURATE_VECTOR
    end = Sphere((size,)).restore(np.full(size, 1.1 / size**0.5, "float32"), TOLERANCE)
    assert float(end[0]) * size**0.5 == pytest.approx(1, abs=1e-6)
