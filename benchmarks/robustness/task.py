"""The robustness grids: their tasks, the starts and batches that every method shares, and the pass mark."""

from __future__ import annotations

import functools
import gzip
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.data import violation

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

OPTIMIZERS = ("sgd", "momentum", "adam", "muon")
RATES = (0.001, 0.01, 0.1, 0.3, 1.0)
MOMENTUM, BATCH_SIZE, TOLERANCE = 0.9, 64, 1e-3


class Task(NamedTuple):
    """Constrained layers of one kind. Except in PCA, each is activated, and a free classifier follows."""

    layer: str
    manifold: str
    weight_shapes: tuple[tuple[int, ...], ...]
    features: int
    dataset: str = "digits"
    pixel_scale: float = 1 / 16
    pooling: int = 1
    activation: str = "relu"
    use_bias: bool = False
    stride: int = 1
    steps: int = 210
    rate_decays: bool = False
    mark: float = 0.9

    @property
    def is_pca(self) -> bool:
        return self.layer == "PCA"

    def variable(self, weight: np.ndarray) -> np.ndarray:
        """The default layout of the layer, as a tall matrix."""
        units = len(weight)
        return weight.reshape(-1, units) if self.layer == "bilinear" else weight.reshape(units, -1).T

    def weight(self, variable: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return (variable if self.layer == "bilinear" else variable.T).reshape(shape)


_pca = functools.partial(Task, "PCA", "Stiefel", ((5, 64),), 5, steps=420, mark=0.99)
# At a constant rate, the last few batches would move the accuracy by more than the point that is judged.
_fashion = functools.partial(Task, dataset="fashion", use_bias=True, steps=400, rate_decays=True, mark=0.8)
TASKS = {
    "Stiefel MLP": Task("dense", "Stiefel", ((32, 64),), 32),
    "sphere bilinear": Task("bilinear", "Sphere", ((32, 32, 32),), 32),
    "oblique bilinear": Task("bilinear", "Oblique", ((32, 32, 32),), 32),
    "Stiefel bilinear": Task("bilinear", "Stiefel", ((32, 32, 32),), 32),
    "Stiefel convolution": Task("convolution", "Stiefel", ((8, 1, 3, 3),), 8 * 6 * 6),
    "PCA, pixels to 1": _pca(),
    "PCA, pixels to 16": _pca(pixel_scale=1),
    # On all 784 pixels, `orthogonal` alone would take as long as the rest of the grid.
    "deep MLP": _fashion("dense", "Stiefel", ((32, 196), *[(32, 32)] * 7), 32, pooling=2, activation="tanh"),
    "conv net": _fashion(
        "convolution", "Stiefel", ((8, 1, 4, 4), (16, 8, 3, 3), (32, 16, 3, 3)), 32 * 2 * 2, stride=2
    ),
}
GRIDS = {
    dataset: [name for name, task in TASKS.items() if task.dataset == dataset]
    for dataset in ("digits", "fashion")
}


class Setting(NamedTuple):
    task: str
    optimizer: str
    rate: float
    seed: int


class Outcome(NamedTuple):
    finite: bool
    feasible: bool
    passed: bool
    score: float  # Held-out accuracy, or the share of the optimal variance that PCA captures.
    violation: float


DIVERGED = Outcome(False, False, False, math.nan, math.nan)


def settings(tasks: Iterable[str], seeds: int) -> list[Setting]:
    return [Setting(*values) for values in itertools.product(tasks, OPTIMIZERS, RATES, range(seeds))]


def _read_fashion(name: str, header: int) -> np.ndarray:
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    return np.frombuffer(gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)


@functools.cache
def _fashion_examples() -> list[np.ndarray]:
    parts, mean, deviation = ("train", "t10k"), np.float32(73), np.float32(90)  # Of the training pixels.
    images = [
        (_read_fashion(f"{part}-images-idx3", 16).reshape(-1, 784) - mean) / deviation for part in parts
    ]
    return images + [_read_fashion(f"{part}-labels-idx1", 8).astype(np.int64) for part in parts]


def _digits_examples(task: Task) -> list[np.ndarray]:
    pixels, labels = load_digits(return_X_y=True)
    pixels = (pixels * task.pixel_scale).astype(np.float32)
    if task.is_pca:
        return [pixels - pixels.mean(axis=0)] * 2 + [labels] * 2
    return train_test_split(pixels, labels, test_size=0.25, stratify=labels, random_state=0)


@functools.cache
def examples(task: Task) -> list[np.ndarray]:
    """Training pixels, pixels to score, training labels, labels to score. PCA is scored where it trains."""
    arrays = _fashion_examples() if task.dataset == "fashion" else _digits_examples(task)
    side = math.isqrt(arrays[0].shape[1]) // task.pooling
    patches = (-1, side, task.pooling, side, task.pooling)
    shape = (-1, 1, side, side) if task.layer == "convolution" else (-1, side * side)
    return [pixels.reshape(patches).mean((2, 4)).reshape(shape) for pixels in arrays[:2]] + arrays[2:]


def schedule(setting: Setting) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """Each step's pixels, labels and learning rate."""
    task, random = TASKS[setting.task], np.random.RandomState(setting.seed)
    pixels, _, labels, _ = examples(task)
    per_epoch = len(pixels) // BATCH_SIZE
    epochs = [random.permutation(len(pixels)) for _ in range(math.ceil(task.steps / per_epoch))]
    batches = np.stack(epochs)[:, : per_epoch * BATCH_SIZE].reshape(-1, BATCH_SIZE)
    for step, rows in enumerate(batches[: task.steps]):
        yield pixels[rows], labels[rows], setting.rate * (1 - step / task.steps if task.rate_decays else 1)


def start(task: Task, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Feasible weights, and the classifier's weight. Biases start at zero."""
    random, weights = np.random.RandomState(seed), []
    for shape in task.weight_shapes:
        X = task.variable(random.standard_normal(shape))
        if task.manifold == "Stiefel":
            X = np.linalg.qr(X)[0]
        else:
            X = X / np.linalg.norm(X, axis=None if task.manifold == "Sphere" else 1, keepdims=True)
        weights.append(task.weight(X, shape).astype(np.float32, order="C"))
    classifier = random.uniform(-1, 1, (10, task.features)) / math.sqrt(task.features)
    return weights, classifier.astype(np.float32)


def judge(task: Task, outputs: np.ndarray, effective_weights: list[np.ndarray]) -> Outcome:
    """`outputs` are the trained model's, on the pixels to score."""
    if not all(np.isfinite(values).all() for values in [outputs, *effective_weights]):
        return DIVERGED
    _, pixels, _, labels = examples(task)
    residual = max(violation(task.manifold, task.variable(weight)) for weight in effective_weights)
    if task.is_pca:
        optimum = np.square(np.linalg.svd(pixels, compute_uv=False)[: task.features]).sum()
        score = np.square(outputs, dtype=np.float64).sum() / optimum
    else:
        score = np.mean(outputs.argmax(axis=1) == labels)
    feasible = residual <= TOLERANCE
    return Outcome(True, feasible, bool(feasible and score >= task.mark), float(score), residual)
