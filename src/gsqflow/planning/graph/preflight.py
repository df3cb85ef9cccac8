"""The stage that checks the model, and the plan against it, before any layer is trained."""

from collections.abc import Collection, Mapping
from typing import Any

from gsqflow.evaluation.tasks import ServedTasks, served_tasks
from gsqflow.export.declarations import GGUF
from gsqflow.files import digest_of
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import Stage, never
from gsqflow.planning.resolve.choice import patterns_of
from gsqflow.planning.resolve.spec import Spec
from gsqflow.planning.resolve.table_choices import quantized_tables

BFLOAT16_KL = "bfloat16_kl"  # among preflight's metrics
MOST_BFLOAT16_KL = 0.005  # a model that this type alone moves further is computed in float32


class PreflightSettings(Settings):
    model: str
    tasks: dict[str, list[str]]
    served: ServedTasks | None = None
    is_rewritten: bool = False  # in which case `recheck` holds the plan to the rewritten model
    plan: str  # a digest of what is checked against the model, which is done again if that changes


PREFLIGHT = Stage(name="preflight", settings=PreflightSettings, inputs=("match",), uses_gpu=never)


class RecheckSettings(Settings):
    plan: str
    extras: str  # the digest of the files that go into a GGUF file's header


RECHECK = Stage(
    name="recheck",
    settings=RecheckSettings,
    inputs=("match",),
    job_names="rewrite/check",
    uses_gpu=never,
)


def suits_bfloat16(preflight_metrics: Mapping[str, Any]) -> bool:
    kl = preflight_metrics.get(BFLOAT16_KL, 0)  # None where it isn't finite
    return kl is not None and kl <= MOST_BFLOAT16_KL


def preflight_job(spec: Spec, layers: Collection[int], match: Job | None, trim: Job | None) -> Job:
    """It waits for `trim`, so that the converter's whole file is gone before any layer starts."""
    config = spec.config
    tasks = {task: list(map(spec.digest_of_file, files)) for task, files in spec.tasks.items()}
    settings = PreflightSettings(
        model=spec.model.digest,
        tasks=tasks,
        served=served_tasks(config.eval, only_gguf=set(config.export) == {GGUF.name}),
        is_rewritten=bool(spec.rewriting),
        plan=_plan_digest(spec, layers, match),
    )
    reads = {"match": match} if match else {}
    return make_job(PREFLIGHT, settings, reads=reads, after=(trim,) if trim else ())


def recheck_job(spec: Spec, layers: Collection[int], match: Job | None, trim: Job | None) -> Job:
    plan = _plan_digest(spec, layers, match)
    settings = RecheckSettings(plan=plan, extras=spec.model.extras_digest)
    reads = {"match": match} if match else {}
    return make_job(
        RECHECK, settings, name=RECHECK.folders, reads=reads, after=(trim,) if trim else ()
    )


def _plan_digest(spec: Spec, layers: Collection[int], match: Job | None) -> str:
    config = spec.config
    return digest_of(
        {n: [config.recipe(n).quant.group_size, config.recipe(n).phases] for n in layers},
        config.model_dump(include={"include", "exclude", "trust_remote_code"}),
        sorted({group for groups in config.allocated.values() for group in groups}),
        spec.refined_digest,
        config.named_entries,
        [spec.digest_of_file(part) for parts in spec.baseline_files.values() for part in parts],
        GGUF.name in config.export,
        bool(config.tables or config.target_size),  # whether the embedding or the head has a say
        _changed_weights(spec, layers) if match else None,
    )


def _changed_weights(spec: Spec, layers: Collection[int]) -> str:
    """Return a digest of all that decides which weights the run replaces, and in which types."""
    config = spec.config
    recipes = [config.recipe(layer) for layer in layers]
    return digest_of(
        [patterns_of(config, layer).model_dump() for layer in layers],
        [[recipe.quant.model_dump(), recipe.gumbel.train_norms] for recipe in recipes],
        quantized_tables(config, spec.model.shape),
        [sorted(config.gguf.avoid), bool(config.distill.steps), config.chooses_types],
    )
