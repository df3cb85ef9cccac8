"""How much of a run goes into the text that the model writes itself."""

from collections.abc import Collection

from gsqflow.planning.cost.estimates import Estimates
from gsqflow.planning.graph.job import Job
from gsqflow.portions import outgrows

WRITING = ("tokenize", "converse")  # the stages in which the model writes text
MOST_SHARE = 0.1  # of the run, for a model that doesn't fit the GPU


def writing_seconds(jobs: Collection[Job], estimates: Estimates) -> float:
    return sum(estimates.seconds(job) for job in jobs if job.stage in WRITING)


def outgrown_share(jobs: Collection[Job], estimates: Estimates) -> float:
    """Return the share of the jobs' time that writing takes, or 0 if the model fits its device."""
    machine = estimates.machine
    if not (jobs and machine.on_gpu and machine.gpu_memory):
        return 0
    if not outgrows(estimates.sizes.model_weights, machine.gpu_memory):
        return 0
    return writing_seconds(jobs, estimates) / sum(map(estimates.seconds, jobs))


def written_text_notices(jobs: Collection[Job], estimates: Estimates) -> list[str]:
    if (share := outgrown_share(jobs, estimates)) <= MOST_SHARE:
        return []
    return [
        f"The model doesn't fit the GPU, so writing its text takes {share:.0%} of the run. "
        "`gsqflow init` and `gsqflow quantize` take so much from the hub that a tenth is left."
    ]
