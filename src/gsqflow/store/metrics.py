"""What the finished results say, for whatever shows them. Free of torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.result_files import LOSSES
from gsqflow.store.records import Record

KEPT = {"gptq": "GPTQ", "file": "the file's", "packed": "the packed model", "initial": "the start"}
TASK_COLUMNS = (
    "task",
    "metric",
    "questions",
    "original",
    "original_stderr",
    "quantized",
    "quantized_stderr",
)


def loss_span(metrics: Mapping[str, Any]) -> tuple[float, float]:
    """Return a training job's held-out loss at its start, and that of what it kept."""
    initial = (metrics.get(f"{name}_loss") for name in ("initial", "file", "packed", "gptq"))
    return next(loss for loss in initial if loss is not None), metrics[f"{metrics['kept']}_loss"]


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


def describe_losses(metrics: dict[str, Any]) -> str:
    start, end = loss_span(metrics)
    return (
        f"{start:.4g}, {KEPT[metrics['kept']]} kept"
        if end == start and metrics["kept"] in KEPT
        else f"{start:.4g} -> {end:.4g}"
    )
