"""Time and memory of a training step: LowRank and Rotation, a side path by hand, and tuning all weights."""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks.adapters.task import METHODS, STACKS
from benchmarks.harness import Entry, compare
from benchmarks.tables import Row, markdown, update

from tqdm import tqdm


def _entry(stack: str, method: str, checkout: Path | None) -> Entry:
    """Release 0.3.0 always mapped the weight. Without a checkout of it, this code is made to do the same."""
    arguments = {"stack_name": stack, "method": method}
    if not method.endswith("on the weight"):
        return Entry("adapters.ours", "training", arguments)
    return Entry("adapters.ours", "training", {**arguments, "without_side_paths": checkout is None}, checkout)


def measure(stack: str, methods: list[str], seconds: float, checkout: Path | None) -> list[Row]:
    entries = {method: _entry(stack, method, checkout) for method in methods}
    rows = []
    for method, result in compare(entries, threads=1, time_limit=300, seconds_per_round=seconds).items():
        if result is None:
            raise TimeoutError(f"{method} did not finish its first steps on {stack}")
        rows.append(
            {
                "layers": stack,
                "method": method,
                "milliseconds": f"{result.milliseconds:.2f}",
                "spread": f"{result.spread:.3f}",
                "megabytes": f"{result.peak_megabytes:.0f}",
            }
        )
    return rows


def report(rows: list[Row], methods: list[str]) -> str:
    cells: dict[str, list[str]] = {}
    for row in rows:
        cells.setdefault(row["layers"], []).append(
            f"{float(row['milliseconds']):.1f} ms, {row['megabytes']} MB"
        )
    return markdown(["layers", *methods], [[stack, *own] for stack, own in cells.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="benchmark-output", help="the folder to write to")
    parser.add_argument("--layers", default="", help="measure only the stacks whose names contain this")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of each method's turn")
    parser.add_argument("--checkout", type=Path, help="a checkout of 0.3.0, for the methods on the weight")
    options = parser.parse_args()
    stacks = [stack for stack in STACKS if options.layers in stack]
    if not stacks:
        parser.error(f"no stack's name contains {options.layers!r}. They are: {'; '.join(STACKS)}")
    options.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for stack in tqdm(stacks):
        rows += measure(stack, options.methods, options.seconds, options.checkout)
        update(options.output / "adapters.csv", rows, ["layers", "method"])
    print(report(rows, options.methods))
