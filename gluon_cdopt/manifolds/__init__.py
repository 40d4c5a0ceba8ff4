"""The manifolds, and the tools for writing another."""

from .._arrays import Constant, operators
from .base import DegeneratePoint, Manifold, in_numpy
from .check import check_manifold
from .complex_stiefel import ComplexStiefel
from .doubly_stochastic import DoublyStochastic
from .fixed_rank import FixedRank
from .flat import Euclidean, SkewSymmetric, Symmetric
from .lorentz import Lorentz
from .poincare_ball import PoincareBall
from .positive_definite import PositiveDefinite
from .simplex import Simplex
from .spectral_ball import SpectralBall
from .sphere import Oblique, Sphere
from .stiefel import Grassmann, SpecialOrthogonal, Stiefel
from .stiefel_range import StiefelRange
from .symplectic import SymplecticStiefel
from .weighted import GeneralizedStiefel, Hyperbolic

__all__ = [
    "ComplexStiefel",
    "Constant",
    "DegeneratePoint",
    "DoublyStochastic",
    "Euclidean",
    "FixedRank",
    "GeneralizedStiefel",
    "Grassmann",
    "Hyperbolic",
    "Lorentz",
    "Manifold",
    "Oblique",
    "PoincareBall",
    "PositiveDefinite",
    "Simplex",
    "SkewSymmetric",
    "SpecialOrthogonal",
    "SpectralBall",
    "Sphere",
    "Stiefel",
    "StiefelRange",
    "Symmetric",
    "SymplecticStiefel",
    "check_manifold",
    "in_numpy",
    "operators",
]
