"""Timing workloads side by side: each in its own process, taking turns on the same cores."""

from __future__ import annotations

import contextlib
import gc
import importlib
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

ROUNDS = 5
# A contestant whose first step takes this long needs no second one to warm up.
LONG_STEP_SECONDS = 1
# A contestant that has been timed for this long sits out the remaining rounds.
ENOUGH_SECONDS = 3
# These workloads fork from one process that has imported them. MXNet cannot: a fork turns its threads off.
FORKED_MODULE = "speed.peers"


class Workload(NamedTuple):
    """`step` returns only when its work is done. `violation` is the effective weight's ``||C||_F``."""

    step: Callable[[], None]
    violation: Callable[[], float | None] = lambda: None


class Entry(NamedTuple):
    """A function in `benchmarks.<module>` that builds a `Workload`, and its arguments."""

    module: str
    builder: str
    arguments: Mapping[str, Any]
    checkout: Path | None = None  # Where to import gluon_cdopt from, if not from here.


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
    """For the processes spawned from now on. Forked ones keep the count that the first of them had."""
    os.environ.update(
        dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(count))
    )


def _serve(entry: Entry, threads: int, pipe: Connection) -> None:
    if entry.checkout:
        sys.path.insert(0, str(entry.checkout))
    module = importlib.import_module(f"benchmarks.{entry.module}")
    empty = megabytes()
    workload = getattr(module, entry.builder)(**entry.arguments)
    gc.collect()
    built = megabytes()
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    workload.step()
    if time.perf_counter() - start < LONG_STEP_SECONDS:
        workload.step()
    # Pinning keeps MXNet's engine thread from using a core that the peers do not get.
    cores = sorted(os.sched_getaffinity(0))[:threads]
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores)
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


def _start(entry: Entry, threads: int) -> tuple[BaseProcess, Connection]:
    multiprocessing.set_forkserver_preload([f"benchmarks.{FORKED_MODULE}"])
    context = multiprocessing.get_context("forkserver" if entry.module == FORKED_MODULE else "spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=_serve, args=(entry, threads, theirs))
    worker.start()
    theirs.close()
    return worker, ours


def _measurement(rounds: list[tuple[float, int]], pipe: Connection) -> Measurement:
    durations, counts = zip(*rounds)
    mean = sum(durations) / sum(counts)
    spread = statistics.stdev(d / n for d, n in rounds) / mean if len(rounds) > 1 else math.nan
    return Measurement(1e3 * mean, spread, sum(counts), *pipe.recv())


def compare(
    entries: Mapping[str, Entry],
    threads: int,
    time_limit: float,
    seconds_per_round: float,
    rounds: int = ROUNDS,
) -> dict[str, Measurement | None]:
    """All build and warm up at once, then take turns. One not warm in `time_limit` seconds gets None."""
    use_threads(threads)
    workers, pipes = {}, {}
    with contextlib.ExitStack() as cleanup:
        for label, entry in entries.items():
            workers[label], pipes[label] = _start(entry, threads)
            cleanup.callback(workers[label].kill)
        timings: dict[str, list[tuple[float, int]]] = {}
        deadline = time.perf_counter() + time_limit
        for label, pipe in pipes.items():
            if pipe.poll(max(0, deadline - time.perf_counter())):
                pipe.recv()
                timings[label] = []
            else:
                workers[label].kill()
        for _ in range(rounds):
            for label, own in timings.items():
                if sum(seconds for seconds, _ in own) < ENOUGH_SECONDS:
                    own.append(_ask(pipes[label], seconds_per_round))
        for label in timings:
            pipes[label].send(0)
        return {k: _measurement(timings[k], pipes[k]) if k in timings else None for k in entries}


def in_new_process(function: Callable[..., Any], *arguments: Any, threads: int = 1) -> Any:
    """What `function` returns in a fresh interpreter, which may start processes of its own."""
    use_threads(threads)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
