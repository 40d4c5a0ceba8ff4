"""Train each network with Adam at every rate and with Muon at its default, and compare their accuracy."""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path

import gluon_cdopt as gc
from benchmarks.muon import ours, task
from benchmarks.tables import Row, markdown, read, update

import numpy as np
from tqdm import tqdm

TUNED_ON = next(iter(ours.NETWORKS))
DEFAULT_RATE = gc.Muon().learning_rate


def settings(networks: list[str], seeds: int) -> list[task.Setting]:
    return [
        task.Setting(network, schedule, optimizer, rate, seed)
        for network, schedule, optimizer in itertools.product(networks, task.SCHEDULES, task.RATES)
        for rate, seed in itertools.product(task.RATES[optimizer], range(seeds))
        if optimizer == "adam" or network == TUNED_ON or rate == DEFAULT_RATE
    ]


def percent(rows: list[Row], split: str, *key: object) -> float:
    """The mean over the seeds, for a network, a schedule, an optimizer and a rate."""
    own = [row for row in rows if list(row.values())[: len(key)] == list(map(str, key))]
    return 100 * float(np.mean([float(row[split]) for row in own]))


def tuning(rows: list[Row]) -> str:
    lines = [
        [
            schedule,
            *(
                f"{percent(rows, 'validation', TUNED_ON, schedule, 'muon', r):.1f}"
                for r in task.RATES["muon"]
            ),
        ]
        for schedule in task.SCHEDULES
    ]
    return markdown(["Muon's rate", *task.RATES["muon"]], lines)


def comparison(rows: list[Row]) -> str:
    lines = []
    for key in itertools.product(dict.fromkeys(row["network"] for row in rows), task.SCHEDULES):
        adam, rate = max((percent(rows, "test", *key, "adam", rate), rate) for rate in task.RATES["adam"])
        lines.append(
            [*key, f"{adam:.1f} ({rate})", f"{percent(rows, 'test', *key, 'muon', DEFAULT_RATE):.1f}"]
        )
    return markdown(["network", "rate", "Adam's best (its rate)", "Muon's default"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="benchmark-output", help="the folder to write to")
    parser.add_argument("--networks", nargs="*", choices=ours.NETWORKS, default=ours.NETWORKS)
    parser.add_argument("--seeds", type=int, default=2, help="how many")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "muon.csv"
    for setting in tqdm(settings(options.networks, options.seeds)):
        row = {**setting._asdict(), **ours.run(setting)}
        update(path, [{name: str(value) for name, value in row.items()}], task.Setting._fields)
    print(tuning(read(path)), comparison(read(path)), sep="\n\n")
