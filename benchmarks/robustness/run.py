"""Train each grid's tasks with every optimizer and learning rate, and count the settings that work."""

from __future__ import annotations

import argparse
import collections
import importlib
import itertools
import multiprocessing
from pathlib import Path

from benchmarks.harness import use_threads
from benchmarks.robustness import task as grid
from benchmarks.tables import Row, markdown, read, update

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tqdm import tqdm

OURS = "gluon_cdopt"
PEERS = ("CDOpt", "geoopt", "orthogonal")
METHODS = (OURS, "our penalty", *PEERS)
WITHOUT_MUON = "geoopt"  # It steps only through its own optimizers.
COLUMNS = [(optimizer, str(rate)) for optimizer in grid.OPTIMIZERS for rate in grid.RATES]
KEY = ("method", *grid.Setting._fields)
FILES = {"digits": "robustness", "fashion": "robustness-fashion"}
POINT = 0.01

Accuracies = dict[tuple[str, ...], float]


def run(case: tuple[str, grid.Setting]) -> Row:
    method, setting = case
    module = importlib.import_module(
        "benchmarks.robustness.peers" if method in PEERS else "benchmarks.robustness.ours"
    )
    *flags, score, violation = module.run(setting, method)
    values = [method, *setting, *map(int, flags), f"{score:.4g}", f"{violation:.2g}"]
    return dict(zip([*KEY, *grid.Outcome._fields], map(str, values)))


def measure(path: Path, method: str, settings: list[grid.Setting], options: argparse.Namespace) -> None:
    """Write each run to the file as it ends."""
    kept = read(path) if options.resume and path.exists() else []
    done = {tuple(row[column] for column in KEY) for row in kept}
    cases = [(method, setting) for setting in settings if (method, *map(str, setting)) not in done]
    cases = [case for case in cases if (method, case[1].optimizer) != (WITHOUT_MUON, "muon")]
    use_threads(1)
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        for row in tqdm(pool.imap(run, cases), method, len(cases)):
            update(path, [row], KEY)


def count_passes(rows: list[Row]) -> collections.Counter[tuple[str, ...]]:
    passed = [row for row in rows if row["passed"] == "1"]
    return collections.Counter((row["method"], row["task"], row["optimizer"], row["rate"]) for row in passed)


def summary(rows: list[Row]) -> str:
    seeds, lines = sorted({row["seed"] for row in rows}), []
    for method in METHODS:
        own = [row for row in rows if row["method"] == method and row["optimizer"] != "muon"]
        muon = [int(row["passed"]) for row in rows if (row["method"], row["optimizer"]) == (method, "muon")]
        totals = [sum(int(row[flag]) for row in own) for flag in ("finite", "feasible", "passed")]
        by_seed = [sum(int(row["passed"]) for row in own if row["seed"] == seed) for seed in seeds]
        with_muon = f"{sum(muon)} of {len(muon)}" if muon else "-"
        lines.append([method, len(own), *totals, " / ".join(map(str, by_seed)), with_muon])
    headings = ["method", "runs", "finite", "feasible", "passed", "passed, by seed", "passed with Muon"]
    return markdown(headings, lines)


def losses(rows: list[Row]) -> str:
    """The settings where some peer passes on more seeds than we do."""
    passes, lines = count_passes(rows), []
    for task, column in itertools.product(grid.GRIDS["digits"], COLUMNS):
        counts = {method: passes[(method, task, *column)] for method in METHODS}
        if winners := [f"{peer} {counts[peer]}" for peer in PEERS if counts[peer] > counts[OURS]]:
            key = (OURS, task, *column)
            own = [row for row in rows if (row["method"], row["task"], row["optimizer"], row["rate"]) == key]
            scores = ", ".join(f"{float(row['score']):.3f}" for row in own)
            lines.append([task, *column, counts[OURS], scores, ", ".join(winners)])
    results = ["seeds that we pass", "our three scores", "seeds that others pass"]
    return markdown(["task", "optimizer", "rate", *results], lines)


def _label_columns(ax: Axes) -> None:
    for boundary in range(len(grid.RATES), len(COLUMNS), len(grid.RATES)):
        ax.axvline(boundary - 0.5, color="#d62728")
    middle = str(grid.RATES[len(grid.RATES) // 2])
    labels = [f"{rate}\n{optimizer}" if rate == middle else rate for optimizer, rate in COLUMNS]
    ax.set_xticks(range(len(COLUMNS)), labels, fontsize=8)
    ax.figure.supxlabel("learning rate and optimizer", fontsize=10)


def pass_map(rows: list[Row]) -> Figure:
    passes, seeds, tasks = count_passes(rows), len({row["seed"] for row in rows}), grid.GRIDS["digits"]
    figure = Figure(figsize=(9, 9.5), layout="constrained")
    for ax, method in zip(figure.subplots(len(METHODS), sharex=True), METHODS):
        counts = [[passes[(method, task, *column)] for column in COLUMNS] for task in tasks]
        image = ax.imshow(counts, "Blues", vmin=0, vmax=seeds, aspect="auto")
        runs = sum(row["method"] == method for row in rows)
        note = " (it takes no Muon)" if method == WITHOUT_MUON else ""
        ax.set_title(f"{method}: {sum(map(sum, counts))} of {runs} runs pass{note}", fontsize=10)
        ax.set_yticks(range(len(tasks)), tasks, fontsize=8)
        _label_columns(ax)
    figure.colorbar(image, ax=figure.axes, ticks=range(seeds + 1), label="seeds that pass", shrink=0.3)
    return figure


def accuracies(rows: list[Row]) -> Accuracies:
    """By method, task, optimizer and rate, the mean over the seeds. A run that is not feasible voids it."""
    scores = collections.defaultdict(list)
    for row in rows:
        score = float(row["score"]) if row["feasible"] == "1" else np.nan
        scores[row["method"], row["task"], row["optimizer"], row["rate"]].append(score)
    return {key: float(np.mean(values)) for key, values in scores.items() if np.isfinite(values).all()}


def near_best(means: Accuracies, rivals: slice) -> set[tuple[str, ...]]:
    """The keys within a point of the best of all those that agree with them in the `rivals` part."""
    best = {key[rivals]: means[key] for key in sorted(means, key=means.__getitem__)}
    return {key for key, mean in means.items() if round(best[key[rivals]] - mean, 6) <= POINT}


SAME_TASK, SAME_SETTING = slice(1, 2), slice(1, None)


def ranking(rows: list[Row]) -> str:
    means = accuracies([row for row in rows if row["optimizer"] != "muon"])
    with_muon = accuracies([row for row in rows if row["optimizer"] == "muon"])
    groups, tasks = (
        [means, near_best(means, SAME_TASK), near_best(means, SAME_SETTING)],
        grid.GRIDS["fashion"],
    )

    def best(means: Accuracies, *key: str) -> str:
        own = [mean for setting, mean in means.items() if setting[:2] == key]
        return f"{100 * max(own):.1f}" if own else "-"

    lines = [
        [
            method,
            *(f"{best(means, method, task)} ({best(with_muon, method, task)})" for task in tasks),
            *(sum(key[0] == method for key in group) for group in groups),
        ]
        for method in METHODS
    ]
    counted = ["feasible", "near the network's best", "near the setting's best"]
    return markdown(["method", *(f"best score, {task} (Muon's)" for task in tasks), *counted], lines)


def accuracy_map(rows: list[Row]) -> Figure:
    means, tasks = accuracies(rows), grid.GRIDS["fashion"]
    near = near_best(means, SAME_TASK)
    figure = Figure(figsize=(11, 5), layout="constrained")
    key = f"Bold: within a point of the best. Dash: not feasible, or not run ({WITHOUT_MUON} takes no Muon)"
    figure.suptitle(f"Test accuracy in percent. {key}", size=10)
    for ax, task in zip(figure.subplots(len(tasks), sharex=True), tasks):
        keys = [[(method, task, *column) for column in COLUMNS] for method in METHODS]
        percent = np.array([[100 * means.get(key, np.nan) for key in line] for line in keys])
        top = np.nanmax(percent)
        ax.imshow(percent, "Blues", vmin=top - 10, vmax=top, aspect="auto")
        for (y, x), value in np.ndenumerate(percent):
            style = {"weight": "bold" if keys[y][x] in near else None, "c": "w" if value > top - 4 else "k"}
            ax.text(
                x, y, "-" if np.isnan(value) else f"{value:.1f}", ha="center", va="center", size=8, **style
            )
        ax.set_title(task, fontsize=10)
        ax.set_yticks(range(len(METHODS)), METHODS, fontsize=8)
        _label_columns(ax)
    return figure


REPORTS = {"digits": ([summary, losses], pass_map), "fashion": ([ranking], accuracy_map)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="benchmark-output", help="the folder to write to")
    parser.add_argument("--grids", nargs="+", choices=grid.GRIDS, default=grid.GRIDS)
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=METHODS, help="others keep their rows"
    )
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--processes", type=int, help="by default, one for each core")
    parser.add_argument("--resume", action="store_true", help="skip the runs that the folder already has")
    parser.add_argument("--report-only", action="store_true", help="read the folder instead of training")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    for name in options.grids:
        path, (tables, draw) = options.output / f"{FILES[name]}.csv", REPORTS[name]
        for method in () if options.report_only else options.methods:
            measure(path, method, grid.settings(grid.GRIDS[name], options.seeds), options)
        rows = read(path)
        print(*(table(rows) for table in tables), sep="\n\n", end="\n\n")
        draw(rows).savefig(path.with_suffix(".png"), dpi=110)
