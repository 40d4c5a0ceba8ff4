"""Networks whose output provably cannot change much: their layers, their bound and their certificates."""

from .bound import lipschitz_bound
from .conv import OrthogonalConv1D, OrthogonalConv2D
from .margins import MarginLoss, certified_radius
from .sorting import GroupSort

__all__ = [
    "GroupSort",
    "MarginLoss",
    "OrthogonalConv1D",
    "OrthogonalConv2D",
    "certified_radius",
    "lipschitz_bound",
]
