"""Time every job beside its peers, on one thread and then two, and report the ratios."""

from __future__ import annotations

import argparse
import csv
import re
from pathlib import Path

from benchmarks import speed_report, tables
from benchmarks.harness import Measurement, compare
from benchmarks.jobs import JOBS

from tqdm import tqdm


def measure(path: Path, pattern: str, thread_counts: list[int], time_limit: float) -> None:
    jobs = [job for job in JOBS if re.search(pattern, job.name)]
    cases = [(threads, job, shape) for threads in thread_counts for job in jobs for shape in job.shapes]
    with path.open("w", newline="", buffering=1) as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["threads", "job", "shape", "contestant", *Measurement._fields])
        for threads, job, shape in tqdm(cases, unit="case"):
            results = compare(job.entries_for(shape), threads, time_limit, job.seconds_per_round)
            for contestant, result in results.items():
                figures = ["" if value is None else f"{value:.4g}" for value in result or ()]
                table.writerow([threads, job.name, "x".join(map(str, shape)), contestant, *figures])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="benchmark-output", help="the folder to write to")
    parser.add_argument("--jobs", default="", help="a regular expression for the jobs' names")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--time-limit", type=float, default=30, help="seconds to build and take two steps")
    parser.add_argument("--report-only", action="store_true", help="read speed.csv instead of measuring")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "speed.csv"
    if not options.report_only:
        measure(path, options.jobs, options.threads, options.time_limit)
    rows = tables.read(path)
    print(speed_report.details(rows), speed_report.summary(rows), sep="\n\n")
    speed_report.chart(rows).savefig(options.output / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
