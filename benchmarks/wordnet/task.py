"""Embedding WordNet's mammals in five hyperbolic dimensions, after Nickel and Kiela (2017).

The nouns are those of WordNet 3.0 (Princeton University), from Debian's `wordnet-base`.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import average_precision_score

MAMMAL = "01861778"
DIMENSIONS, STEPS, BATCH_SIZE, NEGATIVES = 5, 3000, 256, 50
MODELS = ("PoincareBall", "Lorentz")
RATES = (25, 50, 100, 200)


class Setting(NamedTuple):
    library: str
    model: str
    rate: float
    seed: int


@functools.cache
def ancestors() -> np.ndarray:
    """Whether the column's noun is a more general one than the row's."""
    lines = (Path(os.environ.get("WORDNET", "/usr/share/wordnet")) / "data.noun").read_text().splitlines()
    entries = {line[:8]: line.partition("|")[0].split() for line in lines}
    pairs, places = [], {}

    def visit(noun: str, above: list[int]) -> None:
        place, fields = places.setdefault(noun, len(places)), entries[noun]
        pairs.extend((place, ancestor) for ancestor in above)
        for pointer, target in zip(fields, fields[1:]):
            if pointer in ("~", "~i"):  # A kind, or an instance.
                visit(target, [*above, place])

    visit(MAMMAL, [])
    related = np.zeros((len(places), len(places)), bool)
    related[tuple(np.transpose(pairs))] = True
    return related


def start(setting: Setting) -> np.ndarray:
    points = np.random.RandomState(setting.seed).uniform(-1e-3, 1e-3, (len(ancestors()), DIMENSIONS))
    heights = np.sqrt(1 + np.sum(points**2, axis=1, keepdims=True))
    return np.hstack([heights, points]) if setting.model == "Lorentz" else points


def batches(setting: Setting) -> Iterator[tuple[np.ndarray, float]]:
    """Rows of a noun, an ancestor and nouns that are neither; and SGD's rate.

    The rate rises from zero and falls again. A slow start lets the branches sort themselves by direction.
    """
    random, pairs = np.random.RandomState(setting.seed), np.argwhere(ancestors())
    excluded = ancestors() | np.eye(len(ancestors()), dtype=bool)
    for step in range(STEPS):
        chosen = pairs[random.randint(len(pairs), size=BATCH_SIZE)]
        others = random.randint(len(excluded), size=(BATCH_SIZE, NEGATIVES))
        while (again := excluded[chosen[:, :1], others]).any():
            others[again] = random.randint(len(excluded), size=again.sum())
        yield np.hstack([chosen, others]), setting.rate * (1 - abs(2 * step / STEPS - 1))


def mean_average_precision(model: str, table: np.ndarray) -> float:
    """Of each noun's ancestors, among all the others ranked by distance."""
    if not np.isfinite(table).all():
        return 0.0
    points = table[:, 1:] / (1 + table[:, :1]) if model == "Lorentz" else table
    # From one point, the distance grows with this.
    order = np.sum((points[:, None] - points) ** 2, axis=2) / (1 - np.sum(points**2, axis=1)).clip(1e-300)
    rows = zip(ancestors(), order, ~np.eye(len(order), dtype=bool))
    return float(np.mean([average_precision_score(a[keep], -d[keep]) for a, d, keep in rows if a.any()]))
