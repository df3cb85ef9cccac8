"""Whether the jobs that are still to run fit their machine, and what to change if they don't."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gsqflow import display
from gsqflow.files import size_on_disk
from gsqflow.planning.cost.estimates import Estimates
from gsqflow.planning.graph.gsq import GumbelSettings
from gsqflow.planning.graph.job import Job
from gsqflow.portions import USABLE_SHARE
from gsqflow.store.worklist import Worklist

# Estimates are rough, so only a run that needs clearly more than there is gets refused.
MARGIN = 0.8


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


def memory_problems(work: Worklist, estimates: Estimates) -> list[str]:
    machine = estimates.machine

    def of_a_gpu(job: Job) -> float:
        return estimates.least_gpu_memory_bytes(job) / USABLE_SHARE

    return [
        *_too_large(work, of_a_gpu, machine.gpu_memory, "GPU"),
        *_too_large(work, estimates.host_memory_bytes, machine.host_memory, "host"),
    ]


def time_problems(work: Worklist, estimates: Estimates) -> list[str]:
    """Name the stages that have no checkpoint, and can't end within Slurm's limit."""
    limit = work.plan.config.slurm.max_time
    whole = (job for job in work.pending if not (job.declaration.trains or job.declaration.resumes))
    longest = {
        job.stage: estimates.seconds(job) / 60 for job in sorted(whole, key=estimates.seconds)
    }
    return [
        f"{stage} takes {minutes:.0f} minutes and has no checkpoint, but "
        f"slurm.max_time is {limit}. Raise that, or use less text."
        for stage, minutes in longest.items()
        if limit and minutes > limit
    ]


def disk_problems(work: Worklist, disk: DiskNeeds) -> list[str]:
    if disk.needed <= disk.free:
        return []
    config = work.plan.config
    changes = {
        "set `keep_hessians: false`": config.keep_hessians,
        "set `activation_type: int8`": config.activation_type != "int8",
        "leave out `keep_activations`": config.keep_activations,
        "lower `data.sequences`": True,
    }
    advice = ", ".join(change for change, helps in changes.items() if helps)
    return [
        f"The run needs {display.size(disk.needed)} of disk, and has {display.size(disk.free)}. "
        f"{advice[0].upper()}{advice[1:]}, or choose another `output`."
    ]


def _too_large(
    work: Worklist, needs: Callable[[Job], float], limit: int | None, owner: str
) -> list[str]:
    largest = {job.stage: job for job in sorted(work.pending, key=needs)}
    return [
        f"{job.stage} needs {display.size(int(needs(job)))} of the {owner}'s memory, and it has "
        f"{display.size(limit)}. {_advice(job)}"
        for job in largest.values()
        if limit and needs(job) > limit
    ]


def _advice(job: Job) -> str:
    has_logits = isinstance(job.settings, GumbelSettings)
    is_wide = has_logits and job.settings.gumbel.state != "bfloat16"
    state = "Set `gumbel: {state: bfloat16}`. " if is_wide else ""
    return state + job.declaration.to_save_memory
