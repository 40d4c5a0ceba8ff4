"""How CDOpt names our manifolds, and how the peers' weights are measured."""

from __future__ import annotations

import cdopt
import torch

CDOPT_MANIFOLDS = {
    "Sphere": cdopt.manifold_torch.sphere_torch,
    "Oblique": cdopt.manifold_torch.oblique_torch,
    "Stiefel": cdopt.manifold_torch.stiefel_torch,
}


def violation(manifold: str, variable: torch.Tensor) -> float:
    """``||C||_F`` in float64; a Stiefel variable may be tall or wide."""
    X = variable.detach().double()
    if manifold == "Stiefel":
        gram = X.T @ X if len(X) > X.shape[1] else X @ X.T
        return float(torch.linalg.norm(gram - torch.eye(len(gram))))
    return float(torch.linalg.norm((X * X).sum(None if manifold == "Sphere" else 1) - 1))


def cdopt_violation(manifold: str, layer: torch.nn.Module) -> float:
    if hasattr(layer, "weight_to_var"):
        return violation(manifold, layer.manifold.A(layer.weight_to_var(layer.weight)))
    return violation(manifold, layer.A(layer.weight))
