"""Computations that need values on the host, run side by side so that they share their blocking reads.

A *task* is a generator. It yields a list of arrays, is sent their NumPy values, and returns its result.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Generator, Iterable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

Task = Generator[list[NDArray], list[np.ndarray], Any]


def read(arrays: list[NDArray]) -> list[np.ndarray]:
    """The values of legacy float arrays on one context, for the price of one wait."""
    if len(arrays) < 2:
        return [array.asnumpy() for array in arrays]
    shapes, dtypes = [array.shape for array in arrays], [array.dtype for array in arrays]
    widest, columns = np.result_type(*set(dtypes)), []
    for array, shape, dtype in zip(arrays, shapes, dtypes):
        wide = array if dtype == widest else array.astype(widest)
        columns.append(wide if len(shape) == 1 else wide.reshape((-1,)))
    joined = mx.nd.concat(*columns, dim=0).asnumpy()
    parts = np.split(joined, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [
        part.reshape(shape).astype(dtype, copy=False) for part, shape, dtype in zip(parts, shapes, dtypes)
    ]


def as_task(result: Any) -> Task:
    """A task from what a method returned, whether or not it is a generator."""
    return (yield from result) if inspect.isgenerator(result) else result


def provided(check: Callable[[np.ndarray], bool], array: NDArray, task: Task) -> Task:
    """`task`'s result if `check` passes on `array`, otherwise None. `array` joins the task's first read."""
    try:
        wanted = next(task)
    except StopIteration as finished:
        return finished.value if check((yield [array])[0]) else None
    first, *values = yield [array, *wanted]
    if not check(first):
        return None
    try:
        while True:
            values = yield task.send(values)
    except StopIteration as finished:
        return finished.value


def run(tasks: Iterable[Task]) -> list[Any]:
    """Each task's result, with as many reads as the longest of them makes."""
    running = dict(enumerate(tasks))
    results: list[Any] = [None] * len(running)
    answers: dict[int, Any] = dict.fromkeys(running)
    while answers:
        wanted = {}
        for index, values in answers.items():
            try:
                wanted[index] = running[index].send(values)
            except StopIteration as finished:
                results[index] = finished.value
        pending = iter(read([array for arrays in wanted.values() for array in arrays]))
        answers = {index: [next(pending) for _ in arrays] for index, arrays in wanted.items()}
    return results
