"""When a weight is projected. Writing never projects it, and looking never does. Using it does.

MXNet counts the writes to each array. A use compares those counts with the ones from the weight's last
check, so an untouched weight costs no pass over its values.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from ..._arrays import legacy
from ..._host import on_host
from ..._write_count import write_count
from ...constraint import relative_distance
from ...errors import InfeasibleWeightError

DEFAULT_TOLERANCE = 1e-3
# A loaded weight is far if projecting would move it by more than these shares of its norm. The raw
# weight gets more room, since releases before 0.3.0 let it drift by up to about 3%.
MAX_RAW_MOVE = 0.05
MAX_EFFECTIVE_MOVE = 0.01

# Threads may share a weight's first use.
_projecting = threading.RLock()


class Upkeep:
    """What is known about one parameter's values."""

    def __init__(self) -> None:
        # The write count of each context's copy, when all were last within tolerance.
        self.checked_counts: list[int] | None = None
        # If the weight was loaded far off its manifold, and the user has not accepted that: what to raise.
        self.refusal: InfeasibleWeightError | None = None


def use(param: Any) -> None:
    """Bring a weight that was written since its last check within tolerance, and store the result."""
    if not param.is_kept_feasible:
        return
    require_accepted(param)
    if _is_checked(param):
        return
    with _projecting, mx.autograd.pause():
        # Counts from before the check cannot hide a write that another thread makes during it.
        counts = _write_counts(param)
        copies = legacy(param._data)
        points = [project_if_needed(param, copy) for copy in copies]
        for index, (copy, point) in enumerate(zip(copies, points)):
            if point is not copy:
                make_writable(copy)
                counts[index] = write_count(copy) + 1  # The next line is one write.
                point.copyto(copy)
        param.upkeep.checked_counts = counts


def preview(param: Any, weight: NDArray) -> NDArray:
    """What a use would make of `weight`, a copy of `param`. An unusable one is returned as it is."""
    if not param.is_kept_feasible or param.upkeep.refusal is not None or _is_checked(param):
        return weight
    try:
        return project_if_needed(param, weight)
    except InfeasibleWeightError:
        return weight


def mark_checked(param: Any) -> None:
    """Note that every copy is within tolerance, just after a write of our own."""
    param.upkeep.checked_counts = _write_counts(param)


def require_accepted(param: Any) -> None:
    refusal = param.upkeep.refusal
    if refusal is not None and param.is_kept_feasible:
        raise InfeasibleWeightError(f"{param.name} {refusal}", refusal.violation)


def judge_loaded(param: Any) -> None:
    """Refuse a weight that was just loaded far off its manifold. Any other counts as written."""
    param.upkeep = Upkeep()
    if not param.is_constrained:
        return
    counts = _write_counts(param)
    weight, constraint = legacy(param._data[0]), param.constraint
    with mx.autograd.pause():
        try:
            point = constraint.project_if_needed(weight, _tolerance(param))
        except InfeasibleWeightError as error:
            message = (
                f"was loaded with values that cannot be used: {error}. Load another checkpoint"
                f"{constraint.layout_note(param.shape)}"
            )
            param.upkeep.refusal = InfeasibleWeightError(message, error.violation)
            return
        if point is weight:
            param.upkeep.checked_counts = counts
            return
        raw_move = relative_distance(point, weight)
        effective_move = relative_distance(constraint.A(weight), constraint.A(point))
    if raw_move <= MAX_RAW_MOVE and effective_move <= MAX_EFFECTIVE_MOVE:
        return
    message = (
        f"was loaded far off {constraint!r}: projecting would move its raw weight by {raw_move:.3g} of its "
        f"norm, and its effective weight by {effective_move:.3g}. Nothing was changed. If it was trained "
        "without the constraint, load it into plain layers, or accept the move with "
        "gluon_cdopt.project(net) and train on. If it was trained with the penalty, restore=False serves "
        "it as it was"
    )
    param.upkeep.refusal = InfeasibleWeightError(message, constraint.violation(weight))


def project_if_needed(param: Any, values: NDArray) -> NDArray:
    """`values` itself if it is within the tolerance of `param`; otherwise restored, or if far projected."""
    remedy = ". Give it values that have a projection, or set restore=False"
    with naming_errors(param, remedy), mx.autograd.pause():
        return param.constraint.project_if_needed(values, _tolerance(param))


def make_writable(array: NDArray) -> None:
    """Inference can leave a convolution's kernel in a format of MKLDNN's, to which a write fails."""
    if array.ndim > 2:
        on_host([array])


@contextlib.contextmanager
def naming_errors(param: Any, remedy: str = "") -> Iterator[None]:
    """Add the parameter's name to an `InfeasibleWeightError` from its manifold."""
    try:
        yield
    except InfeasibleWeightError as error:
        message = f"{param.name}: {error}{remedy}{param.declared.layout_note(param.shape)}"
        raise InfeasibleWeightError(message, error.violation) from None


def _write_counts(param: Any) -> list[int]:
    return list(map(write_count, param._data))


def _is_checked(param: Any) -> bool:
    for ctx in param._ctx_list:
        if ctx.device_type == "cpu_shared":  # Another process's writes are not counted here.
            return False
    return param.upkeep.checked_counts == _write_counts(param)


def _tolerance(param: Any) -> float:
    return getattr(param._trainer, "_tolerance", DEFAULT_TOLERANCE)
