"""Time left, from how long the same stages have taken so far."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from statistics import mean

from gsqflow.planning.graph.job import Job
from gsqflow.store.status import JobStatus


def seconds_left(
    remaining: Collection[Job], seconds: Mapping[Job, float], running: Mapping[Job, JobStatus]
) -> float | None:
    """Return None until some layer has been trained, since training takes most of the time."""
    by_stage = defaultdict(list)
    for job, taken in seconds.items():
        by_stage[job.stage].append(taken)
    typical = {stage: mean(times) for stage, times in by_stage.items()}
    left = {job: status.seconds_left for job, status in running.items() if status.seconds_left}
    if not any(job.layer is not None for job in remaining):
        return sum(left.values()) or None
    if not any(job.declaration.trains_a_layer for job in seconds):
        return None
    total = sum(left.get(job) or typical.get(job.stage, 0) for job in remaining)
    return total / max(1, len(running)) if total > 1 else None
