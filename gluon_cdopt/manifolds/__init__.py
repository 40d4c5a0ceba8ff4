"""The manifolds, and the tools for writing another."""

from .._arrays import Constant, operators
from .base import Manifold
from .check import check_manifold
from .flat import Euclidean, SkewSymmetric, Symmetric
from .sphere import Oblique, Sphere
from .stiefel import Grassmann, SpecialOrthogonal, Stiefel
from .stiefel_range import StiefelRange
from .symplectic import SymplecticStiefel
from .weighted import GeneralizedStiefel, Hyperbolic

__all__ = [
    "Constant",
    "Euclidean",
    "GeneralizedStiefel",
    "Grassmann",
    "Hyperbolic",
    "Manifold",
    "Oblique",
    "SkewSymmetric",
    "SpecialOrthogonal",
    "Sphere",
    "Stiefel",
    "StiefelRange",
    "Symmetric",
    "SymplecticStiefel",
    "check_manifold",
    "operators",
]
