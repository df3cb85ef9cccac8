"""The stage that checks the model, and the plan against it, before any layer is trained."""

from collections.abc import Collection, Mapping
from typing import Any

from gsqflow.config.schema import Include
from gsqflow.export.declarations import GGUF
from gsqflow.files import digest_of
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import Stage, never
from gsqflow.planning.resolve.choice import patterns_of
from gsqflow.planning.resolve.spec import Spec
from gsqflow.planning.resolve.table_choices import quantized_tables

BFLOAT16_KL = "bfloat16_kl"  # among preflight's metrics, if its processor computes in that type
MOST_BFLOAT16_KL = 0.005


class PreflightSettings(Settings):
    model: str
    # These are keyed so that the plan is checked against the model again when they change.
    group_sizes: dict[int, int | str]
    include: list[Include]
    exclude: list[str]
    staged: list[int]
    allocated: list[str]
    trust_remote_code: bool
    gguf: str | None
    tasks: dict[str, list[str]]
    exports_gguf: bool
    tables: bool  # whether the embedding or the head has a say in the plan
    changed: str | None  # a digest of what the run replaces in a converter's file


PREFLIGHT = Stage(
    name="preflight",
    version=1,
    settings=PreflightSettings,
    inputs=("match",),
    folders="preflight",
    uses_gpu=never,
)


def suits_bfloat16(preflight_metrics: Mapping[str, Any]) -> bool:
    return bool(preflight_metrics.get(BFLOAT16_KL, 0) <= MOST_BFLOAT16_KL)


def preflight_job(spec: Spec, layers: Collection[int], match: Job | None) -> Job:
    config = spec.config
    settings = PreflightSettings(
        model=spec.model.digest,
        group_sizes={layer: config.recipe(layer).quant.group_size for layer in layers},
        include=config.include,
        exclude=config.exclude,
        staged=[layer for layer in layers if config.recipe(layer).phases == "staged"],
        allocated=sorted({group for groups in config.allocated.values() for group in groups}),
        trust_remote_code=config.trust_remote_code,
        gguf=spec.refined_digest,
        tasks={task: list(map(spec.digest_of_file, files)) for task, files in spec.tasks.items()},
        exports_gguf=GGUF.name in config.export,
        tables=bool(config.tables or config.target_size),
        changed=_changed_weights(spec, layers) if match else None,
    )
    return make_job(PREFLIGHT, settings, reads={"match": match} if match else {})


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
