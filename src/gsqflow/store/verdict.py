"""Whether the jobs that are still to run fit their machine."""

import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from gsqflow import display
from gsqflow.files import size_on_disk
from gsqflow.planning.cost.estimates import Estimates
from gsqflow.planning.graph.job import Job
from gsqflow.portions import USABLE_SHARE
from gsqflow.store.worklist import Worklist

# Estimates are rough, so only a run that needs clearly more than there is gets refused.
MARGIN = 0.8


@dataclass(frozen=True)
class Problem:
    text: str
    excess: float  # what is needed, over what there is


@dataclass(frozen=True)
class DiskNeeds:
    needed: int
    free: int  # counting what the run deletes as it starts

    @property
    def fits(self) -> bool:
        return MARGIN * self.needed <= self.free


def disk_needs(*works: Worklist) -> DiskNeeds:
    """Add up a sweep's variants, which may all run at once, and keep a shared result once."""
    root = works[0].layout.root.absolute()
    existing = next(path for path in (root, *root.parents) if path.exists())
    needed = 0
    freed: set[Path] = set()
    keys: set[str] = set()
    for work in works:
        # The sets and checkpoints that a resumed run starts from are part of its peak.
        passing = [job for job in work.finished if not work.is_lasting(job)]
        freed |= {*work.unused_activations(), *map(work.layout.folder, passing)}
        freed |= {p for job in work.pending for p in work.layout.checkpoints(job) if p.exists()}
        needed += work.estimates().disk_bytes([j for j in work.pending if j.key not in keys])
        keys |= {job.key for job in work.pending}
    return DiskNeeds(needed, shutil.disk_usage(existing).free + sum(map(size_on_disk, freed)))


def problems_of(works: Collection[Worklist]) -> list[Problem]:
    """Return all that keeps a run, or a sweep's variants together, from fitting its machine."""
    problems = [
        problem
        for work in works
        for find in (memory_problems, time_problems)
        for problem in find(work, work.estimates())
    ]
    return list(dict.fromkeys([*problems, *_disk_problems(planned_disk(works), len(works))]))


def planned_disk(works: Collection[Worklist]) -> DiskNeeds:
    """Return `disk_needs` on the machine that the config describes."""
    disk, config = disk_needs(*works), next(iter(works)).plan.config
    return replace(disk, free=config.hardware.disk or disk.free)


def memory_problems(work: Worklist, estimates: Estimates) -> list[Problem]:
    machine = estimates.machine

    def of_a_gpu(job: Job) -> float:
        return estimates.least_gpu_memory_bytes(job) / USABLE_SHARE

    return [
        *_too_large(work, of_a_gpu, machine.gpu_memory, "GPU"),
        *_too_large(work, estimates.host_memory_bytes, machine.host_memory, "host"),
    ]


def time_problems(work: Worklist, estimates: Estimates) -> list[Problem]:
    """Name the stages that have no checkpoint, and can't end within Slurm's limit."""
    limit = work.plan.config.slurm.max_time
    whole = (job for job in work.pending if not job.declaration.has_checkpoints)
    longest = {
        job.stage: estimates.seconds(job) / 60 for job in sorted(whole, key=estimates.seconds)
    }
    return [
        Problem(
            f"{stage} takes {minutes:.0f} minutes and has no checkpoint, but "
            f"slurm.max_time is {limit}.",
            minutes / limit,
        )
        for stage, minutes in longest.items()
        if limit and minutes > limit
    ]


def _disk_problems(disk: DiskNeeds, variants: int) -> list[Problem]:
    if disk.needed <= disk.free:
        return []
    who = f"The {variants} variants together need" if variants > 1 else "The run needs"
    text = f"{who} {display.size(disk.needed)} of disk, and {display.size(disk.free)} is free."
    return [Problem(text, disk.needed / max(1, disk.free))]


def with_a_pointer(problems: list[Problem]) -> list[str]:
    """Return them as a run's warnings."""
    pointer = "`gsqflow plan` looks for changes with which the run fits."
    return [*(problem.text for problem in problems), *([pointer] if problems else [])]


def _too_large(
    work: Worklist, needs: Callable[[Job], float], limit: int | None, owner: str
) -> list[Problem]:
    largest = {job.stage: needs(job) for job in sorted(work.pending, key=needs)}
    return [
        Problem(
            f"{stage} needs {display.size(int(needed))} of the {owner}'s memory, and it has "
            f"{display.size(limit)}.",
            needed / limit,
        )
        for stage, needed in largest.items()
        if limit and needed > limit
    ]
