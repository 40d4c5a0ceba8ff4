"""Adapt two trained networks in several ways: a small one for images, and MiniLM beside PEFT."""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks.fine_tuning.glosses import run as glosses
from benchmarks.fine_tuning.glosses.task import METHODS, MODULES
from benchmarks.fine_tuning.images import run as images

PARTS = ("images", "encoder", "accuracy", "cost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="benchmark-output", help="the folder to write to")
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=PARTS, help="all but the first are about MiniLM"
    )
    parser.add_argument("--libraries", nargs="+", choices=MODULES, default=list(MODULES), help="for MiniLM")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="for MiniLM")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    if "images" in options.parts:
        print(images.compare(options.seeds, options.output))
    if "encoder" in options.parts:
        glosses.check_the_encoder()
    if "accuracy" in options.parts:
        print(glosses.measure_accuracy(options.libraries, options.methods, options.seeds, options.output))
    if "cost" in options.parts:
        print(glosses.measure_cost(options.libraries, options.methods, options.output))
