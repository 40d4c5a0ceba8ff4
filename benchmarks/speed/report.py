"""The tables and the chart of a speed run, from its CSV file."""

from __future__ import annotations

import re
import statistics

from benchmarks.speed.task import BASELINE, CASE_COLUMNS, EVERYDAY_SHAPES, JOBS, OURS, PLAIN, Job
from benchmarks.tables import Row, markdown

from matplotlib.axes import Axes
from matplotlib.figure import Figure

THREADS = {"1": "one thread", "2": "two threads"}
COLORS = {"1": "#08519c", "2": "#e6550d"}
FAMILIES = {
    "training an MLP of one to four layers": "everyday",
    "training one large dense layer": "Stiefel dense, (SGD|Adam)",
    "training 8 to 100 equal layers": "deep",
    "a bilinear layer, forward and backward": "(Sphere|Stiefel|Oblique) bilinear",
    "training resnet18, at 224 and 32 pixels": "resnet18",
    "inference after `freeze`": "frozen (?!bilinear)",
}
HEADLINE_COLUMNS = [
    "job",
    "speed-up over the fastest other library (higher is better)",
    "time over the same network with no constraint (lower is better)",
]
# For each line of a table or chart, and each count of threads, one ratio a shape.
Ratios = dict[str, dict[str, list[float]]]


def _times(rows: list[Row], job: str) -> dict[tuple[str, str], dict[str, float]]:
    """For each count of threads and each shape, every contestant's time."""
    times: dict[tuple[str, str], dict[str, float]] = {}
    for row in rows:
        if row["job"] == job and row["milliseconds"]:
            case = times.setdefault((row["threads"], row["shape"]), {})
            case[row["contestant"]] = float(row["milliseconds"])
    return times


def _ratios(rows: list[Row], job: str, above: list[str], below: str) -> dict[str, list[float]]:
    """The best time of those `above` over the time of the one `below`, on the shapes that have both."""
    ratios: dict[str, list[float]] = {}
    for (threads, _), case in _times(rows, job).items():
        if below in case and case.keys() & above:
            ratios.setdefault(threads, []).append(
                min(case[name] for name in case.keys() & above) / case[below]
            )
    return ratios


def _peers(job: Job) -> list[str]:
    return [name for name, entry in job.entries.items() if entry.module == "speed.peers"]


def _comparisons(rows: list[Row]) -> dict[str, Ratios]:
    leads, costs = {}, {}
    for job in JOBS:
        peers = _peers(job)
        if len(peers) > 2 or job.name.startswith("everyday"):
            leads[job.name] = _ratios(rows, job.name, peers, OURS)
        else:
            leads.update({f"{job.name}: {peer}": _ratios(rows, job.name, [peer], OURS) for peer in peers})
        for other in [name for name in job.entries if name not in (OURS, *peers)]:
            costs[job.name if other == PLAIN else f"{job.name}, over {other}"] = _ratios(
                rows, job.name, [OURS], other
            )
    titled = {
        "speed-up over the fastest other library (higher is better)": leads,
        f"time over {PLAIN}'s (lower is better)": costs,
    }
    return {title: {label: r for label, r in lines.items() if r} for title, lines in titled.items()}


def _mean_and_range(ratios: list[float]) -> str:
    if not ratios:
        return "-"
    extremes = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.geometric_mean(ratios):.2f}{extremes}"


def _table(title: str, lines: Ratios) -> str:
    """Geometric means over the shapes, each with its range."""
    cells = [[label, *(_mean_and_range(r.get(t, [])) for t in THREADS)] for label, r in lines.items() if r]
    return markdown([title, *THREADS.values()], cells) if cells else ""


def _everyday(rows: list[Row]) -> str:
    lines, names = [], (PLAIN, OURS, "geoopt", "POGO")
    for manifold, shapes in EVERYDAY_SHAPES.items():
        by_optimizer = [_times(rows, f"everyday {manifold}, {optimizer}") for optimizer in ("SGD", "Adam")]
        for batch, *widths in shapes:
            cases = [times.get(("1", "x".join(map(str, [batch, *widths]))), {}) for times in by_optimizer]
            cells = [" / ".join(f"{case[name]:.1f}" for case in cases if name in case) for name in names]
            lines.append([f"{manifold} {'-'.join(map(str, widths))}, batch {batch}", *cells])
    return markdown(["ms a step on one thread, SGD / Adam", *names], lines)


def summary(rows: list[Row]) -> str:
    """The tables of docs/performance.md and docs/results/speed.md, and with a baseline one more."""
    gains = {job.name: _ratios(rows, job.name, [BASELINE], OURS) for job in JOBS}
    titled = {**_comparisons(rows), f"speed-up over the {BASELINE} (higher is better)": gains}
    return "\n\n".join([_everyday(rows), *(_table(*item) for item in titled.items())]).strip()


def headline(rows: list[Row]) -> str:
    """The README's table: each family of jobs, with its worst shape."""
    lines = []
    for label, pattern in FAMILIES.items():
        jobs = [job for job in JOBS if re.match(pattern, job.name)]
        # An unconstrained einsum is no rival.
        leads = [_ratios(rows, job.name, [p for p in _peers(job) if p != "einsum"], OURS) for job in jobs]
        costs = [_ratios(rows, job.name, [OURS], PLAIN) for job in jobs]
        pooled = ([ratio for r in group for ratio in r.get("1", [])] for group in (leads, costs))
        lines.append([label, *map(_mean_and_range, pooled)])
    return markdown(HEADLINE_COLUMNS, lines)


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
