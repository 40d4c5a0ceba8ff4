"""Layers whose activations lie on a manifold."""
