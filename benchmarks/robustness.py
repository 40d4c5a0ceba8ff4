"""Train every task of the grid with every optimizer and learning rate, and count the runs that pass."""

from __future__ import annotations

import argparse
import collections
import csv
import importlib
import itertools
import multiprocessing
from pathlib import Path

from benchmarks import grid
from benchmarks.harness import use_threads
from benchmarks.tables import Row, markdown, read

from matplotlib.figure import Figure
from tqdm import tqdm

OURS = "ManifoldTrainer"
PEERS = ("CDOpt", "geoopt", "orthogonal")
METHODS = (OURS, "our penalty", *PEERS)
COLUMNS = [(optimizer, str(rate)) for optimizer in grid.OPTIMIZERS for rate in grid.RATES]


def run(case: tuple[str, grid.Setting]) -> list[object]:
    method, setting = case
    module = importlib.import_module("benchmarks.grid_torch" if method in PEERS else "benchmarks.grid_gluon")
    *flags, score, violation = module.run(setting, method)
    return [method, *setting, *map(int, flags), f"{score:.4g}", f"{violation:.2g}"]


def measure(path: Path, seeds: int) -> None:
    use_threads(1)
    with path.open("w", newline="", buffering=1) as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["method", *grid.Setting._fields, *grid.Outcome._fields])
        for method in METHODS:
            cases = [(method, setting) for setting in grid.settings(seeds)]
            with multiprocessing.get_context("spawn").Pool() as pool:
                table.writerows(tqdm(pool.imap(run, cases), method, len(cases)))


def count_passes(rows: list[Row]) -> collections.Counter[tuple[str, ...]]:
    passed = [row for row in rows if row["passed"] == "1"]
    return collections.Counter((row["method"], row["task"], row["optimizer"], row["rate"]) for row in passed)


def summary(rows: list[Row]) -> str:
    seeds, lines = sorted({row["seed"] for row in rows}), []
    for method in METHODS:
        own = [row for row in rows if row["method"] == method]
        totals = [sum(int(row[flag]) for row in own) for flag in ("finite", "feasible", "passed")]
        by_seed = [sum(int(row["passed"]) for row in own if row["seed"] == seed) for seed in seeds]
        lines.append([method, len(own), *totals, " / ".join(map(str, by_seed))])
    return markdown(["method", "runs", "finite", "feasible", "passed", "passed, by seed"], lines)


def losses(rows: list[Row]) -> str:
    """The settings where some peer passes on more seeds than we do."""
    passes, lines = count_passes(rows), []
    for task, column in itertools.product(grid.TASKS, COLUMNS):
        counts = {method: passes[(method, task, *column)] for method in METHODS}
        if winners := [f"{peer} {counts[peer]}" for peer in PEERS if counts[peer] > counts[OURS]]:
            key = (OURS, task, *column)
            own = [row for row in rows if (row["method"], row["task"], row["optimizer"], row["rate"]) == key]
            scores = ", ".join(f"{float(row['score']):.3f}" for row in own)
            lines.append([task, *column, counts[OURS], scores, ", ".join(winners)])
    return markdown(["task", "optimizer", "rate", "our passes", "our scores", "their passes"], lines)


def heat_map(rows: list[Row]) -> Figure:
    passes, seeds = count_passes(rows), len({row["seed"] for row in rows})
    figure = Figure(figsize=(8, 9.5), layout="constrained")
    for ax, method in zip(figure.subplots(len(METHODS), sharex=True), METHODS):
        counts = [[passes[(method, task, *column)] for column in COLUMNS] for task in grid.TASKS]
        image = ax.imshow(counts, "Blues", vmin=0, vmax=seeds, aspect="auto")
        ax.set_title(f"{method}: {sum(map(sum, counts))} passes", fontsize=10)
        ax.set_yticks(range(len(grid.TASKS)), grid.TASKS, fontsize=8)
        for boundary in range(len(grid.RATES), len(COLUMNS), len(grid.RATES)):
            ax.axvline(boundary - 0.5, color="#d62728")
    middle = str(grid.RATES[len(grid.RATES) // 2])
    labels = [f"{rate}\n{optimizer}" if rate == middle else rate for optimizer, rate in COLUMNS]
    ax.set_xticks(range(len(COLUMNS)), labels, fontsize=8)
    ax.set_xlabel("learning rate and optimizer")
    figure.colorbar(image, ax=figure.axes, ticks=range(seeds + 1), label="seeds that pass", shrink=0.3)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="benchmark-output", help="the folder to write to")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--report-only", action="store_true", help="read robustness.csv instead of training")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "robustness.csv"
    if not options.report_only:
        measure(path, options.seeds)
    rows = read(path)
    print(summary(rows), losses(rows), sep="\n\n")
    heat_map(rows).savefig(options.output / "robustness.png", dpi=110)


if __name__ == "__main__":
    main()
