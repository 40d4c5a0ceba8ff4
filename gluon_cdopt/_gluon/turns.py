"""Threads take turns, so that none of them reads a weight in the middle of another's step.

A step leaves a weight off its manifold for a moment, and mends it in NumPy, where MXNet's engine cannot
order it. So a step waits until no other thread has a `Hold` on its weights, and a new hold waits for the
step. A hold need only last until its operators are queued: the engine runs them before a later write.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator

from mxnet.gluon import Parameter

# New readers queue behind a waiting step, or a busy server would never let it run. They give up after
# this many seconds, since the reader that the step waits for may itself be waiting for one of them.
PATIENCE = 1.0


@dataclasses.dataclass(eq=False)
class _Step:
    params: frozenset[Parameter]
    thread: int
    is_running: bool = False


_lock = threading.RLock()
_changed = threading.Condition(_lock)
_holds: set[Hold] = set()
_steps: set[_Step] = set()


class Hold:
    """The weights that one forward pass, or one save, is reading."""

    __slots__ = ("params", "thread")

    def __init__(self) -> None:
        self.params: set[Parameter] = set()
        self.thread = threading.get_ident()

    def add(self, param: Parameter) -> None:
        with _lock:
            if _steps:
                self._wait_for_steps_of(param)
            _holds.add(self)
            self.params.add(param)

    def release(self) -> None:
        if self not in _holds:
            return
        with _lock:
            _holds.discard(self)
            if _steps:
                _changed.notify_all()

    def _wait_for_steps_of(self, param: Parameter) -> None:
        def steps() -> list[_Step]:
            return [step for step in _steps if step.thread != self.thread and param in step.params]

        is_reading_already = any(hold.thread == self.thread for hold in _holds)
        if not is_reading_already:
            _changed.wait_for(lambda: not steps(), PATIENCE)
        _changed.wait_for(lambda: not any(step.is_running for step in steps()))


@contextlib.contextmanager
def holding(*params: Parameter) -> Iterator[None]:
    """Keep other threads from stepping `params`."""
    hold = Hold()
    try:
        for param in params:
            hold.add(param)
        yield
    finally:
        hold.release()


@contextlib.contextmanager
def stepping(params: Iterable[Parameter]) -> Iterator[None]:
    """Keep other threads from using `params`."""
    step = _Step(frozenset(params), threading.get_ident())
    try:
        with _lock:
            _steps.add(step)
            for hold in _holds:
                if hold.thread == step.thread:  # A forward pass may train its own child.
                    hold.params -= step.params
                    _changed.notify_all()
            while not _can_run(step):
                _changed.wait()
            step.is_running = True
        yield
    finally:
        with _lock:
            _steps.discard(step)
            _changed.notify_all()


def _can_run(step: _Step) -> bool:
    is_read = any(hold.params & step.params for hold in _holds)
    is_stepped = any(other.is_running and other.params & step.params for other in _steps)
    return not (is_read or is_stepped)
