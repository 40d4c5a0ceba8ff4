"""Embed WordNet's mammals with each library, at each rate on one seed, and at the best on the others."""

from __future__ import annotations

import argparse
import importlib
import itertools
from pathlib import Path

from benchmarks.tables import markdown, read, update
from benchmarks.wordnet import task

import numpy as np
from tqdm import tqdm

SIDES = {"gluon_cdopt": "ours", "geoopt": "peers"}


def score(setting: task.Setting, path: Path) -> float:
    """From the file if it has that run, and otherwise into it."""
    key = dict(zip(setting._fields, map(str, setting)))
    if not (found := [row for row in read(path) if key.items() <= row.items()] if path.exists() else []):
        table = importlib.import_module(f"benchmarks.wordnet.{SIDES[setting.library]}").embed(setting)
        found = [{**key, "precision": f"{task.mean_average_precision(setting.model, table):.4f}"}]
        update(path, found, setting._fields)
    return float(found[0]["precision"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="benchmark-output", help="the folder to write to")
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path, cells = options.output / "wordnet.csv", {}
    for kind in tqdm(list(itertools.product(SIDES, task.MODELS))):
        _, rate = max((score(task.Setting(*kind, rate, 0), path), rate) for rate in task.RATES)
        scores = [score(task.Setting(*kind, rate, seed), path) for seed in range(options.seeds)]
        cells[kind] = f"{np.mean(scores):.3f} ± {np.std(scores, ddof=len(scores) > 1):.3f} ({rate})"
    print(
        markdown(
            ["model", *SIDES], [[model, *(cells[side, model] for side in SIDES)] for model in task.MODELS]
        )
    )
