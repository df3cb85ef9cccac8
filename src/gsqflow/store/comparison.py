"""sweep.csv: one row of size, quality and time for each variant."""

import csv
import hashlib
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gsqflow import display
from gsqflow.config.text import TRAIN_EXAMPLES
from gsqflow.config.variants import FOLDER
from gsqflow.files import replacing
from gsqflow.planning.graph.stage import always
from gsqflow.store.layout import SWEEP_MARK
from gsqflow.store.metrics import task_rows
from gsqflow.store.ownership import in_the_way
from gsqflow.store.worklist import Worklist

NAME = "sweep.csv"
FORMAT = 1
COLUMNS = ("bits_per_weight", "least_bits_per_weight", "model_bytes", "perplexity", "kl")
ACCURACIES = {"original": "base_accuracy", "quantized": "accuracy"}
Row = dict[str, Any]


def comparison_rows(works: Mapping[str, Worklist]) -> list[Row]:
    """A variant that isn't finished has no metrics."""
    rows = [_row(name, work) for name, work in works.items()]
    if not any(work.plan.spec.trains_on_examples for work in works.values()):
        return rows
    return [row | _accuracies(work) for row, work in zip(rows, works.values(), strict=True)]


def _accuracies(work: Worklist) -> Row:
    """Return both models' share of right answers to the examples that training never saw."""
    scores = (row for row in task_rows(work.finished) if row["task"] == TRAIN_EXAMPLES)
    first = next(scores, {})
    return {column: first.get(subject) for subject, column in ACCURACIES.items()}


def _row(name: str, work: Worklist) -> Row:
    config, scored = work.plan.config, work.finished.get(work.plan.jobs["evaluate"])
    metrics = scored.metrics if scored else {}
    computing = (job for job in work.finished if job.declaration.uses_gpu is always)
    usages = [work.finished[job].usage for job in computing]
    return {
        "variant": name,
        **{key: metrics.get(key) for key in (*COLUMNS, "top1_agreement", "base_perplexity")},
        "sequences": config.data.sequences,
        "length": config.data.length,
        "steps": config.gumbel.steps,
        "batch": config.gumbel.batch,
        "distill_steps": config.distill.steps,
        "seconds": round(sum(work.seconds().values()), 1) if scored else None,
        "device": " + ".join(sorted({usage.device for usage in usages})),
        "threads": max((usage.threads for usage in usages), default=None),
        "format": FORMAT,
    }


def is_written(root: Path, rows: list[Row]) -> bool:
    return (root / NAME).is_file() and (root / NAME).read_bytes() == _as_csv(rows)


def write_comparison(root: Path, rows: list[Row]) -> None:
    """The sweep's mark lists the digest of each table, by which a later run knows it for ours."""
    check_comparison(root)
    path, mark, data = root / NAME, root / FOLDER / SWEEP_MARK, _as_csv(rows)
    with replacing(mark) as partial:  # the old one too, since it stays if the run is killed now
        tables = [data, *([path.read_bytes()] if path.exists() else [])]
        partial.write_text("\n".join(map(_digest, tables)))
    with replacing(path) as partial:
        partial.write_bytes(data)


def check_comparison(root: Path) -> None:
    """Refuse to replace a table that we didn't write. Earlier releases listed no digests."""
    path, mark = root / NAME, root / FOLDER / SWEEP_MARK
    if not path.exists():
        return
    if not (path.is_file() and mark.exists()):
        raise in_the_way(path)
    data, digests = path.read_bytes(), mark.read_text().split()
    header = ",".join(["variant", *COLUMNS]).encode()
    if not (_digest(data) in digests if digests else data.startswith(header)):
        raise in_the_way(path)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _as_csv(rows: list[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def show_comparison(rows: list[Row]) -> None:
    scored = [column for column in ACCURACIES.values() if column in rows[0]]
    titles = (column.replace("_", " ") for column in scored)
    table = display.table("variant", "bits per weight", "size", "perplexity", "KL", *titles, "time")
    for row in rows:
        if row["kl"] is None:
            table.add_row(row["variant"], "unfinished")
            continue
        table.add_row(
            row["variant"],
            f"{row['bits_per_weight']:.3f}",
            display.size(row["model_bytes"]),
            f"{row['perplexity']:.2f}",
            f"{row['kl']:.4f}",
            *("" if row[column] is None else f"{row[column]:.3f}" for column in scored),
            display.duration(row["seconds"]),
        )
    display.console().print(table)
