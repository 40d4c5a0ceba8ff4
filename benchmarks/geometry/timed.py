"""A training step as a workload. Each process imports only the library that it times."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from benchmarks.geometry import task
from benchmarks.harness import Workload


def builder(name: str) -> Callable[..., task.Learner]:
    """The function of this package with a name such as ``ours.matrix_network``."""
    module, function = name.split(".")
    return getattr(importlib.import_module(f"benchmarks.geometry.{module}"), function)


def _stepping(name: str, batch: task.Labelled, *arguments: Any) -> Workload:
    learner = builder(name)(*arguments, seed=0)
    return Workload(lambda: learner.step(*batch))


def matrices(name: str, size: tuple[int, int, int], with_reeig: bool) -> Workload:
    batch, side, units = size
    return _stepping(name, task.random_matrices(batch, side), side, units, with_reeig)


def ball(name: str, size: tuple[int, int, int]) -> Workload:
    _, width, classes = size
    workload = _stepping(name, task.random_points(*size), width, classes, task.SUBTREE_RATES[0])
    for _ in range(10):  # geoopt's operations are compiled during their first few calls.
        workload.step()
    return workload
