"""Fashion-MNIST, pooled to 14 x 14, with the last 10,000 training images held out to choose rates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.robustness import task as grid

import numpy as np

STEPS, BATCH_SIZE, HELD_OUT = 400, 128, 10_000
SCHEDULES = ("constant", "decaying")
RATES = {"adam": (0.001, 0.003, 0.01, 0.03), "muon": (0.005, 0.01, 0.02, 0.05, 0.1)}


class Setting(NamedTuple):
    network: str
    schedule: str
    optimizer: str
    rate: float
    seed: int


def splits() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Images ``(count, 1, 14, 14)`` and labels, for "train", "validation" and "test"."""
    pixels, test_pixels, labels, test_labels = grid.examples(grid.TASKS["deep MLP"])
    images = pixels.reshape(-1, 1, 14, 14)
    return {
        "train": (images[:-HELD_OUT], labels[:-HELD_OUT]),
        "validation": (images[-HELD_OUT:], labels[-HELD_OUT:]),
        "test": (test_pixels.reshape(-1, 1, 14, 14), test_labels),
    }


def batches(setting: Setting) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """Each step's images, labels and learning rate."""
    images, labels = splits()["train"]
    order = np.random.RandomState(setting.seed).permutation(len(images))
    for step, rows in enumerate(np.resize(order, (STEPS, BATCH_SIZE))):
        yield images[rows], labels[rows], setting.rate * (1 - (setting.schedule == "decaying") * step / STEPS)
