"""The robustness grid: its tasks, the starts and batches that every method shares, and the pass mark."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.data import violation

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

OPTIMIZERS = ("sgd", "momentum", "adam")
RATES = (0.001, 0.01, 0.1, 0.3, 1.0)
MOMENTUM, BATCH_SIZE, TOLERANCE = 0.9, 64, 1e-3


class Task(NamedTuple):
    """One constrained layer. Except in PCA, a ReLU and an unconstrained classifier follow it."""

    layer: str
    manifold: str
    weight_shape: tuple[int, ...]
    features: int
    pixel_scale: float = 1 / 16

    @property
    def is_pca(self) -> bool:
        return self.layer == "PCA"

    def variable(self, weight: np.ndarray) -> np.ndarray:
        """The default layout of the layer, as a tall matrix."""
        units = len(weight)
        return weight.reshape(-1, units) if self.layer == "bilinear" else weight.reshape(units, -1).T

    def weight(self, variable: np.ndarray) -> np.ndarray:
        return (variable if self.layer == "bilinear" else variable.T).reshape(self.weight_shape)


TASKS = {
    "Stiefel MLP": Task("dense", "Stiefel", (32, 64), 32),
    "sphere bilinear": Task("bilinear", "Sphere", (32, 32, 32), 32),
    "oblique bilinear": Task("bilinear", "Oblique", (32, 32, 32), 32),
    "Stiefel bilinear": Task("bilinear", "Stiefel", (32, 32, 32), 32),
    "Stiefel convolution": Task("convolution", "Stiefel", (8, 1, 3, 3), 8 * 6 * 6),
    "PCA, pixels to 1": Task("PCA", "Stiefel", (5, 64), 5),
    "PCA, pixels to 16": Task("PCA", "Stiefel", (5, 64), 5, pixel_scale=1),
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


def settings(seeds: int) -> list[Setting]:
    return [Setting(*values) for values in itertools.product(TASKS, OPTIMIZERS, RATES, range(seeds))]


@functools.cache
def examples(task: Task) -> list[np.ndarray]:
    """Training pixels, pixels to score, training labels, labels to score. PCA is scored where it trains."""
    pixels, labels = load_digits(return_X_y=True)
    pixels = (pixels * task.pixel_scale).astype(np.float32)
    if task.is_pca:
        return [pixels - pixels.mean(axis=0)] * 2 + [labels] * 2
    return train_test_split(pixels, labels, test_size=0.25, stratify=labels, random_state=0)


def batches(task: Task, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """210 batches; 420 for PCA."""
    pixels, _, labels, _ = examples(task)
    random, per_epoch = np.random.RandomState(seed), len(pixels) // BATCH_SIZE
    for _ in range(15 if task.is_pca else 10):
        for rows in random.permutation(len(pixels))[: per_epoch * BATCH_SIZE].reshape(per_epoch, -1):
            yield pixels[rows], labels[rows]


def start(task: Task, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A feasible weight, and the classifier's weight. Biases start at zero."""
    random = np.random.RandomState(seed)
    X = task.variable(random.standard_normal(task.weight_shape))
    if task.manifold == "Stiefel":
        X = np.linalg.qr(X)[0]
    else:
        X = X / np.linalg.norm(X, axis=None if task.manifold == "Sphere" else 1, keepdims=True)
    classifier = random.uniform(-1, 1, (10, task.features)) / math.sqrt(task.features)
    return task.weight(X).astype(np.float32, order="C"), classifier.astype(np.float32)


def judge(task: Task, outputs: np.ndarray, effective_weight: np.ndarray) -> Outcome:
    """`outputs` are the trained model's, on the pixels to score."""
    if not (np.isfinite(outputs).all() and np.isfinite(effective_weight).all()):
        return DIVERGED
    _, pixels, _, labels = examples(task)
    residual = violation(task.manifold, task.variable(effective_weight))
    if task.is_pca:
        optimum = np.square(np.linalg.svd(pixels, compute_uv=False)[: task.features]).sum()
        score, mark = np.square(outputs, dtype=np.float64).sum() / optimum, 0.99
    else:
        score, mark = np.mean(outputs.argmax(axis=1) == labels), 0.9
    feasible = residual <= TOLERANCE
    return Outcome(True, feasible, bool(feasible and score >= mark), float(score), residual)
