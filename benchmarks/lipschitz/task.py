"""The certified classifier that every contestant trains: its data, layers, loss and schedule."""

from __future__ import annotations

import gzip
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

# Input channels, output channels, kernel size, stride and zero padding. A sort of pairs follows each layer.
CONVOLUTIONS = ((1, 32, 3, 1, 1), (32, 32, 2, 2, 0), (32, 64, 3, 1, 1), (64, 64, 2, 2, 0))
FEATURES, HIDDEN, CLASSES = 64 * 7 * 7, 256, 10
IMAGE_SHAPE = (1, 28, 28)
BATCH_SIZE, LEARNING_RATE = 128, 0.003
MARGIN, TEMPERATURE = 0.5, 0.25
RADII = (0.25, 0.5, 1)


class Learner(NamedTuple):
    """One library's network and optimizer, behind NumPy arrays."""

    step: Callable[[np.ndarray, np.ndarray, float], None]  # Images, labels and the learning rate.
    logits: Callable[[np.ndarray], np.ndarray]
    bound: Callable[[], float]


def load(part: str) -> tuple[np.ndarray, np.ndarray]:
    """Fashion-MNIST's "train" or "t10k" images, with pixels from 0 to 1, and their labels."""
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    pixels, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8)[header:]
        for name, header in [("images-idx3", 16), ("labels-idx1", 8)]
    )
    return pixels.reshape(-1, *IMAGE_SHAPE).astype(np.float32) / 255, labels.astype(np.int64)


def schedule(steps: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """The arguments of each step: shuffled batches, and a learning rate that falls linearly to zero."""
    images, labels = load("train")
    random, epochs = np.random.default_rng(seed), math.ceil(steps * BATCH_SIZE / len(images))
    order = np.concatenate([random.permutation(len(images)) for _ in range(epochs)])
    for step, rows in enumerate(order[: steps * BATCH_SIZE].reshape(steps, -1)):
        yield images[rows], labels[rows], LEARNING_RATE * (1 - step / steps)


def scores(learner: Learner) -> list[float]:
    """The bound, then the percentage of test images that are right, and that are certified at each radius."""
    images, labels = load("t10k")
    logits = np.concatenate([learner.logits(batch) for batch in np.split(images, 40)]).astype(np.float64)
    is_label, bound = np.eye(CLASSES, dtype=bool)[labels], learner.bound()
    radii = (logits[is_label] - np.where(is_label, -np.inf, logits).max(axis=1)) / (math.sqrt(2) * bound)
    return [bound, *(100 * float(np.mean(radii > radius)) for radius in (0, *RADII))]
