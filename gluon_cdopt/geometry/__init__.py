"""Layers whose activations lie on a manifold: covariance matrices, and points of the Poincare ball."""

from ..manifolds._eigenvalues import log_slope, matrix_function
from .covariances import BiMap, CovariancePooling, LogEig, ReEig
from .poincare import PoincareDense, PoincareLogits, ToPoincare

__all__ = [
    "BiMap",
    "CovariancePooling",
    "LogEig",
    "PoincareDense",
    "PoincareLogits",
    "ReEig",
    "ToPoincare",
    "log_slope",
    "matrix_function",
]
