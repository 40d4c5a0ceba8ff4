"""The tables and the chart of a speed run, from its CSV file."""

from __future__ import annotations

import statistics

from benchmarks.speed.task import CASE_COLUMNS, JOBS, OURS, PLAIN
from benchmarks.tables import Row, markdown

from matplotlib.axes import Axes
from matplotlib.figure import Figure

THREADS = {"1": "one thread", "2": "two threads"}
COLORS = {"1": "#08519c", "2": "#e6550d"}
# For each line of a table or chart, and each count of threads, one ratio a shape.
Ratios = dict[str, dict[str, list[float]]]


def _ratios(rows: list[Row], job: str, above: str, below: str) -> dict[str, list[float]]:
    """One contestant's time over another's, on the shapes where both have a time."""
    times: dict[tuple[str, str], dict[str, float]] = {}
    for row in rows:
        if row["job"] == job and row["milliseconds"]:
            case = times.setdefault((row["threads"], row["shape"]), {})
            case[row["contestant"]] = float(row["milliseconds"])
    ratios: dict[str, list[float]] = {}
    for (threads, _), case in times.items():
        if above in case and below in case:
            ratios.setdefault(threads, []).append(case[above] / case[below])
    return ratios


def _comparisons(rows: list[Row]) -> dict[str, Ratios]:
    peers = [(job.name, peer) for job in JOBS for peer in job.entries if peer not in (OURS, PLAIN)]
    leads = {f"{job}: {peer}": _ratios(rows, job, peer, OURS) for job, peer in peers}
    costs = {job.name: _ratios(rows, job.name, OURS, PLAIN) for job in JOBS}
    titled = {"a peer's time over ours": leads, f"our time over {PLAIN}'s": costs}
    return {title: {label: r for label, r in lines.items() if r} for title, lines in titled.items()}


def _mean_and_range(ratios: list[float]) -> str:
    if not ratios:
        return "-"
    extremes = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.geometric_mean(ratios):.2f}{extremes}"


def summary(rows: list[Row]) -> str:
    """Geometric means over the shapes, each with its range."""
    return "\n\n".join(
        markdown(
            [title, *THREADS.values()],
            [[label, *(_mean_and_range(r.get(t, [])) for t in THREADS)] for label, r in lines.items()],
        )
        for title, lines in _comparisons(rows).items()
    )


def details(rows: list[Row]) -> str:
    def figures(row: Row) -> list[str]:
        if not row["milliseconds"]:
            return ["time-out", "", "", ""]
        violation = f"{float(row['violation']):.0e}" if row["violation"] else ""
        memory = f"{float(row['peak_megabytes']):.0f}"
        return [row["milliseconds"], f"{float(row['spread']):.0%}", memory, violation]

    lines = [[*(row[key] for key in CASE_COLUMNS), *figures(row)] for row in rows]
    return markdown([*CASE_COLUMNS, "ms", "spread", "peak MB", "violation"], lines)


def _draw_ranges(ax: Axes, lines: Ratios) -> None:
    for y, by_threads in enumerate(lines.values()):
        for (threads, name), offset in zip(THREADS.items(), (-0.17, 0.17)):
            ratios = sorted(by_threads.get(threads, []))
            label = f"{name}, a dot for each shape" if y == 0 else None
            ax.plot(ratios, [y + offset] * len(ratios), ".-", color=COLORS[threads], linewidth=1, label=label)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    ticks = [tick for tick in (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200) if low <= tick <= high]
    ax.set_xticks(ticks, map(str, ticks))
    ax.set_xticks([], minor=True)
    ax.set_yticks(range(len(lines)), lines, fontsize=9)
    ax.set_ylim(len(lines) - 0.4, -0.6)
    ax.grid(alpha=0.25)


def chart(rows: list[Row]) -> Figure:
    panels = {title: lines for title, lines in _comparisons(rows).items() if lines}
    heights = [len(lines) + 1 for lines in panels.values()]
    figure = Figure(figsize=(9, 1.2 + 0.24 * sum(heights)), layout="constrained")
    axes = figure.subplots(len(panels), squeeze=False, gridspec_kw={"height_ratios": heights})[:, 0]
    for ax, (title, lines) in zip(axes, panels.items()):
        _draw_ranges(ax, lines)
        ax.set_xlabel(title)
    axes[0].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncol=2, frameon=False, fontsize=9)
    return figure
