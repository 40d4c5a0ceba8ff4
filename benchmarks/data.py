"""What every contestant is given, and how its weight is measured."""

from __future__ import annotations

import numpy as np

LEARNING_RATES = {"sgd": 0.01, "momentum": 0.01, "adam": 0.001}  # Gluon's defaults.
MOMENTUM = 0.9
PENALTY = 1.0
BATCHES = 8


def inputs(*shape: int, batches: int = BATCHES) -> np.ndarray:
    """Batches of standard normal entries."""
    return np.random.default_rng(0).standard_normal((batches, *shape), dtype=np.float32)


def indices(batch: int, rows: int) -> np.ndarray:
    """Batches of a table's rows; so many that the rows do not stay in the processor's cache."""
    return np.random.default_rng(0).integers(rows, size=(1000, batch))


def output_gradients(*shape: int) -> np.ndarray:
    """Random unit vectors, the size of cross-entropy's gradient when training starts.

    They stand in for a loss, which would add each library's softmax to the time, and would fade.
    """
    noise = np.random.default_rng(1).standard_normal((BATCHES, *shape), dtype=np.float32)
    return noise / np.linalg.norm(noise, axis=-1, keepdims=True)


def violation(manifold: str, variable: np.ndarray) -> float:
    """``||C||_F`` in float64; a Stiefel variable may be tall or wide."""
    X = variable.astype(np.float64)
    if manifold == "Stiefel":
        gram = X.T @ X if len(X) > X.shape[1] else X @ X.T
        return float(np.linalg.norm(gram - np.eye(len(gram))))
    return float(np.linalg.norm((X * X).sum(None if manifold == "Sphere" else 1) - 1))
