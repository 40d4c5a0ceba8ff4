"""Networks whose output provably cannot change much: their layers, their bound and their certificates."""

from .bound import lipschitz_bound
from .centering import BatchCentering
from .certificates import certify
from .conv import OrthogonalConv1D, OrthogonalConv2D
from .margins import MarginLoss, certified_radius
from .residual import Residual
from .sorting import GroupSort

__all__ = [
    "BatchCentering",
    "GroupSort",
    "MarginLoss",
    "OrthogonalConv1D",
    "OrthogonalConv2D",
    "Residual",
    "certified_radius",
    "certify",
    "lipschitz_bound",
]
