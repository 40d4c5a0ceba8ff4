"""The tables and the chart of a speed run, from its CSV file."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from benchmarks.jobs import JOBS, OURS, PLAIN
from benchmarks.tables import Row, markdown

from matplotlib.figure import Figure


def speed_ups(rows: list[Row], job: str, rivals: tuple[str, ...], threads: str) -> list[float]:
    """For each shape, the fastest rival's time over ours. A rival that timed out has no time."""
    times: dict[str, dict[str, float]] = {}
    for row in rows:
        if (row["job"], row["threads"]) == (job, threads) and row["milliseconds"]:
            times.setdefault(row["shape"], {})[row["contestant"]] = float(row["milliseconds"])
    fastest = [(min((t[r] for r in rivals if r in t), default=None), t[OURS]) for t in times.values()]
    return [theirs / ours for theirs, ours in fastest if theirs is not None]


def _comparisons(rows: list[Row]) -> Iterator[tuple[str, tuple[str, ...], float]]:
    measured = {row["job"] for row in rows}
    for job in JOBS:
        for rivals, target in job.targets.items() if job.name in measured else ():
            yield job.name, rivals, target


def _mean(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}" if ratios else "-"


def summary(rows: list[Row]) -> str:
    lines = []
    for job, rivals, target in _comparisons(rows):
        one, two = (speed_ups(rows, job, rivals, threads) for threads in "12")
        goal = f"{target:.3g}{', missed' if one and statistics.geometric_mean(one) < target else ''}"
        worst = [f"{min(ratios):.2f}" if ratios else "-" for ratios in (one, two)]
        cost = _mean([1 / ratio for ratio in speed_ups(rows, job, (PLAIN,), "1")])
        figures = [f"**{_mean(one)}** ({worst[0]})", f"{_mean(two)} ({worst[1]})", cost]
        lines.append([job, " or ".join(rivals), goal, *figures])
    header = ["job", "against", "target", "one thread (worst shape)", "two threads", f"time over {PLAIN}'s"]
    return markdown(header, lines)


def details(rows: list[Row]) -> str:
    def figures(row: Row) -> list[str]:
        if not row["milliseconds"]:
            return ["time-out", "", "", ""]
        violation = f"{float(row['violation']):.0e}" if row["violation"] else ""
        memory = f"{float(row['peak_megabytes']):.0f}"
        return [row["milliseconds"], f"{float(row['spread']):.0%}", memory, violation]

    keys = ["threads", "job", "shape", "contestant"]
    lines = [[*(row[key] for key in keys), *figures(row)] for row in rows]
    return markdown([*keys, "ms", "spread", "peak MB", "violation"], lines)


def chart(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(9, 6.2), layout="constrained")
    ax = figure.subplots()
    labels = []
    for y, (job, rivals, target) in enumerate(_comparisons(rows)):
        labels.append(f"{job}, against {' or '.join(rivals)}")
        if ratios := speed_ups(rows, job, rivals, "1"):
            mean = statistics.geometric_mean(ratios)
            ax.barh(y, mean - 1, left=1, color="#9ecae1", label="geometric mean")
            ax.plot(ratios, [y] * len(ratios), ".", color="#08306b", label="one shape")
        ax.plot(target, y, "|", color="#d62728", markersize=16, markeredgewidth=2, label="target")
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlabel="their time over ours, on one thread (right of 1, we are faster)")
    ax.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5", "1", "2", "5", "10", "20", "50"])
    ax.set_yticks(range(len(labels)), labels)
    ax.invert_yaxis()
    legend = dict(zip(*reversed(ax.get_legend_handles_labels())))
    ax.legend(legend.values(), legend.keys(), loc="lower right")
    return figure
