"""Train one certified classifier with each library: how accurate it gets, and how long a step takes."""

from __future__ import annotations

import argparse
import importlib
import itertools
import re
import statistics
from pathlib import Path

from benchmarks import tables
from benchmarks.harness import Entry, Workload, compare
from benchmarks.lipschitz import task

from tqdm import tqdm

OURS, PEERS = "gluon_cdopt", ("deel-torchlip", "orthogonium")
PLAIN, RELU = "unconstrained", "unconstrained, ReLU"  # The second is only timed.
CONTESTANTS = (OURS, *PEERS, PLAIN)
SEEDS, STEPS, THREADS = (0, 1, 2), 300, (1, 2)
# Each is a whole run with its own schedule. Our longer ones fit into the time of each peer's.
LENGTHS = [*((name, STEPS) for name in CONTESTANTS), (OURS, 700), (OURS, 1400)]
SCORES = ["accuracy", *(f"certified at {radius}" for radius in task.RADII)]
ACCURACY_FILE, TIME_FILE = "lipschitz-accuracy.csv", "lipschitz-time.csv"


def _learner(contestant: str, seed: int) -> task.Learner:
    side = "peers" if contestant in PEERS else "ours"
    return importlib.import_module(f"benchmarks.lipschitz.{side}").learner(contestant, seed)


def measure_accuracy(path: Path, contestants: list[str]) -> None:
    """Add the runs that `path` does not hold yet."""
    key = ["contestant", "steps", "seed"]
    done = [[row[column] for column in key] for row in tables.read(path)] if path.exists() else []
    for (name, steps), seed in itertools.product(LENGTHS, SEEDS):
        if name in contestants and (run := [name, str(steps), str(seed)]) not in done:
            learner = _learner(name, seed)
            for arguments in tqdm(task.schedule(steps, seed), f"{name}, seed {seed}", steps):
                learner.step(*arguments)
            figures = [f"{score:.7g}" for score in task.scores(learner)]
            tables.update(path, [dict(zip([*key, "bound", *SCORES], run + figures))], key)


def stepping(contestant: str) -> Workload:
    """The first steps of a real run, again and again."""
    learner = _learner(contestant, seed=0)
    batches = itertools.cycle(list(itertools.islice(task.schedule(STEPS, seed=0), 100)))
    return Workload(lambda: learner.step(*next(batches)))


def measure_time(path: Path) -> None:
    entries = {
        name: Entry("lipschitz.run", "stepping", {"contestant": name}) for name in (*CONTESTANTS, RELU)
    }
    rows = [
        {
            "contestant": name,
            "threads": str(threads),
            "milliseconds": f"{result.milliseconds:.4g}",
            "spread": f"{result.spread:.2g}",
        }
        for threads in THREADS
        for name, result in compare(entries, threads, time_limit=120, seconds_per_round=1).items()
    ]
    tables.update(path, rows, key=["contestant", "threads"])


def _scores(runs: list[tables.Row], contestant: str, steps: int) -> list[str]:
    """Each score's mean over the seeds, and their standard deviation; blank until all seeds have run."""
    chosen = [run for run in runs if (run["contestant"], int(run["steps"])) == (contestant, steps)]
    if len(chosen) < len(SEEDS):
        return [""] * len(SCORES)
    columns = [[float(run[score]) for run in chosen] for score in SCORES]
    return [f"{statistics.mean(column):.1f} ± {statistics.stdev(column):.1f}" for column in columns]


def _times(times: list[tables.Row], contestant: str, steps: int) -> list[str]:
    """A step's time on each number of threads, and the whole run's on the first."""
    own = [row for row in times if row["contestant"] == contestant]
    if not own:
        return [""] * (len(THREADS) + 1)
    means = [float(row["milliseconds"]) for row in own]
    cells = [f"{mean:.0f} ± {mean * float(row['spread']):.0f}" for mean, row in zip(means, own)]
    return [*(cell if steps == STEPS else "" for cell in cells), f"{steps * means[0] / 1e3:.0f}"]


def report(runs: list[tables.Row], times: list[tables.Row]) -> str:
    header = ["network", "steps", "ms a step", "on two threads", "seconds in all", *SCORES]
    lengths = sorted([*LENGTHS, (RELU, STEPS)], key=lambda length: length[1])
    return tables.markdown(header, [[*run, *_times(times, *run), *_scores(runs, *run)] for run in lengths])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="benchmark-output", help="the folder to write to")
    parts = ["accuracy", "time"]
    parser.add_argument("--measure", nargs="*", choices=parts, default=parts, help="with none, only report")
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS, help="to score")
    parser.add_argument("--page", type=Path, help="a page of the manual whose table the report replaces")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    paths = options.output / ACCURACY_FILE, options.output / TIME_FILE
    if "time" in options.measure:
        measure_time(paths[1])
    if "accuracy" in options.measure:
        measure_accuracy(paths[0], options.contestants)
    table = report(*(tables.read(path) if path.exists() else [] for path in paths))
    print(table)
    if options.page:
        options.page.write_text(re.sub(r"\| network \|.*(\n\|.*)*", table, options.page.read_text()))
