"""The stages that put an equivalent model in the place of the user's, for all that quantizes.

Texts and baselines go by the user's own model, and so do the scores.
"""

from collections.abc import Mapping
from dataclasses import replace

from gsqflow.files import digest_of
from gsqflow.models.rewrite.families import Width
from gsqflow.planning.graph.job import Job, changed, make_job
from gsqflow.planning.graph.settings import Calibration, Settings
from gsqflow.planning.graph.stage import Stage, never
from gsqflow.planning.graph.texts import calibration_of
from gsqflow.planning.resolve.spec import Spec

IS_PROVED = "is_proved"  # among the metrics of both stages


class RewriteSettings(Settings):
    widths: list[Width]
    calibration: Calibration


REWRITE = Stage(
    name="rewrite",
    version=2,
    mended="a whole copy of the model was stored",
    settings=RewriteSettings,
    inputs=("tokens",),
    job_names="rewrite/weights",
)


class RewrittenSettings(Settings):
    extras: list[str | None]  # the digests of the source's files that are copied
    trust_remote_code: bool
    is_needed: bool


REWRITTEN = Stage(
    name="rewritten",
    settings=RewrittenSettings,
    inputs=("rewrite",),
    job_names="rewrite/result",
    uses_gpu=never,
)


def with_rewrite(
    spec: Spec, jobs: list[Job], tokens: Mapping[str, Job], checking: list[Job], moved: list[Job]
) -> list[Job]:
    """Put the rewrite ahead of those `jobs` that are `moved` to its model, and key them by it.

    `checking` are the jobs that come between: those for the base file, and then `recheck`.
    """
    weights, rewritten = _rewrite_jobs(spec, tokens)
    start = jobs.index(moved[0])
    ordered = [*jobs[:start], weights, rewritten, *checking, *jobs[start:]]
    names, new = {job.name for job in (*checking, *moved)}, dict[str, Job]()

    def on_rewritten(job: Job) -> Job:
        if job.name in names:
            waits = (new[name] for name in (rewritten.name, checking[-1].name) if name in new)
            key, depends = digest_of(job.key, weights.key), (new[weights.name], *job.depends)
            job = replace(job, key=key, after=(*waits, *job.after), depends=depends)
        new[job.name] = job
        return job

    return changed(ordered, on_rewritten)


def _rewrite_jobs(spec: Spec, tokens: Mapping[str, Job]) -> tuple[Job, Job]:
    """The first decides the weights. The second adds the other files, which no layer depends on."""
    assert spec.rewriting
    widths, text = sorted(spec.rewriting.widths), tokens["calibration"]
    settings = RewriteSettings(widths=widths, calibration=calibration_of(tokens))
    weights = make_job(
        REWRITE,
        settings,
        name=REWRITE.folders,
        reads={"tokens": text},
        after=(tokens["evaluation"],),
    )
    files = RewrittenSettings(
        extras=[spec.model.extras_digest, spec.model.card_digest],
        trust_remote_code=spec.config.trust_remote_code,
        is_needed=spec.rewriting.is_needed,
    )
    return weights, make_job(REWRITTEN, files, name=REWRITTEN.folders, reads={"rewrite": weights})
