"""When a constrained weight must be checked, and what follows.

Python cannot see a write to an array. So a weight whose array has been handed out is checked before
its next use, and again around each recorded pass that no trainer's step vouches for.
"""

from __future__ import annotations

import contextlib
import threading
import zlib
from collections.abc import Iterator
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from .._arrays import legacy
from .._host import on_host
from ..constraint import NEAR
from ..errors import InfeasibleWeightError

DEFAULT_TOLERANCE = 1e-3
# Threads may share a weight's first use.
_restoring = threading.RLock()


@contextlib.contextmanager
def naming(param: Any, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except InfeasibleWeightError as error:
        message = f"{param.name}: {error}{remedy}{param.declared.layout_note(param.shape)}"
        raise InfeasibleWeightError(message, error.violation) from None


def restored(param: Any, values: NDArray) -> NDArray:
    """`values` itself if it is within the tolerance of `param`, and otherwise its projection."""
    tolerance = getattr(param._trainer, "_tolerance", DEFAULT_TOLERANCE)
    with naming(param, ". Give it values that have a projection, with set_data, or set restore=False"):
        return param.constraint.restored(values, tolerance)


def _fingerprint(param: Any) -> list[int]:
    return [zlib.crc32(data.asnumpy()) for data in param._data]


class Upkeep:
    """What may have happened to one parameter's values. It is told of each event that bears on that."""

    def __init__(self) -> None:
        # Someone outside may hold an array of it.
        self.is_exposed = False
        # It may have changed, and must be checked before any use.
        self.is_suspect = False
        # A recorded pass has read it since its last step, so an update by hand may follow.
        self.is_recorded = False
        # A trainer's step left it feasible, and it has not been handed out since.
        self.is_stepped = False
        # While it is served as it was loaded: its fingerprint, and whether it was found near enough.
        self.as_loaded: list[int] | None = None
        self.is_near = False
        # The fingerprint of the values that last passed a check, which a loop by hand asks for thrice a step.
        self.passed: list[int] | None = None

    def loaded(self, param: Any) -> None:
        self.as_loaded, self.is_near, self.is_suspect = _fingerprint(param), False, True

    def assigned(self) -> None:
        self.as_loaded, self.passed, self.is_suspect = None, None, False

    def handed_out(self) -> None:
        self.is_exposed, self.is_suspect, self.is_stepped = True, True, False

    def stepped(self) -> None:
        self.is_stepped, self.is_recorded = not self.is_suspect, False

    def before_inference(self, param: Any) -> None:
        if self.is_suspect or self.is_recorded:
            self._check(param)

    def before_recording(self, param: Any, is_first_read: bool) -> None:
        trains = self.as_loaded is not None and param.grad_req != "null" and mx.autograd.is_training()
        if (
            self.is_suspect
            or trains
            or (self.is_exposed and is_first_read and not self._is_vouched_for(param))
        ):
            self._check(param, trains)
        self.is_recorded = self.is_exposed

    def before_step(self, param: Any) -> None:
        if self.is_suspect or self.as_loaded is not None:
            self._check(param, trains=param.grad_req != "null")

    def before_saving(self, param: Any) -> None:
        if self.is_suspect or self.is_exposed:
            self._check(param)

    def before_looking(self, param: Any) -> None:
        """A weight that cannot be used can still be seen, and mended."""
        if (self.is_suspect or self.is_exposed) and not self._is_as_loaded(param):
            with contextlib.suppress(InfeasibleWeightError):
                self._check(param)

    def _is_vouched_for(self, param: Any) -> bool:
        # A step clears the flag that a backward pass sets.
        return self.is_stepped and not any(data._fresh_grad for data in param._data)

    def _is_as_loaded(self, param: Any) -> bool:
        if self.as_loaded is not None and self.is_exposed and _fingerprint(param) != self.as_loaded:
            self.as_loaded = None
        return self.as_loaded is not None

    def _check(self, param: Any, trains: bool = False) -> None:
        with _restoring, mx.autograd.pause():
            self.is_suspect = True  # Until it has passed.
            copies = legacy(param._data)
            if trains or not self._is_as_loaded(param):
                if (fingerprint := _fingerprint(param)) != self.passed:
                    self.passed = _fingerprint(param) if _restore_copies(param, copies) else fingerprint
                self.as_loaded = None
            elif not self.is_near:
                _require_near(param, copies[0])
                self.is_near = True
            self.is_suspect = self.is_recorded = False


def _restore_copies(param: Any, copies: list[NDArray]) -> bool:
    """Returns whether any moved."""
    moves = [(data, point) for data in copies if (point := restored(param, data)) is not data]
    for data, point in moves:
        on_host([data])  # Inference may have left it in a layout that takes no write.
        point.copyto(data)
        param.revision += 1
    return bool(moves)


def _require_near(param: Any, values: NDArray) -> None:
    with contextlib.suppress(InfeasibleWeightError):
        if restored(param, values) is values:  # Much cheaper than the projection.
            return
    constraint = param.constraint
    with naming(param, ". It was loaded so, and was not changed. Load another checkpoint"):
        moved = constraint.settle(values)[1]
    if not moved <= NEAR:
        raise InfeasibleWeightError(
            f"{param.name} was loaded far off {constraint!r}: projecting would move its effective value by "
            f"{moved:.3g} of its norm. Nothing was changed. If it was trained without the constraint, load "
            "it into plain layers, or accept the move with gluon_cdopt.project(net) and train on. If it was "
            "trained with the penalty, restore=False serves it as it was",
            constraint.violation(values),
        )
