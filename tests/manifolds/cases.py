"""Sample instances of every manifold, and manifolds as users would write them."""

from gluon_cdopt import manifolds as m

import numpy as np
import pytest


def symmetric(eigenvalues):
    basis = np.linalg.qr(np.random.RandomState(1).standard_normal((len(eigenvalues),) * 2))[0]
    return (basis * eigenvalues) @ basis.T


POSITIVE = symmetric([0.5, 1, 1.5, 2, 2.5, 3])
INDEFINITE = symmetric([-2, -1, 0.5, 1, 2, 3])

CASES = [
    (m.Euclidean, (3, 4), {}),
    (m.Sphere, (5,), {}),
    (m.Sphere, (2, 3, 4), {}),
    (m.Oblique, (6, 3), {}),
    (m.Oblique, (2, 3, 4), {}),
    (m.Stiefel, (6, 3), {}),
    (m.Stiefel, (2, 5, 5), {}),
    (m.Grassmann, (6, 2), {}),
    (m.SpecialOrthogonal, (4, 4), {}),
    (m.SpecialOrthogonal, (5, 3, 3), {}),
    (m.GeneralizedStiefel, (6, 3), {"B": POSITIVE}),
    (m.GeneralizedStiefel, (2, 6, 6), {"B": POSITIVE}),
    (m.Hyperbolic, (6, 3), {}),
    (m.Hyperbolic, (2, 6, 2), {}),
    (m.Hyperbolic, (6, 4), {"B": INDEFINITE}),
    (m.SymplecticStiefel, (8, 8), {}),
    (m.SymplecticStiefel, (2, 6, 4), {}),
    (m.StiefelRange, (6, 3), {}),
    (m.StiefelRange, (2, 4, 2), {"e_vec": [1, 2, 0, -1]}),
    (m.Symmetric, (4, 4), {}),
    (m.Symmetric, (2, 3, 3), {}),
    (m.SkewSymmetric, (4, 4), {}),
    (m.PositiveDefinite, (4, 4), {}),
    (m.PositiveDefinite, (2, 3, 3), {"min_eigenvalue": 0.2}),
    (m.FixedRank, (6, 4), {"rank": 2}),
    (m.FixedRank, (2, 3, 5), {"rank": 1}),
    (m.SpectralBall, (3, 5), {}),
    (m.SpectralBall, (2, 5, 3), {"radius": 0.5}),
    (m.Simplex, (5,), {}),
    (m.Simplex, (2, 3, 4), {}),
    (m.DoublyStochastic, (5, 5), {}),
    (m.DoublyStochastic, (2, 3, 3), {}),
    (m.Lorentz, (6, 3), {}),
    (m.Lorentz, (2, 3, 4), {"curvature": 2}),
    (m.PoincareBall, (6, 3), {}),
    (m.PoincareBall, (2, 3, 4), {"curvature": 2}),
    (m.ComplexStiefel, (6, 4), {}),
    (m.ComplexStiefel, (2, 4, 4), {}),
]

# Zero has a projection onto these, and onto every set with inequalities. The other sets refuse it.
PROJECTS_ZERO = {m.Euclidean, m.Symmetric, m.SkewSymmetric, m.Lorentz}
# The projection onto these is not the nearest point in the Euclidean norm.
NOT_NEAREST = {m.GeneralizedStiefel, m.Hyperbolic, m.SymplecticStiefel, m.StiefelRange, m.Lorentz}


def over(cases):
    ids = [f"{cls.__name__}{'x'.join(map(str, shape))}" for cls, shape, _ in cases]
    return pytest.mark.parametrize(("cls", "shape", "args"), cases, ids=ids)


class OrthonormalByC(m.Manifold):
    """Redundant, since the residual is symmetric."""

    def C(self, X):
        F = m.operators(X)
        return F.dot(X, X, transpose_a=True) - m.Constant(np.eye(self.var_shape[1])).like(X)


class ScaledSphere(m.Manifold):
    """The sphere of a given radius, with its A."""

    def __init__(self, var_shape, radius=2.0):
        super().__init__(var_shape)
        self.radius = radius

    def C(self, X):
        return (X * X).sum() / self.radius**2 - 1

    def A(self, X):
        return m.operators(X).broadcast_div(2 * X, (2 + self.C(X)).reshape((1, 1)))
