"""A point within tolerance stays bit for bit, and any other is projected."""

from gluon_cdopt import InfeasibleWeightError
from gluon_cdopt.manifolds import Oblique, Simplex, SpecialOrthogonal, Stiefel
from gluon_cdopt.manifolds.restoring import project_if_needed
from tests.manifolds.cases import CASES, over
from tests.oracles import formulas
from tests.support import array, assert_close, normal, numpy

import mxnet as mx
import numpy as np
import pytest


@over(CASES)
def test_any_point_ends_within_tolerance_and_then_stays(cls, shape, args):
    manifold, (C, A) = cls(shape, **args), formulas(cls, **args)
    start = manifold.Init_point()
    assert project_if_needed(manifold, start, 1e-3) is start
    for size in 1e-4, 1e-2, 0.1, 3:
        values = start + size * normal(*shape) * float(np.sqrt(np.mean(numpy(start) ** 2)))
        kept, point = numpy(values), project_if_needed(manifold, values, 1e-3)
        assert_close(values, kept, 0)
        assert np.linalg.norm(C(A(numpy(point)))) <= 1e-3
        assert project_if_needed(manifold, point, 1e-3) is point


@pytest.mark.parametrize(
    ("manifold", "values", "expected"),
    [
        (Stiefel((2, 2)), 2 * np.eye(2), np.eye(2)),
        (Oblique((1, 2)), [[3, 4]], [[0.6, 0.8]]),
        (SpecialOrthogonal((2, 2)), np.diag([1, -0.9999]), np.eye(2)),
    ],
)
def test_a_point_is_judged_by_its_raw_form(manifold, values, expected):
    assert_close(project_if_needed(manifold, array(values), 1e-3), expected)


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_row_with_no_projection_is_refused(value):
    with pytest.raises(InfeasibleWeightError):
        project_if_needed(Oblique((2, 2)), array([[1, 0], [value, 0]]), 1e-3)


def test_projecting_refuses_to_cut_a_gradient():
    x = array([0.2, 0.5])
    x.attach_grad()
    with mx.autograd.record():
        for recorded in x, 2 * x:
            with pytest.raises(RuntimeError, match="not differentiable"):
                Simplex((2,)).project(recorded)
        assert_close(Simplex((2,)).project(x.detach()), [0.35, 0.65])
