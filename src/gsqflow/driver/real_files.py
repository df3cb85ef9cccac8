"""The files of results that work as targets, and the jobs that make them."""

import re
from collections.abc import Iterable

from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import EXPORTS
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.graph.result_files import EXPERTS_TABLE, LOSSES
from gsqflow.store.layout import RECORD, result_patterns
from gsqflow.store.worklist import Worklist


def file_pattern() -> str:
    """Match the paths that any config's results have, and no file of a user's own."""
    folders = _any_of(result_patterns()).replace(r"\*", "[^/]+")
    files = _any_of([RECORD, *(name for stage in STAGES.values() for name in stage.files)])
    published = _any_of(name for stage in STAGES.values() for name in stage.published)
    return f"{folders}/{files}|{published}"


def job_of(plan: Plan, file: str) -> Job | None:
    """Return the job that would make `file`, which is a path within the output folder."""
    for job in plan.jobs.values():
        folder, _, name = file.partition(f"{job.name}/")
        is_inside = not folder and name in (RECORD, *job.declaration.files)
        if file in job.declaration.published or (is_inside and not job.makes_activations):
            return job
    return None


def require_job_of(work: Worklist, file: str, is_target: bool) -> Job:
    """Refuse a file that the config doesn't make, for one on disk would be another config's.

    `is_target` says whether the command line names it, and not a rule.
    """
    path, job = work.layout.root / file, job_of(work.plan, file)
    if job is None:
        raise GsqflowError(f"This config has no job that makes {path}.")
    name = file.removeprefix(f"{job.name}/")
    if any(e.path == name and e.name not in work.plan.config.export for e in EXPORTS.values()):
        raise GsqflowError(f"This config doesn't make {path}: add its format to `export`.")
    if name == EXPERTS_TABLE and not any(
        each.declaration.on_experts for each in work.plan.jobs.values()
    ):
        raise GsqflowError(f"This config quantizes no experts, so {job.name} makes no {name}.")
    is_passing = job.declaration.consumer and name not in (RECORD, LOSSES)
    if is_passing and not (is_target or work.plan.config.keep_intermediates):
        raise GsqflowError(f"{path} isn't kept. For a rule to read it, set `keep_intermediates`.")
    made = {each.split("/")[0] for each in work.finished[job].files} if job in work.finished else ()
    if made and name not in (RECORD, *made):
        raise GsqflowError(f"With this config, {job.name} makes no {name}.")
    if job.stage in ("export", "evaluate") and file == name and work.is_held_back:
        job = work.plan.jobs["evaluate"]  # behind an earlier model, it appears only once scored
    return job


def _any_of(names: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(set(names))))})"
