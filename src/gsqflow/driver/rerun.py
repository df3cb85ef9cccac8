"""`gsqflow rerun`: which results a run is to recompute.

The run itself sets them aside as it starts, so a mistyped flag or a dry run loses nothing.
"""

import json
import os

from gsqflow.config.variants import pick
from gsqflow.display import console
from gsqflow.errors import GsqflowError
from gsqflow.pipeline.job import Job
from gsqflow.pipeline.selection import Selection, select
from gsqflow.pipeline.stage import ROUTED_TOKENS
from gsqflow.store.worklist import Worklist

_VARIABLE = "GSQFLOW_RERUN"


def request(selection: Selection, variant: str | None) -> None:
    """Leave word for the Snakemake process that this one becomes."""
    os.environ[_VARIABLE] = json.dumps([variant, *selection])


def as_requested(works: dict[str, Worklist], dry_run: bool) -> dict[str, Worklist]:
    """Return the worklists with the requested results, if any, counted as pending."""
    if _VARIABLE not in os.environ:
        return works
    variant, *selection = json.loads(os.environ[_VARIABLE])
    work = pick(works, variant)
    redo = _to_redo(work, Selection(*selection))
    verb = "Would recompute" if dry_run else "Recomputing"
    console(stderr=True).print(f"{verb} {', '.join(job.name for job in redo)}.")
    return works | {variant or "": Worklist(work.plan, work.layout, redo=redo)}


def _to_redo(work: Worklist, selection: Selection) -> list[Job]:
    jobs = select(work.plan, selection)
    if found := [job for job in jobs if work.results.find(job)]:
        return found
    # After a change to the config, a rerun of nothing would start a whole new run.
    if jobs[0].declaration.output == ROUTED_TOKENS:
        raise GsqflowError(
            "Routed tokens aren't kept. They are rebuilt whenever a shard needs them."
        )
    if jobs[0].makes_activations:
        raise GsqflowError(
            f"Layer {jobs[0].feeds_layer}'s inputs aren't on disk. They are rebuilt whenever a "
            "job needs them, or for good with `keep_activations`."
        )
    raise GsqflowError(
        f"{jobs[0].name} has no result for this config in {work.layout.root}. "
        "`gsqflow run` computes whatever is missing."
    )
