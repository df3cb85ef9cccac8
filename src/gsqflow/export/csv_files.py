"""layers.csv and experts.csv, from the metrics of each layer's `pack`."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Row = dict[str, Any]
EXPERT_TOKENS = "expert_tokens"


def layer_rows(metrics: Mapping[int, Row]) -> list[Row]:
    return [
        {"layer": layer} | {name: value for name, value in figures.items() if name != EXPERT_TOKENS}
        for layer, figures in metrics.items()
    ]


def expert_rows(metrics: Mapping[int, Row]) -> list[Row]:
    return [
        {"layer": layer, "expert": expert, "tokens": tokens}
        for layer, figures in metrics.items()
        for expert, tokens in enumerate(figures.get(EXPERT_TOKENS, ()))
    ]


def write_table(path: Path, rows: list[Row]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row)) or ["layer"]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
