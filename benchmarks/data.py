"""The inputs that every contestant of a speed job gets."""

from __future__ import annotations

import numpy as np

LEARNING_RATES = {"sgd": 0.01, "adam": 0.001}  # Gluon's defaults.
PENALTY = 1.0
BATCHES = 8


def inputs(*shape: int, batches: int = BATCHES) -> np.ndarray:
    """Batches of standard normal entries."""
    return np.random.default_rng(0).standard_normal((batches, *shape), dtype=np.float32)


def output_gradients(*shape: int) -> np.ndarray:
    """Random unit vectors, the size of cross-entropy's gradient when training starts.

    They stand in for a loss, which would add each library's softmax to the time, and would fade.
    """
    noise = np.random.default_rng(1).standard_normal((BATCHES, *shape), dtype=np.float32)
    return noise / np.linalg.norm(noise, axis=-1, keepdims=True)
