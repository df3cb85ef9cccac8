"""`gsqflow rerun`: set results aside, so that the next run recomputes them."""

from gsqflow.errors import GsqflowError
from gsqflow.files import remove
from gsqflow.planning.jobs import Job
from gsqflow.store.output import exclusive
from gsqflow.store.worklist import Worklist


def existing(work: Worklist, jobs: list[Job]) -> list[Job]:
    """Refuse a rerun of nothing: after a change to the config, it would start a whole new run."""
    if found := [job for job in jobs if work.results.find(job)]:
        return found
    if jobs[0].makes_activations:
        raise GsqflowError(
            f"Layer {jobs[0].feeds_layer}'s inputs aren't on disk. They are rebuilt whenever a "
            "job needs them, or for good with `keep_activations`."
        )
    raise GsqflowError(
        f"{jobs[0].name} has no result for this config in {work.layout.root}. "
        "`gsqflow run` computes whatever is missing."
    )


def set_aside(work: Worklist, jobs: list[Job]) -> None:
    with exclusive(work.layout):
        work.tidy()
        for job in jobs:
            if job.makes_activations:
                remove(work.layout.folder(job))
            else:
                work.results.park(work.layout.folder(job), replaced=True)
