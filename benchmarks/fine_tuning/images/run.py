"""Adapt a trained network in several ways, each at the rate that does best on held-out images."""

from __future__ import annotations

import itertools
import time
from pathlib import Path

from benchmarks.fine_tuning.images import ours, task
from benchmarks.tables import Row, markdown, update

import numpy as np
from tqdm import tqdm


def measure(seed: int) -> list[Row]:
    """The runs take their steps in turn, so that their times can be compared."""
    data = task.splits(seed)
    features = ours.trained_features(data["base"], seed)
    learners = {
        key: ours.adapting(features, *key, seed) for key in itertools.product(ours.METHODS, task.RATES)
    }
    times: dict[tuple[str, float], list[float]] = {key: [] for key in learners}
    for batch in tqdm(task.batches(data["few"], task.STEPS, seed), f"seed {seed}", task.STEPS):
        for key, learner in learners.items():
            start = time.perf_counter()
            learner.step(*batch)
            times[key].append(time.perf_counter() - start)
    return [
        {
            "method": method,
            "rate": str(rate),
            "seed": str(seed),
            "parameters": str(learner.count()),
            "validation": f"{learner.accuracy(data['validation']):.2f}",
            "test": f"{learner.accuracy(data['test']):.2f}",
            "milliseconds": f"{1e3 * np.median(times[method, rate]):.2f}",
        }
        for (method, rate), learner in learners.items()
    ]


def report(rows: list[Row]) -> str:
    def column(method: str, rate: float, name: str) -> list[float]:
        return [float(row[name]) for row in rows if (row["method"], row["rate"]) == (method, str(rate))]

    lines = []
    for method in ours.METHODS:
        _, rate = max((np.mean(column(method, rate, "validation")), rate) for rate in task.RATES)
        test, count, times = (column(method, rate, name) for name in ("test", "parameters", "milliseconds"))
        accuracy = f"{np.mean(test):.1f} ({min(test):.1f} to {max(test):.1f})"
        lines.append([method, rate, accuracy, f"{count[0]:,.0f}", f"{np.mean(times):.1f}"])
    return markdown(["trained", "rate", "test accuracy", "parameters", "ms a step"], lines)


def compare(seeds: int, folder: Path) -> str:
    rows = [row for seed in range(seeds) for row in measure(seed)]
    update(folder / "fine-tuning.csv", rows, ["method", "rate", "seed"])
    return report(rows)
