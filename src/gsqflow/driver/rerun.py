"""Which results a run is to recompute: those that `gsqflow rerun`, `-R`, `-f` or `-F` name.

The run itself sets them aside as it starts, so a mistyped flag or a dry run loses nothing.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from gsqflow.config.variants import pick
from gsqflow.display import console
from gsqflow.driver.real_files import makers_of
from gsqflow.driver.snakemake_internals import Snakemake
from gsqflow.errors import GsqflowError
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.selection import Selection, select
from gsqflow.planning.graph.stage import ROUTED_TOKENS
from gsqflow.store.worklist import Worklist

_VARIABLE = "GSQFLOW_RERUN"
MOST_NAMES = 8


def request(selection: Selection, variant: str | None) -> None:
    """Leave word for the Snakemake process that this one becomes."""
    os.environ[_VARIABLE] = json.dumps([variant, *selection])


def as_requested(
    works: Mapping[str, Worklist], snakemake: Snakemake, stages: Mapping[str, str]
) -> dict[str, Worklist]:
    """Return the worklists with all that the command line asks for counted as pending.

    `stages` gives the stage of each rule's command.
    """
    redo = {name: _forced(work, snakemake, stages) for name, work in works.items()}
    if _VARIABLE in os.environ:
        variant, *selection = json.loads(os.environ[_VARIABLE])
        jobs = _to_redo(pick(works, variant), Selection(*selection))
        redo[variant or ""].update(jobs)
    requested, targets = dict(works), snakemake.target_files
    for name, work in works.items():
        # Activations are otherwise made only for a job that reads them.
        jobs = [job for job in work.plan.jobs.values() if job.makes_activations]
        wanted = [job for job in jobs if str(work.layout.stamp(job)) in targets]
        missing = [file for file in targets if not Path(file).exists()]
        wanted += filter(work.is_dropped, makers_of(work, missing))
        if redo[name] or wanted:
            requested[name] = work.redoing(redo[name], wanted)
    return requested


def announce(works: Mapping[str, Worklist], dry_run: bool) -> None:
    for variant, work in works.items():
        names = [job.name for job in work.pending if job in work.redo]
        if names:  # a layer's other training is redone too, if its files weren't kept
            again = (job for job in work.pending if job.declaration.trains and work.is_dropped(job))
            layers = {job.layer for job in work.redo}
            names += [job.name for job in again if job.layer in layers and job not in work.redo]
        if len(names) > MOST_NAMES:
            names[MOST_NAMES - 1 :] = [f"and {len(names) - MOST_NAMES + 1} more"]
        if names:
            verb = "Would recompute" if dry_run else "Recomputing"
            prefix = f"{variant}: " if variant else ""
            console(stderr=True).print(f"{prefix}{verb} {', '.join(names)}.")


def _forced(work: Worklist, snakemake: Snakemake, stages: Mapping[str, str]) -> set[Job]:
    """Return the jobs that `-F`, `-R` or `-f` name, and that have a result to replace."""
    if snakemake.only_touches:  # `--touch -F` recomputes nothing, so it may set nothing aside
        return set()
    commands, files = snakemake.forced
    forced_stages = {stage for command, stage in stages.items() if command in commands}
    makers = makers_of(work, files)
    named = (job for job in work.plan.jobs.values() if job.stage in forced_stages or job in makers)
    return set(filter(work.results.find, named))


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
