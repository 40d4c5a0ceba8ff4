"""Timing workloads side by side: each in its own process, taking turns on the same cores."""

from __future__ import annotations

import contextlib
import gc
import importlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

ROUNDS = 5
WARM_UP_STEPS = 2


class Workload(NamedTuple):
    """`step` returns only when its work is done. `violation` is the effective weight's ``||C||_F``."""

    step: Callable[[], None]
    violation: Callable[[], float | None] = lambda: None


class Entry(NamedTuple):
    """A function in `benchmarks.<module>` that builds a `Workload`, and its arguments."""

    module: str
    builder: str
    arguments: Mapping[str, Any]


class Measurement(NamedTuple):
    milliseconds: float  # The mean over all steps.
    spread: float  # The standard deviation of the rounds' means, as a fraction of the mean.
    steps: int
    peak_megabytes: float  # While stepping, above the process before it built the model.
    working_megabytes: float  # While stepping, above the built model.
    violation: float | None


def megabytes(field: str = "VmRSS") -> float:
    """Resident memory, or with "VmHWM" its peak, which unlike getrusage's can be reset."""
    fields = Path("/proc/self/status").read_text().split()
    return int(fields[fields.index(f"{field}:") + 1]) * 1024 / 1e6


def use_threads(count: int) -> None:
    """For the processes started from now on."""
    os.environ.update(
        dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(count))
    )


def _serve(entry: Entry, threads: int, pipe: Connection) -> None:
    # Pinning keeps MXNet's engine thread from using a core that the peers do not get.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    module = importlib.import_module(f"benchmarks.{entry.module}")
    pipe.send("imported")
    pipe.recv()
    empty = megabytes()
    workload = getattr(module, entry.builder)(**entry.arguments)
    gc.collect()
    built = megabytes()
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(WARM_UP_STEPS):
        workload.step()
    pipe.send("warm")
    while seconds := pipe.recv():
        start, steps = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            workload.step()
            steps += 1
        pipe.send((time.perf_counter() - start, steps))
    peak = megabytes("VmHWM")
    pipe.send((peak - empty, peak - built, workload.violation()))


def _ask(pipe: Connection, seconds: float) -> Any:
    pipe.send(seconds)
    return pipe.recv()


def compare(
    entries: Mapping[str, Entry], threads: int, time_limit: float, seconds_per_round: float
) -> dict[str, Measurement | None]:
    """Measure each entry; None for one that does not build and warm up within `time_limit` seconds."""
    use_threads(threads)
    spawn, pipes, workers = multiprocessing.get_context("spawn"), {}, {}
    with contextlib.ExitStack() as cleanup:
        for label, entry in entries.items():
            pipes[label], theirs = spawn.Pipe()
            workers[label] = spawn.Process(target=_serve, args=(entry, threads, theirs))
            workers[label].start()
            cleanup.callback(workers[label].kill)
            theirs.close()
        for pipe in pipes.values():
            pipe.recv()
        for label in entries:
            pipes[label].send("build")
            if pipes[label].poll(time_limit):
                pipes[label].recv()
            else:
                workers[label].kill()
                del pipes[label]
        rounds = [
            {label: _ask(pipe, seconds_per_round) for label, pipe in pipes.items()} for _ in range(ROUNDS)
        ]
        results: dict[str, Measurement | None] = dict.fromkeys(entries)
        for label, pipe in pipes.items():
            durations, counts = zip(*(timings[label] for timings in rounds))
            mean = sum(durations) / sum(counts)
            spread = statistics.stdev(d / n for d, n in zip(durations, counts)) / mean
            results[label] = Measurement(1e3 * mean, spread, sum(counts), *_ask(pipe, 0))
        return results
