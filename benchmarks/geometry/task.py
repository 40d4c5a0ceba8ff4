"""The two tasks: their data, and the batches and the starting weights that every library is given.

The speakers are those of Kudo, Toyama and Shimbo's Japanese Vowels; see tutorials/data/README.md. The nouns
are those of WordNet 3.0 (Princeton University), from Debian's `wordnet-base`.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.wordnet.task import ancestors

import numpy as np
from sklearn.model_selection import train_test_split

VOWELS = Path(__file__).parents[2] / "tutorials/data/japanese_vowels.npz"
SPEAKERS, SPEAKER_UNITS, SPEAKER_STEPS, SPEAKER_BATCH, SPEAKER_RATE = 9, 10, 200, 32, 0.01
FLOOR = 1e-4
# The batch, the side of a matrix, and its side after the BiMap. The first is the speakers' task.
MATRIX_SIZES = [(32, 12, 10), (64, 64, 32), (32, 256, 128)]

# The classes are the largest subtrees that have at most 100 nouns, except those with fewer than 20.
SMALLEST_SUBTREE, LARGEST_SUBTREE = 20, 100
SUBTREE_STEPS, SUBTREE_BATCH = 600, 128
SUBTREE_RATES = (0.01, 0.03, 0.1, 0.3)
# Logistic regression is tuned over as many values, of scikit-learn's C.
INVERSE_PENALTIES = (1, 1e2, 1e4, 1e6)
# The batch, the width of a point, and the classes. The first is the subtrees' task.
BALL_SIZES = [(128, 5, 20), (256, 64, 100)]


class Labelled(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> Labelled:
        return Labelled(self.inputs[rows], self.labels[rows])


class Learner(NamedTuple):
    """A library's network and its optimizer. `step` returns only when its work is done."""

    step: Callable[[np.ndarray, np.ndarray], None]
    predict: Callable[[np.ndarray], np.ndarray]

    def fit(self, data: Labelled, steps: int, batch_size: int, seed: int) -> Learner:
        for rows in np.random.RandomState(seed).randint(len(data.labels), size=(steps, batch_size)):
            self.step(*data.take(rows))
        return self


def second_moments(frames: np.ndarray) -> np.ndarray:
    """Of the rows of `frames`, plus a little of the identity: an utterance may have only seven."""
    return frames.T @ frames / len(frames) + 1e-3 * np.eye(frames.shape[1], dtype=frames.dtype)


def speakers() -> tuple[Labelled, Labelled]:
    """The utterances to train on and to test on."""
    with np.load(VOWELS) as data:
        utterances = np.split(data["frames"], np.cumsum(data["lengths"])[:-1])
        whole = Labelled(np.stack([second_moments(frames) for frames in utterances]), data["speakers"])
        return whole.take(~data["is_test"]), whole.take(data["is_test"])


def subtrees(points: np.ndarray, seed: int) -> tuple[Labelled, Labelled, Labelled]:
    """The nouns that lie in just one of the subtrees: 60% to train on, 20% to tune on, and 20% to test on."""
    is_under = ancestors() | np.eye(len(ancestors()), dtype=bool)
    sizes = is_under.sum(axis=0)
    is_small = sizes <= LARGEST_SUBTREE
    is_root = is_small & ~ancestors()[:, is_small].any(axis=1) & (sizes >= SMALLEST_SUBTREE)
    membership = is_under[:, is_root]
    whole = Labelled(points.astype(np.float32), membership.argmax(axis=1))
    nouns = np.flatnonzero(membership.sum(axis=1) == 1)
    train, rest = train_test_split(nouns, test_size=0.4, stratify=whole.labels[nouns], random_state=seed)
    tune, test = train_test_split(rest, test_size=0.5, stratify=whole.labels[rest], random_state=seed)
    return whole.take(train), whole.take(tune), whole.take(test)


def start_normals(width: int, classes: int, seed: int) -> np.ndarray:
    """The hyperplanes start through the centre, with these normals."""
    return np.random.RandomState(seed).uniform(-0.07, 0.07, (classes, width)).astype(np.float32)


def random_matrices(batch: int, side: int) -> Labelled:
    random = np.random.RandomState(0)
    signals = random.standard_normal((batch, 2 * side, side)).astype(np.float32)
    return Labelled(
        np.stack([second_moments(frames) for frames in signals]), random.randint(SPEAKERS, size=batch)
    )


def random_points(batch: int, width: int, classes: int) -> Labelled:
    random = np.random.RandomState(0)
    points = random.uniform(-0.9, 0.9, (batch, width)) / np.sqrt(width)
    return Labelled(points.astype(np.float32), random.randint(classes, size=batch))
