"""Time every job beside its peers, on one thread and then two, and report the ratios."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from benchmarks import tables
from benchmarks.harness import Measurement, compare, in_new_process
from benchmarks.speed import report
from benchmarks.speed.task import CASE_COLUMNS, JOBS

from tqdm import tqdm


def measure(path: Path, pattern: str, threads: int, time_limit: float, baseline: Path | None) -> None:
    cases = [(job, shape) for job in JOBS if re.search(pattern, job.name) for shape in job.shapes]
    for job, shape in tqdm(cases, f"{threads} thread(s)", unit="case"):
        results = compare(
            job.entries_for(shape, baseline), threads, time_limit, job.seconds_per_round, job.rounds
        )
        rows = []
        for contestant, result in results.items():
            case = str(threads), job.name, "x".join(map(str, shape)), contestant
            values = result or [None] * len(Measurement._fields)
            figures = ["" if value is None else f"{value:.4g}" for value in values]
            rows.append(dict(zip([*CASE_COLUMNS, *Measurement._fields], [*case, *figures])))
        tables.update(path, rows, CASE_COLUMNS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="benchmark-output", help="the folder to write to")
    parser.add_argument("--jobs", default="", help="a regular expression; other jobs keep their rows")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--time-limit", type=float, default=120, help="seconds to build and warm up")
    parser.add_argument(
        "--baseline", type=Path, help="another checkout of gluon_cdopt, to time beside this one"
    )
    parser.add_argument("--report-only", action="store_true", help="read speed.csv instead of measuring")
    options = parser.parse_args()
    if not any(re.search(options.jobs, job.name) for job in JOBS):
        parser.error(f"--jobs matches none of: {'; '.join(job.name for job in JOBS)}")
    if options.baseline and not (options.baseline / "gluon_cdopt").is_dir():
        parser.error(f"--baseline {options.baseline} holds no gluon_cdopt folder")
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "speed.csv"
    for threads in () if options.report_only else options.threads:
        in_new_process(
            measure, path, options.jobs, threads, options.time_limit, options.baseline, threads=threads
        )
    rows = tables.read(path)
    print(report.details(rows), report.summary(rows), report.headline(rows), sep="\n\n")
    report.chart(rows).savefig(options.output / "speed.png", dpi=110)
