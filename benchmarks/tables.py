"""Results as CSV files, and as tables that paste into the docs."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

Row = dict[str, str]


def read(path: Path) -> list[Row]:
    with path.open() as file:
        return list(csv.DictReader(file))


def update(path: Path, rows: Iterable[Row], key: Sequence[str]) -> None:
    """Add `rows` to the file. Each takes the place of an earlier row that has the same `key` columns."""
    earlier = read(path) if path.exists() else []
    merged = list({tuple(row[column] for column in key): row for row in [*earlier, *rows]}.values())
    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, list(merged[0]), lineterminator="\n")
        table.writeheader()
        table.writerows(merged)


def markdown(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])
