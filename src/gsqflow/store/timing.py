"""The time left: the plan's projections, corrected by how long the finished jobs took."""

import threading
from collections import defaultdict
from collections.abc import Iterable

from gsqflow.planning.cost.estimates import JOB_SECONDS
from gsqflow.planning.graph.job import Job
from gsqflow.store.manifest import read_manifest
from gsqflow.store.status import JobStatus
from gsqflow.store.worklist import Worklist

# The first jobs say little about the others. So the pace of a stage that hasn't run yet counts
# this share of the whole run as if it had gone as projected.
PRIOR_SHARE = 0.05


def projected_seconds(work: Worklist) -> dict[str, float]:
    """Return them by key. A manifest's jobs have no settings, but the seconds of their attempt."""
    jobs = work.plan.jobs.values()
    if all(job.settings is not None for job in jobs):
        estimates = work.estimates()
        return {job.key: estimates.seconds(job) for job in jobs}
    manifest = read_manifest(work.layout)
    return {job.key: job.seconds for job in manifest.jobs if job.seconds} if manifest else {}


class Forecast:
    """For a whole run. It goes by keys, so a result that variants share counts once."""

    def __init__(self, works: Iterable[Worklist]) -> None:
        self._lock = threading.Lock()  # each variant's display has a thread of its own
        self._projected: dict[str, float] = {}
        self._pending: dict[str, Job] = {}
        self._running: dict[str, JobStatus] = {}
        self._taken: dict[str, tuple[Job, float]] = {}
        works = list(works)
        for work in (work for work in works if work.pending):
            self._projected |= projected_seconds(work)
            self._pending |= {job.key: job for job in work.pending}
            self._taken |= {job.key: (job, seconds) for job, seconds in work.seconds().items()}
        for job in (job for work in works for job in work.finished):
            self._pending.pop(job.key, None)

    def note(self, job: Job, status: JobStatus) -> None:
        with self._lock:
            self._running.pop(job.key, None)
            if status.state == "running":
                self._running[job.key] = status
            elif status.succeeded:
                self._pending.pop(job.key, None)
                self._taken |= {job.key: (job, status.usage.seconds)} if status.usage else {}

    def seconds_left(self) -> float | None:
        with self._lock:
            if not self._pending or not self._pending.keys() <= self._projected.keys():
                return None
            by_stage, overall = self._paces()
            total = 0.0
            for key, job in self._pending.items():
                reported = self._running[key].seconds_left if key in self._running else None
                total += reported or self._projected[key] * by_stage.get(job.stage, overall)
            return total / max(1, len(self._running))

    def _paces(self) -> tuple[dict[str, float], float]:
        """Return the seconds taken for each projected one, by stage and over all."""
        taken: dict[str, float] = defaultdict(float)
        projected: dict[str, float] = defaultdict(float)
        for key, (job, seconds) in self._taken.items():
            if key in self._projected:
                taken[job.stage] += seconds + JOB_SECONDS  # a job's own clock misses its start
                projected[job.stage] += self._projected[key]
        prior = PRIOR_SHARE * sum(self._projected.values())
        overall = (sum(taken.values()) + prior) / (sum(projected.values()) + prior)
        return {stage: taken[stage] / projected[stage] for stage in taken}, overall
