"""Which consecutive jobs share one allocation on a cluster, and how long a one they ask for."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence

from gsqflow.config.schema import Config
from gsqflow.planning.cost.estimates import Estimates
from gsqflow.planning.graph.allocation import ALLOCATE
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.texts import streaming_jobs

LEAST_MINUTES, TIME_MARGIN = 15, 1.5  # a request has these minutes, and this times the projection
MOST_MINUTES = 150  # projected, which makes a request of four hours. Longer ones wait far longer
RIDING_MINUTES = 2  # of other jobs, which may go with one that is too long for a group by itself
IDLE_MINUTES = 10  # of all the group's GPUs, that a job may waste rather than queue by itself


def job_groups(
    jobs: Sequence[Job],
    estimates: Estimates,
    ends: Collection[Job] = (),
    owners: Callable[[Job], Hashable] = lambda _: None,
) -> list[list[Job]]:
    """Split the jobs, in their order. Each of `ends` is the last of a group.

    Jobs with different `owners` share none. Activations end a group only if it makes nothing else,
    since all that waits for a group keeps the result of its last job on disk.
    """
    config, local = estimates.config, set(streaming_jobs(jobs))
    most = _most_minutes(config)
    ends = {
        *ends,
        *(job for job in jobs if job.stage == ALLOCATE.name),
    }  # for the target `allocation`

    def lane(job: Job) -> Hashable:
        """Jobs in different lanes may run side by side."""
        if job in local or job.declaration.runs_apart:
            return job
        if job.shard is not None:
            return job.layer, job.shard, owners(job)
        if config.schedule == "parallel" and job.layer is not None:
            return job.layer, job.makes_activations, owners(job)
        return owners(job)

    def wastes_a_gpu(group: Sequence[Job]) -> bool:
        held = max(job.gpus(config) for job in group)
        idle = ((held - job.gpus(config)) * projected_minutes([job], estimates) for job in group)
        return max(idle) > IDLE_MINUTES * held

    def is_too_long(group: Sequence[Job]) -> bool:
        longest = max(projected_minutes([job], estimates) for job in group)
        return projected_minutes(group, estimates) > max(most, longest + RIDING_MINUTES)

    groups: list[list[Job]] = []
    group: list[Job] = []
    for job in jobs:
        is_parted = group and (group[-1] in ends or lane(group[-1]) != lane(job))
        if is_parted or wastes_a_gpu([*group, job]):
            groups, group = [*groups, *_split_off_activations(group)], []
        elif is_too_long([*group, job]):
            full, *rest = _split_off_activations(group)
            groups, group = [*groups, full], rest[0] if rest else []
        group.append(job)
    return [*groups, *_split_off_activations(group)]


def projected_minutes(group: Sequence[Job], estimates: Estimates) -> float:
    return sum(map(estimates.seconds, group)) / 60


def requested_minutes(group: Sequence[Job], estimates: Estimates, attempt: int = 1) -> int:
    """They double with each retry."""
    slurm = estimates.config.slurm
    needed = LEAST_MINUTES + TIME_MARGIN * projected_minutes(group, estimates)
    needed *= slurm.time_factor * 2 ** (attempt - 1)
    return math.ceil(min(needed, slurm.max_time or needed))


def _most_minutes(config: Config) -> float:
    if not (limit := config.slurm.max_time):
        return MOST_MINUTES
    # Under a very short limit, a group still saves some queueing.
    usable = limit / config.slurm.time_factor
    return min(MOST_MINUTES, max(usable - LEAST_MINUTES, usable / 2) / TIME_MARGIN)


def _split_off_activations(group: list[Job]) -> list[list[Job]]:
    stop = max((n for n, job in enumerate(group, 1) if not job.makes_activations), default=0)
    return [part for part in (group[:stop], group[stop:]) if part]
