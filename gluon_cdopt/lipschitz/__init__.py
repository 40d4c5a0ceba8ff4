"""Networks whose output provably moves no further than their input: layers, a bound, and certificates.

A *bound* is always a Lipschitz bound in the 2-norm: a number that ``||f(x) - f(y)|| / ||x - y||`` never
exceeds. `bound.py` and `certificates.py` both start from `_proof.py`, which follows an input through the
network and asks `_rules.py` for the bound of each layer. The other modules are layers and the loss.
"""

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
