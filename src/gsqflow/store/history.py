"""The manifests of an output's earlier configs, by which their results are still known."""

import platform
import sys
from importlib import metadata

from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.resolve.spec import Spec
from gsqflow.store import manifest as manifests
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import AttemptRecord, Manifest, StoredJob, read_manifest
from gsqflow.store.migrations.jobs import with_all_shards, with_jobs
from gsqflow.store.tickets import write_tickets
from gsqflow.store.worklist import Worklist


def read_history(layout: Layout) -> list[Manifest]:
    """Return the output's manifests, the newest first."""
    current = read_manifest(layout)
    if current is None:
        return _copies(layout)
    if current.earlier:
        # A copy was made before anything moved, while the folder could still tell the keys.
        copy = manifests.read_manifest_file(layout.manifest_copy(current.attempt))
        current = copy if copy and copy.attempts == current.attempts else with_jobs(current, layout)
    return [current, *_copies(layout, besides=current.attempt)]


def last_plan(layout: Layout) -> Plan:
    """Return the jobs of the last attempt, as its manifest lists them."""
    manifest = manifests.require_manifest(layout)
    return (read_history(layout)[0] if manifest.earlier else manifest).plan()


def manifest_with(layout: Layout, key: str) -> Manifest | None:
    """Return the newest manifest that has a job of this key."""
    history = read_history(layout)
    return next((old for old in history if any(job.key == key for job in old.jobs)), None)


def next_attempt(layout: Layout) -> int:
    manifest = read_manifest(layout) or next(iter(_copies(layout)), None)
    return manifest.attempt + 1 if manifest else 1


def begin_attempt(work: Worklist, number: int) -> Manifest:
    """Write all that the pending jobs need in order to start."""
    plan, layout = work.plan, work.layout
    previous = next(iter(read_history(layout)), None)
    if previous and previous.earlier:
        with_all_shards(previous, plan.spec).save(layout.manifest_copy(previous.attempt))
    if layout.manifest.exists() and not read_manifest(layout):
        work.results.leave_over(layout.manifest)
    write_tickets(layout, work.pending)
    manifest = _new_manifest(work, number, previous.attempts if previous else [])
    manifest.save(layout.manifest)
    manifest.save(layout.manifest_copy(number))
    _forget_unused(work, number)
    return manifest


def _new_manifest(work: Worklist, number: int, attempts: list[AttemptRecord]) -> Manifest:
    plan, estimates = work.plan, work.estimates()
    for attempt in attempts:
        if attempt.status == "running":
            attempt.status = "interrupted"
    packages = {name: metadata.version(name) for name in manifests.PACKAGES}
    attempt = AttemptRecord(
        number=number,
        status="running",
        signature=plan.signature,
        started=manifests.now(),
        host=platform.node(),
        command=sys.argv,
        versions={"python": platform.python_version()} | packages,
        git_commit=manifests.git_commit(),
    )
    return Manifest(
        **{name: getattr(plan.spec, name) for name in Spec.model_fields},
        signature=plan.signature,
        versions=attempt.versions,
        git_commit=attempt.git_commit,
        attempts=[*attempts, attempt],
        jobs=[StoredJob.of(job, round(estimates.seconds(job), 3)) for job in plan.jobs.values()],
    )


def _copies(layout: Layout, besides: int = 0) -> list[Manifest]:
    paths = set(layout.manifest_copies.glob("*.json")) - {layout.manifest_copy(besides)}
    copies = filter(None, map(manifests.read_manifest_file, paths))
    return sorted(copies, key=lambda copy: -copy.attempt)


def _forget_unused(work: Worklist, newest: int) -> None:
    """Delete each copy that names no result or checkpoint which the newer ones lack."""
    layout, known = work.layout, {job.key for job in work.plan.jobs.values()}
    for copy in _copies(layout, besides=newest):
        jobs = [job for job in copy.plan().jobs.values() if job.key not in known]
        if any(map(work.results.is_begun, jobs)):
            known |= {job.key for job in jobs}
        else:
            layout.manifest_copy(copy.attempt).unlink(missing_ok=True)
