"""Check that both libraries start from the same model. Then measure each method's accuracy, and its cost."""

from __future__ import annotations

import functools
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness, tables
from benchmarks.fine_tuning.glosses import task
from tutorials import glosses, minilm

import numpy as np
from tqdm import tqdm

ACCURACY_FILE, COST_FILE = "pretrained-accuracy.csv", "pretrained-cost.csv"
# The encoders' outputs, whose entries reach about 1, may differ by rounding alone.
TOLERANCE = 1e-5


class Setting(NamedTuple):
    library: str
    method: str
    rate: float
    seed: int


@functools.cache
def splits() -> dict[str, task.Data]:
    texts, labels = glosses.load()
    tokens = minilm.tokenize(task.MODEL, texts, task.TOKENS)
    ends = np.cumsum([task.VALIDATION_SIZE, task.TEST_SIZE])
    parts = map(task.Data, np.split(tokens, ends), np.split(labels, ends))
    return dict(zip(["validation", "test", "training"], parts))


def check_the_encoder() -> None:
    """On single glosses, which end in padding, and on a text of many, which fills 256 tokens."""
    texts = glosses.load()[0][:100]
    tokens = minilm.tokenize(task.MODEL, [*texts[:7], " ".join(texts)], 256)
    ours, published = (task.side(library).encode(tokens) for library in task.MODULES)
    np.testing.assert_allclose(ours, published, rtol=0, atol=TOLERANCE)
    print(f"Our encoder differs from the published model by at most {np.abs(ours - published).max():.1e}.")


# The best of the last few runs is wanted again, for the test set.
@functools.lru_cache(maxsize=3)
def trained(setting: Setting) -> task.Learner:
    learner = task.side(setting.library).Learner(setting.method, setting.rate, setting.seed)
    for batch, share in task.batches(splits()["training"], setting.seed):
        learner.step(batch, share)
    return learner


def accuracy(setting: Setting, split: str, path: Path) -> float:
    """In percent. It is read from the file if that has the run, and otherwise measured and added to it."""
    key = {name: str(value) for name, value in setting._asdict().items()} | {"split": split}
    for row in tables.read(path) if path.exists() else []:
        if key.items() <= row.items():
            return float(row["accuracy"])
    tokens, labels = splits()[split]
    scores = np.concatenate([trained(setting).scores(part) for part in np.split(tokens, len(tokens) // 50)])
    percent = round(100 * float(np.mean(scores.argmax(axis=1) == labels)), 2)
    tables.update(path, [key | {"accuracy": str(percent)}], list(key))
    return percent


def best_rate(library: str, method: str, path: Path) -> float:
    """A rate whose neighbours in `task.RATES` do no better on the validation set."""
    rate = task.FIRST_RATES[method]
    while True:
        index = task.RATES.index(rate)
        nearby = task.RATES[max(index - 1, 0) : index + 2]
        scores = {other: accuracy(Setting(library, method, other, 0), "validation", path) for other in nearby}
        if scores[rate] == max(scores.values()):
            return rate
        rate = max(scores, key=scores.get)


def measure_accuracy(libraries: Sequence[str], methods: Sequence[str], seeds: int, folder: Path) -> str:
    path, lines = folder / ACCURACY_FILE, []
    for method, library in tqdm(list(itertools.product(methods, libraries))):
        rate = best_rate(library, method, path)
        scores = [accuracy(Setting(library, method, rate, seed), "test", path) for seed in range(seeds)]
        lines.append(
            [method, library, rate, f"{np.mean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})"]
        )
    return tables.markdown(["trained", "library", "rate", "test accuracy"], lines)


def sizes(library: str, method: str) -> tuple[int, float]:
    """How many numbers are trained, and the megabytes of the files that hold them."""
    learner = task.side(library).Learner(method, task.FIRST_RATES[method], seed=0)
    with tempfile.TemporaryDirectory() as folder:
        learner.save(Path(folder))
        megabytes = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6
    return learner.parameter_count(), megabytes


def measure_cost(libraries: Sequence[str], methods: Sequence[str], folder: Path) -> str:
    kinds = list(itertools.product(methods, libraries))
    entries = {
        f"{method}, {library}": harness.Entry(
            f"fine_tuning.glosses.{task.MODULES[library]}",
            "workload",
            {"method": method, "data": splits()["training"]},
        )
        for method, library in kinds
    }
    measurements = harness.compare(entries, threads=1, time_limit=600, seconds_per_round=0.5)
    rows = []
    for (method, library), measurement in zip(kinds, measurements.values()):
        parameters, megabytes = sizes(library, method)
        rows.append(
            {
                "method": method,
                "library": library,
                "milliseconds": f"{measurement.milliseconds:.0f}",
                "spread": f"{measurement.spread:.3f}",
                "peak megabytes": f"{measurement.peak_megabytes:.0f}",
                "working megabytes": f"{measurement.working_megabytes:.0f}",
                "parameters": str(parameters),
                "file megabytes": f"{megabytes:.3f}",
            }
        )
    tables.update(folder / COST_FILE, rows, ["method", "library"])
    return tables.markdown(list(rows[0]), [list(row.values()) for row in rows])
