"""The certified classifier that every contestant trains: its data, layers, loss and schedule."""

from __future__ import annotations

import gzip
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Layer(NamedTuple):
    """A convolution, or without a kernel a dense layer. A sort of pairs follows it."""

    inputs: int
    outputs: int
    kernel: int = 0
    stride: int = 1
    padding: int = 0
    is_centred: bool = False  # By the batch's mean, before the sort.
    is_residual: bool = False  # Together with its sort.


# A dense layer to the classes follows.
LAYERS = (
    Layer(1, 16, 4, 2, 1, is_centred=True),
    Layer(16, 16, 3, 1, 1, is_residual=True),
    Layer(16, 32, 2, 2, is_centred=True),
    Layer(32, 32, 3, 1, 1, is_residual=True),
    Layer(32 * 7 * 7, 256, is_centred=True),
    Layer(256, 256, is_residual=True),
    Layer(256, 256, is_residual=True),
)
IMAGE_SHAPE, CLASSES, BATCH_SIZE = (1, 28, 28), 10, 128
LEARNING_RATES = {"adam": 0.003, "muon": 0.05}
MARGIN, TEMPERATURE = 0.95, 0.12
RADII = (0.25, 0.5, 1)
# Settings are chosen on the last training images, with the others to train on.
HELD_OUT = 10_000

Data = tuple[np.ndarray, np.ndarray]


class Learner(NamedTuple):
    """One library's network and optimizer, behind NumPy arrays."""

    step: Callable[[np.ndarray, np.ndarray, float], None]  # Images, labels and the share of the first rate.
    logits: Callable[[np.ndarray], np.ndarray]
    bound: Callable[[], float]
    certify: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None  # Its own radii.


def _read(part: str) -> Data:
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    pixels, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8)[header:]
        for name, header in [("images-idx3", 16), ("labels-idx1", 8)]
    )
    return pixels.reshape(-1, *IMAGE_SHAPE).astype(np.float32) / 255, labels.astype(np.int64)


def load(holds_out: bool = False) -> tuple[Data, Data]:
    """Fashion-MNIST, with pixels from 0 to 1: what to train on, and what to score."""
    images, labels = _read("train")
    if holds_out:
        return (images[:-HELD_OUT], labels[:-HELD_OUT]), (images[-HELD_OUT:], labels[-HELD_OUT:])
    return (images, labels), _read("t10k")


def schedule(data: Data, steps: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """The arguments of each step: shuffled batches, and a learning rate that falls linearly to zero."""
    images, labels = data
    random, epochs = np.random.default_rng(seed), math.ceil(steps * BATCH_SIZE / len(images))
    order = np.concatenate([random.permutation(len(images)) for _ in range(epochs)])
    for step, rows in enumerate(order[: steps * BATCH_SIZE].reshape(steps, -1)):
        yield images[rows], labels[rows], 1 - step / steps


def scores(learner: Learner, data: Data) -> dict[str, float]:
    """The percentage of images that are right, and certified by one formula; and by the learner's own."""
    images, labels = data
    logits = np.concatenate([learner.logits(batch) for batch in np.split(images, 80)]).astype(np.float64)
    is_label, bound = np.eye(CLASSES, dtype=bool)[labels], learner.bound()
    radii = (logits[is_label] - np.where(is_label, -np.inf, logits).max(axis=1)) / (math.sqrt(2) * bound)
    own = 100 * np.mean(learner.certify(images, labels) > 0.5) if learner.certify else math.nan
    certified = {f"certified at {radius}": 100 * np.mean(radii > radius) for radius in RADII}
    return {"bound": bound, "accuracy": 100 * np.mean(radii > 0), **certified, "certify at 0.5": own}
