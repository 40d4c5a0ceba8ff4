"""A trainer's file: Gluon's pickle, then one of the parameters' names and shapes, which Gluon ignores."""

from __future__ import annotations

import pickle
import re
from typing import Any

from mxnet.gluon import Parameter

from .._checks import Shape
from .._files import write_files
from .updater import ENTRYWISE, StackingUpdater, arrays_in

# Each parameter's name and shape, in the trainer's order.
Listing = list[tuple[str, Shape]]


def save(updater: StackingUpdater, fname: Any) -> None:
    listing = _listing(list(updater.params.values()))
    write_files({fname: updater.get_states(dump_optimizer=True) + pickle.dumps(listing)})


def load(updater: StackingUpdater, fname: Any, device_id: int) -> StackingUpdater:
    """An updater for the same parameters, with the file's states and optimizer."""
    with open(fname, "rb") as file:
        try:
            content = pickle.load(file)
            saved = pickle.load(file) if file.peek() else None
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{fname} is not a whole file from save_states: {error}") from None
    states, optimizer = content if isinstance(content, tuple) else (content, updater.optimizer)
    params = list(updater.params.values())
    ours = _listing(params)
    if saved is None:
        saved = _listing_from_states(states, optimizer, ours)
    new_index = _match(saved, ours, fname)
    # The optimizer counts its updates, for schedules and bias corrections, by the device that made them.
    counts = {new_index.get(index, index): count for index, count in optimizer._index_update_count.items()}
    optimizer._index_update_count = counts
    optimizer._all_index_update_counts = {device_id: counts}
    optimizer.param_dict = dict(updater.params)
    return StackingUpdater(optimizer, {new_index[index]: state for index, state in states.items()}, params)


def _listing(params: list[Parameter]) -> Listing:
    return [(param.name, tuple(param.shape or ())) for param in params]


def _listing_from_states(states: dict[int, Any], optimizer: Any, ours: Listing) -> Listing:
    """A stock trainer's file, or one from before 0.3.0, has no listing. Its states still show some shapes."""
    surplus = max(states, default=0) + 1 - len(ours)
    listing = ours + [("more", ())] * surplus
    if type(optimizer) in ENTRYWISE:
        for index, state in states.items():
            for array in arrays_in(state):
                name, _ = listing[index]
                listing[index] = name, array.shape
    return listing


def _match(saved: Listing, ours: Listing, fname: Any) -> dict[int, int]:
    """Our index for each saved one."""
    advice = "It is from another network, and nothing was loaded"
    if len(saved) != len(ours):
        raise ValueError(
            f"{fname} is for {len(saved)} parameters, and this trainer has {len(ours)}. {advice}"
        )
    if _names_without_numbers(saved) == _names_without_numbers(ours):
        # Gluon sorts by name, which puts dense10 before dense9.
        new_index = dict(zip(_in_order_of_creation(saved), _in_order_of_creation(ours)))
    else:
        new_index = {index: index for index in range(len(ours))}
    for old, new in new_index.items():
        (old_name, old_shape), (name, shape) = saved[old], ours[new]
        if _shapes_conflict(old_shape, shape):
            raise ValueError(
                f"{fname} has shape {old_shape} for {old_name}, but {name} has {shape}. {advice}"
            )
    return new_index


def _names_without_numbers(listing: Listing) -> list[str]:
    return sorted(re.sub(r"\d+", "", name) for name, _ in listing)


def _in_order_of_creation(listing: Listing) -> list[int]:
    padded = [re.sub(r"\d+", lambda number: number[0].zfill(20), name) for name, _ in listing]
    return sorted(range(len(listing)), key=padded.__getitem__)


def _shapes_conflict(first: Shape, second: Shape) -> bool:
    """A shape, or a length, that is still deferred conflicts with nothing."""
    if first and second and len(first) != len(second):
        return True
    return any(a != b and min(a, b) > 0 for a, b in zip(first, second))
