"""The files of results that work as targets, and the jobs that make them."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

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


def makers_of(work: Worklist, files: Collection[str]) -> set[Job]:
    """Return the jobs whose real files or stamps are among these paths."""
    root = work.layout.root
    inside = (Path(file).relative_to(root) for file in files if Path(file).is_relative_to(root))
    makers = (job_of(work.plan, path.as_posix()) for path in inside)
    stamped = (
        job for job in work.plan.jobs.values() if files and str(work.layout.stamp(job)) in files
    )
    return set(filter(None, [*makers, *stamped]))


def require_job_of(work: Worklist, file: str, targets: Collection[str] = ()) -> Job:
    """Refuse a file that the config doesn't make, for one on disk would be another config's.

    `targets` are the paths that the command line names.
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
    # On the way to another target, a new result would be made and then dropped.
    is_spared = str(path) in targets and (len(targets) == 1 or work.results.find(job))
    if is_passing and not (is_spared or work.plan.config.keep_intermediates):
        raise GsqflowError(
            f"{path} isn't kept. Make it the only target, or set `keep_intermediates`."
        )
    made = {each.split("/")[0] for each in work.finished[job].files} if job in work.finished else ()
    if made and name not in (RECORD, *made):
        raise GsqflowError(f"With this config, {job.name} makes no {name}.")
    if job.stage in ("export", "evaluate") and file == name and work.is_held_back:
        job = work.plan.jobs["evaluate"]  # behind an earlier model, it appears only once scored
    return job


def _any_of(names: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, sorted(set(names))))})"
