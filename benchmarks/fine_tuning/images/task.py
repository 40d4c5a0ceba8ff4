"""Fashion-MNIST in two halves: five classes to train on, and five to adapt to from a few images."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.lipschitz.task import Data, load

import numpy as np

CLASSES, BATCH_SIZE = 5, 50
BASE_STEPS, STEPS, EXAMPLES, HELD_OUT = 1200, 150, 300, 2000
RATES = (0.001, 0.003, 0.01, 0.03, 0.1)


def _half(data: Data, first: int) -> Data:
    images, labels = data
    chosen = (first <= labels) & (labels < first + CLASSES)
    return images[chosen], labels[chosen] - first


def splits(seed: int) -> dict[str, Data]:
    """The "base" task; and of the new one, the "few" to train on, others to choose a rate, and the "test"."""
    training, test = load()
    images, labels = _half(training, CLASSES)
    few, others = np.split(np.random.RandomState(seed).permutation(len(labels)), [EXAMPLES])
    return {
        "base": _half(training, 0),
        "few": (images[few], labels[few]),
        "validation": (images[others[:HELD_OUT]], labels[others[:HELD_OUT]]),
        "test": _half(test, CLASSES),
    }


def batches(data: Data, steps: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """Each step's images and labels, and the share of the first rate, which falls linearly to zero."""
    for step, rows in enumerate(np.random.RandomState(seed).randint(len(data[1]), size=(steps, BATCH_SIZE))):
        yield data[0][rows], data[1][rows], 1 - step / steps
