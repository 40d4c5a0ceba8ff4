"""Train one certified classifier with each library: how accurate it gets, and how long a step takes."""

from __future__ import annotations

import argparse
import importlib
import itertools
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks import tables
from benchmarks.harness import Entry, Workload, compare
from benchmarks.lipschitz import task

from tqdm import tqdm

OURS, PEERS, PLAIN = "gluon_cdopt", ("deel-torchlip", "orthogonium"), "unconstrained"
# With its last layer on Oblique, where bounding each pair of classes can add something.
UNIT_ROWS = f"{OURS}, unit rows"
SCORES = ["accuracy", *(f"certified at {radius}" for radius in task.RADII), "certify at 0.5"]
ACCURACY_FILE, TIME_FILE = "lipschitz-accuracy.csv", "lipschitz-time.csv"
STEPS = 300


class Run(NamedTuple):
    contestant: str
    optimizer: str
    steps: int = STEPS


RUNS = [
    *(Run(name, "adam") for name in (*PEERS, OURS)),
    Run(OURS, "muon"),
    Run(UNIT_ROWS, "muon"),
]


def _learner(run: Run, seed: int) -> task.Learner:
    side = "peers" if run.contestant in PEERS else "ours"
    return importlib.import_module(f"benchmarks.lipschitz.{side}").learner(*run[:2], seed)


def train(run: Run, seed: int, holds_out: bool) -> dict[str, float]:
    learner, (training, scored) = _learner(run, seed), task.load(holds_out)
    for arguments in tqdm(task.schedule(training, run.steps, seed), f"{run[0]}, seed {seed}", run.steps):
        learner.step(*arguments)
    return task.scores(learner, scored)


def measure_accuracy(path: Path, options: argparse.Namespace) -> None:
    """Add the runs that `path` does not hold yet."""
    key = [*Run._fields, "seed"]
    for seed, run in itertools.product(range(options.seeds), RUNS):
        row = dict(zip(key, map(str, [*run, seed])))
        is_done = path.exists() and any(row.items() <= other.items() for other in tables.read(path))
        if run.contestant in options.contestants and not is_done:
            scores = {name: f"{score:.7g}" for name, score in train(run, seed, options.hold_out).items()}
            tables.update(path, [{**row, **scores}], key)


def stepping(run: Run) -> Workload:
    """The first steps of a real run, again and again."""
    learner = _learner(run, seed=0)
    batches = itertools.cycle(list(itertools.islice(task.schedule(task.load()[0], STEPS, seed=0), 100)))
    return Workload(lambda: learner.step(*next(batches)))


def measure_time(path: Path) -> None:
    runs = [Run(*kind) for kind in dict.fromkeys(run[:2] for run in [*RUNS, Run(PLAIN, "adam")])]
    entries = {" / ".join(run[:2]): Entry("lipschitz.run", "stepping", {"run": run}) for run in runs}
    rows = [
        {"run": name, "threads": str(threads), "milliseconds": f"{result.milliseconds:.4g}"}
        for threads in (1, 2)
        for name, result in compare(entries, threads, time_limit=120, seconds_per_round=0.7).items()
    ]
    tables.update(path, rows, key=["run", "threads"])


def _scores(rows: list[tables.Row], run: Run) -> list[str]:
    """Each score's mean over the seeds, and their standard deviation."""
    chosen = [row for row in rows if [row[name] for name in Run._fields] == list(map(str, run))]
    columns = [[float(row[score]) for row in chosen if row[score] != "nan"] for score in SCORES]
    return [
        f"{statistics.mean(column):.1f} ± {statistics.stdev(column):.1f}" if len(column) > 1 else ""
        for column in columns
    ]


def _times(times: list[tables.Row], run: Run) -> list[str]:
    """A step's time on one thread and on two, and the whole run's on one."""
    means = [float(row["milliseconds"]) for row in times if row["run"] == " / ".join(run[:2])]
    return [" / ".join(f"{mean:.0f}" for mean in means), f"{run.steps * means[0] / 1e3:.0f}" if means else ""]


def report(rows: list[tables.Row], times: list[tables.Row]) -> str:
    header = ["library", "optimizer", "steps", "ms a step, 1 / 2 threads", "seconds", *SCORES]
    lines = [[*run, *_times(times, run), *_scores(rows, run)] for run in RUNS]
    return tables.markdown(header, lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="benchmark-output", help="the folder to write to")
    parts = ["accuracy", "time"]
    parser.add_argument("--measure", nargs="*", choices=parts, default=parts, help="with none, only report")
    parser.add_argument(
        "--contestants", nargs="+", choices=(names := [OURS, UNIT_ROWS, *PEERS]), default=names
    )
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--hold-out", action="store_true", help="score training images, to choose settings")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    paths = options.output / ACCURACY_FILE, options.output / TIME_FILE
    if "time" in options.measure:
        measure_time(paths[1])
    if "accuracy" in options.measure:
        measure_accuracy(paths[0], options)
    print(report(*(tables.read(path) if path.exists() else [] for path in paths)))
