"""A trainer's file: Gluon's pickle, then one of the parameters' names and shapes, which Gluon ignores."""

from __future__ import annotations

import os
import pickle
import re
import tempfile
from pathlib import Path
from typing import Any

from mxnet.gluon import Parameter

from .updater import ENTRYWISE, StackingUpdater, arrays_in

Listing = list[tuple[str, tuple[int, ...]]]


def _listing(params: list[Parameter]) -> Listing:
    return [(param.name, tuple(param.shape or ())) for param in params]


def save(updater: StackingUpdater, fname: Any) -> None:
    content = updater.get_states(dump_optimizer=True) + pickle.dumps(_listing(list(updater.params.values())))
    path = Path(os.path.realpath(fname))
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # A failure leaves the last good file.
        (draft := Path(folder, path.name)).write_bytes(content)
        draft.replace(path)


def load(updater: StackingUpdater, fname: Any, device_id: int) -> StackingUpdater:
    """An updater for the same parameters, with the file's states and optimizer."""
    with open(fname, "rb") as file:
        try:
            content = pickle.load(file)
            listing = pickle.load(file) if file.peek() else None
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{fname} is not a whole file from save_states: {error}") from None
    states, optimizer = content if isinstance(content, tuple) else (content, updater.optimizer)
    ours = _listing(params := list(updater.params.values()))
    if listing is None:  # From a stock trainer, or a release before 0.3.0: only the states show shapes.
        listing = ours + [("more", ())] * (max(states, default=0) + 1 - len(ours))
        for index, state in states.items() if type(optimizer) in ENTRYWISE else ():
            for array in arrays_in(state):
                listing[index] = listing[index][0], array.shape
    places = _places(listing, ours, fname)
    # The optimizer counts its updates, for schedules and bias corrections, by the device that made them.
    counts = {places.get(index, index): count for index, count in optimizer._index_update_count.items()}
    optimizer._all_index_update_counts, optimizer._index_update_count = {device_id: counts}, counts
    optimizer.param_dict = dict(updater.params)
    return StackingUpdater(optimizer, {places[index]: state for index, state in states.items()}, params)


def _places(saved: Listing, ours: Listing, fname: Any) -> dict[int, int]:
    """Our index for each saved one."""
    advice = "It is from another network, and nothing was loaded"
    if len(saved) != len(ours):
        raise ValueError(
            f"{fname} is for {len(saved)} parameters, and this trainer has {len(ours)}. {advice}"
        )
    orders = [list(range(len(ours)))] * 2
    stems = [sorted(re.sub(r"\d+", "", name) for name, _ in listing) for listing in (saved, ours)]
    if stems[0] == stems[1]:  # Gluon sorts by name, which puts dense10 before dense9.
        orders = [_in_order_of_creation(saved), _in_order_of_creation(ours)]
    for old, new in zip(*orders):
        (old_name, old_shape), (name, shape) = saved[old], ours[new]
        sizes_differ = any(a != b and min(a, b) > 0 for a, b in zip(old_shape, shape))
        if sizes_differ or (old_shape and shape and len(old_shape) != len(shape)):
            raise ValueError(
                f"{fname} has shape {old_shape} for {old_name}, but {name} has {shape}. {advice}"
            )
    return dict(zip(*orders))


def _in_order_of_creation(listing: Listing) -> list[int]:
    padded = [re.sub(r"\d+", lambda number: number[0].zfill(20), name) for name, _ in listing]
    return sorted(range(len(listing)), key=padded.__getitem__)
