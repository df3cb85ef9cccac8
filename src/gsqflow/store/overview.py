"""The state of each job of an output, as `gsqflow status` and the report show it."""

from collections.abc import Sequence
from typing import Any

from gsqflow.config.pins import differing, dotted
from gsqflow.export.declarations import EXPORTS
from gsqflow.planning.graph.job import Job
from gsqflow.store.history import manifest_with
from gsqflow.store.manifest import manifest_damage, read_manifest
from gsqflow.store.output import is_in_use
from gsqflow.store.status import JobStatus, read_status
from gsqflow.store.timing import Forecast
from gsqflow.store.worklist import Worklist


def overview(work: Worklist, release_damage: Sequence[str] = ()) -> dict[str, Any]:
    """`release_damage` is given, since a sweep's variants share one release."""
    manifest, active = read_manifest(work.layout), is_in_use(work.layout)
    attempt = manifest.attempt if manifest else 0
    statuses = {
        job: status for job in work.plan.jobs.values() if (status := read_status(work.layout, job))
    }
    seconds = work.seconds()
    latest = {job: status for job, status in statuses.items() if status.attempt == attempt}
    pending = set(work.pending)
    shown = [job for job in work.plan.jobs.values() if job not in work.bypassed]
    jobs = [
        _describe(work, job, job in pending, latest.get(job), seconds.get(job), active)
        for job in shown
    ]
    forecast = Forecast([work])
    for job, row in zip(shown, jobs, strict=True):
        if row["state"] == "running":
            forecast.note(job, latest[job])
    if not pending:
        state = "finished"
    else:
        state = "running" if active else "stopped" if manifest else "not started"
    scored = work.finished.get(work.plan.jobs["evaluate"])
    return {
        "output": str(work.layout.root),
        "state": state,
        "jobs_left": len(pending),
        "seconds_left": forecast.seconds_left(),
        "jobs": jobs,
        "edited": list(map(str, work.publisher.edited())),
        "published": _published(work),
        "manifest_damage": manifest_damage(work.layout),
        "release_damage": list(release_damage),
        "metrics": scored.metrics if scored else None,
    }


def _published(work: Worklist) -> dict[str, Any] | None:
    """Tell which config the model at the top of the folder is of."""
    entry, record = work.publisher.published("export"), work.finished.get(work.plan.jobs["export"])
    names = {name.split("/")[0] for name in entry.files} if entry else set()
    paths = [work.layout.root / export.path for export in EXPORTS.values() if export.path in names]
    if entry is None or not any(path.exists() for path in paths):
        return None
    is_current = record is not None and work.publisher.is_published(record)
    maker = None if is_current else manifest_with(work.layout, entry.key)
    config = (maker or work.plan).config.model_dump(mode="json")
    return {
        "paths": list(map(str, paths)),
        "is_current": is_current,
        "is_held_back": work.is_held_back,
        "lost_contest": work.lost_contest,
        "damage": next(iter(work.publisher.altered_weights(work.is_thorough).values()), None),
        "attempt": entry.attempt,
        "config": config,
        "differences": dotted(differing(config, work.plan.config.model_dump(mode="json"))),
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
        metrics, warnings = (record.metrics, record.warnings) if record else ({}, [])
        return row | {"state": "done", "seconds": seconds, "figures": metrics, "warnings": warnings}
    if status is None or status.succeeded:
        return row | {"state": "waiting"}
    if status.state == "running" and active:
        return row | {"state": "running", "progress": status.describe()}
    state = "failed" if status.state == "failed" else "stopped"
    return row | {"state": state, "error": status.error, "log": str(work.layout.log(job))}
