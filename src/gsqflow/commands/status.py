"""`gsqflow status`: a grid of layers by stages."""

from typing import Any

from rich.table import Table

from gsqflow import display
from gsqflow.planning.jobs import FACTOR_STAGES, SHARD_STAGES, TRAINING_STAGES, Job
from gsqflow.runner.progress import describe_losses
from gsqflow.runner.timing import seconds_left
from gsqflow.store.manifest import read_manifest
from gsqflow.store.output import is_in_use
from gsqflow.store.status import JobStatus, read_status
from gsqflow.store.worklist import Worklist

GRIDS = (
    ("probe", "hessian", "gptq", "gumbel", *FACTOR_STAGES, "pack", "propagate", "score"),
    ("route", *SHARD_STAGES),
)
STATES_BY_URGENCY = ("failed", "damaged", "stopped", "running", "waiting")


def gather(work: Worklist) -> dict[str, Any]:
    manifest, active = read_manifest(work.layout), is_in_use(work.layout)
    attempt = manifest.attempts[-1].number if manifest else 0
    statuses = {
        job: status for job in work.plan.jobs.values() if (status := read_status(work.layout, job))
    }
    seconds = work.seconds()
    latest = {job: status for job, status in statuses.items() if status.attempt == attempt}
    pending = set(work.pending)
    jobs = [
        _describe(work, job, job in pending, latest.get(job), seconds.get(job), active)
        for job in work.plan.jobs.values()
    ]
    running = {
        job: latest[job]
        for job, row in zip(work.plan.jobs.values(), jobs, strict=True)
        if row["state"] == "running"
    }
    if not pending:
        state = "finished"
    else:
        state = "running" if active else "stopped" if manifest else "not started"
    scored = work.finished.get(work.plan.jobs["evaluate"])
    return {
        "output": str(work.layout.root),
        "state": state,
        "jobs_left": len(pending),
        "seconds_left": seconds_left(work.pending, seconds, running),
        "jobs": jobs,
        "edited": [
            str(path)
            for job, record in work.finished.items()
            if work.is_stamped(job)
            for path in work.results.edited(record)
        ],
        "metrics": scored.figures if scored else None,
    }


def _describe(
    work: Worklist,
    job: Job,
    pending: bool,
    status: JobStatus | None,
    seconds: float | None,
    active: bool,
) -> dict[str, Any]:
    row: dict[str, Any] = {"name": job.name, "stage": job.stage, "layer": job.layer}
    row["phase"] = job.phase
    if job in work.damage:
        folder = str(work.layout.folder(job))
        return row | {"state": "damaged", "error": work.damage[job], "folder": folder}
    if not pending:
        record = work.finished.get(job)
        figures, warnings = (record.figures, record.warnings) if record else ({}, [])
        return row | {"state": "done", "seconds": seconds, "figures": figures, "warnings": warnings}
    if status is None or status.succeeded:
        return row | {"state": "waiting"}
    if status.state == "running" and active:
        return row | {"state": "running", "progress": status.describe()}
    state = "failed" if status.state == "failed" else "stopped"
    return row | {"state": state, "error": status.error, "log": str(work.layout.log(job))}


def show(status: dict[str, Any]) -> None:
    console = display.console()
    by_layer: dict[int, dict[str, list[dict[str, Any]]]] = {}
    others = display.table("", "")
    for row in status["jobs"]:
        if row["layer"] is None:
            others.add_row(row["name"], _cell([row]))
        else:
            by_layer.setdefault(row["layer"], {}).setdefault(row["stage"], []).append(row)
    grids = (_grid(by_layer, stages) for stages in GRIDS)
    for part in (*(grid for grid in grids if grid.rows), others):
        console.print(part)
        console.print()
    for row in status["jobs"]:
        for note in (row.get("progress"), row.get("error"), *row.get("warnings", ())):
            if note:
                console.print(f"{row['name']}: {note}")
        if row["state"] == "failed":
            console.print(f"Its log: {row['log']}")
        elif row["state"] == "damaged":
            console.print(f"Delete {row['folder']} and run again to recompute it.")
    for path in status["edited"]:
        console.print(f"{path} differs from what was written. Delete it and run to restore it.")
    line = f"{status['output']}: {status['state']}"
    if status["jobs_left"]:
        line += f", {status['jobs_left']} jobs left"
    if status["seconds_left"]:
        line += f", about {display.duration(status['seconds_left'])}"
    if metrics := status["metrics"]:
        line += (
            f", perplexity {metrics['base_perplexity']:.2f} -> {metrics['perplexity']:.2f} "
            f"on {metrics['text']}"
        )
    console.print(line)


def _cell(rows: list[dict[str, Any]]) -> str:
    """Sum up a stage's jobs, of which there are several where it runs in shards or phases."""
    states = [row["state"] for row in rows]
    if all(row.get("seconds") is not None for row in rows):
        return display.duration(sum(row["seconds"] for row in rows))
    state = next((state for state in STATES_BY_URGENCY if state in states), "done")
    done = f" {states.count('done')}/{len(rows)}" if len(rows) > 1 and "done" in states else ""
    return ("." if state == "waiting" and not done else state) + done


def _grid(by_layer: dict[int, dict[str, list[dict[str, Any]]]], usual: tuple[str, ...]) -> Table:
    stages = [stage for stage in usual if any(stage in rows for rows in by_layer.values())]
    trained = next((stage for stage in stages if stage in TRAINING_STAGES), "")
    grid = display.table("layer", *stages, "held-out loss")
    for layer, rows in by_layer.items():
        if rows.keys() & stages:
            cells = [_cell(rows[stage]) if stage in rows else "" for stage in stages]
            grid.add_row(f"{layer:03d}", *cells, _losses(rows.get(trained, [])))
    return grid


def _losses(rows: list[dict[str, Any]]) -> str:
    """Describe the last phase's losses, or the sums over the shards once all are done."""
    figures = [row.get("figures") for row in rows if row["phase"] == rows[-1]["phase"]]
    if not figures or not all(figures):
        return ""
    done: list[Any] = figures
    return describe_losses(
        {
            "gptq_loss": sum(each["gptq_loss"] for each in done),
            "trained_loss": sum(each[f"{each['kept']}_loss"] for each in done),
            "kept": next((each["kept"] for each in done if each["kept"] != "gptq"), "gptq"),
            "file_loss": done[0].get("file_loss"),
        }
    )
