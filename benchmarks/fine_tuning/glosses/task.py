"""What both libraries are given: the model, the sizes, the rates to try and the order of the examples."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, Protocol

from benchmarks.harness import Workload
from tutorials.glosses import CATEGORIES

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CLASSES = len(CATEGORIES)
TOKENS, BATCH_SIZE, STEPS, WARM_UP_STEPS = 16, 16, 120, 12
VALIDATION_SIZE, TEST_SIZE = 1000, 2000

# The adapters act on the query and value weights of each block.
RANK, ALPHA, BLOCK_SIZE = 8, 16, 16
# The search for a method's rate starts at its first rate, and moves along RATES.
RATES = (0.00001, 0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
FIRST_RATES = {"head alone": 0.03, "all weights": 0.0003, "LoRA": 0.003, "orthogonal": 0.01}
METHODS = tuple(FIRST_RATES)
# The head's rate, where more than the head is trained.
HEAD_RATE = 0.03

# Each library's module in this package. It has a `Learner`, and `encode`, from tokens to features.
MODULES = {"gluon_cdopt": "ours", "PEFT": "peers"}


class Data(NamedTuple):
    tokens: np.ndarray
    labels: np.ndarray


class Learner(Protocol):
    """One library's classifier and optimizer, behind NumPy arrays. The head starts at zero."""

    def __init__(self, method: str, rate: float, seed: int) -> None: ...

    def step(self, batch: Data, share: float) -> None:
        """One step of Adam, at this share of the full rates. It returns when the work is done."""

    def scores(self, tokens: np.ndarray) -> np.ndarray: ...

    def parameter_count(self) -> int:
        """How many numbers are trained."""

    def save(self, folder: Path) -> None:
        """Write what is trained, in the library's usual way."""


def side(library: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{MODULES[library]}")


def head_rate(method: str, rate: float) -> float:
    return rate if method == "head alone" else HEAD_RATE


def batches(data: Data, seed: int) -> Iterator[tuple[Data, float]]:
    """Each step's examples, of which none comes twice, and its share of the full rates.

    The share rises linearly during the warm-up, and then falls linearly to zero.
    """
    chosen = np.random.RandomState(seed).choice(len(data.labels), (STEPS, BATCH_SIZE), replace=False)
    for step, rows in enumerate(chosen):
        share = min((step + 1) / WARM_UP_STEPS, (STEPS - step) / (STEPS - WARM_UP_STEPS))
        yield Data(data.tokens[rows], data.labels[rows]), share


def workload(learner: Learner, data: Data) -> Workload:
    """The steps of a training run, over and over, for timing."""
    steps = itertools.cycle(batches(data, seed=0))
    return Workload(lambda: learner.step(*next(steps)))
