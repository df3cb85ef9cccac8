"""What the finished results say, for whatever shows them. Free of torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.result_files import LOSSES
from gsqflow.store.records import Record

KEPT = {"gptq": "GPTQ", "file": "the file's", "packed": "the packed model", "initial": "the start"}
SOURCE = "source"  # is kept by the jobs of experts that stay in its own type
KEPT[SOURCE] = "the source's"
TASK_COLUMNS = (
    "task",
    "metric",
    "questions",
    "original",
    "original_stderr",
    "quantized",
    "quantized_stderr",
)


def loss_span(*jobs: Mapping[str, Any]) -> tuple[float, float] | None:
    """Return the held-out loss at the start and that of what was kept, summed over the jobs.

    A job that took no steps may have measured neither.
    """
    start = end = 0.0
    for metrics in jobs:
        losses = (metrics.get(f"{name}_loss") for name in ("initial", "file", "packed", "gptq"))
        if (first := next((loss for loss in losses if loss is not None), None)) is None:
            return None
        start, end = start + first, end + metrics[f"{metrics['kept']}_loss"]
    return start, end


def loss_curves(folder: Path) -> dict[str, Any]:
    from safetensors.numpy import load_file  # late, for a dry run needs no numpy

    return load_file(folder / LOSSES)


def task_rows(finished: Mapping[Job, Record]) -> list[dict[str, Any]]:
    """Return a row for each metric of each task, with both models' scores."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for job, record in finished.items():
        if job.stage != "task":
            continue
        for score in record.metrics["scores"]:
            row = rows.setdefault((score["task"], score["metric"]), dict.fromkeys(TASK_COLUMNS))
            subject = job.name.split("/")[1]
            row |= {key: score[key] for key in TASK_COLUMNS[:3]}
            row |= {subject: score["value"], f"{subject}_stderr": score["stderr"]}
    return list(rows.values())


def describe_score(row: Mapping[str, Any], subject: str) -> str:
    value, error = row[subject], row[f"{subject}_stderr"]
    return "" if value is None else f"{value:.3f}" + ("" if error is None else f" ± {error:.3f}")


def describe_losses(*jobs: Mapping[str, Any]) -> str:
    """Describe a training job's held-out losses, or their sums over a layer's shards."""
    kept = jobs[0]["kept"]
    if not (span := loss_span(*jobs)):
        return f"not taken, {KEPT[kept]} kept"
    start, end = span
    if end == start and kept in KEPT:
        return f"{start:.4g}, {KEPT[kept]} kept"
    return f"{start:.4g} -> {end:.4g}"
