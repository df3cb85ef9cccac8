"""The jobs that `--layer`, `--stage` and `--shard` name."""

from gsqflow.errors import GsqflowError
from gsqflow.planning.jobs import LAYER_STAGES, STAGE_VERSIONS, Job
from gsqflow.planning.plan import Plan

ACTIVATIONS = "activations"  # a layer's inputs, whichever job makes them
STAGES = (*STAGE_VERSIONS, ACTIVATIONS)


def select(plan: Plan, layer: int | None, stage: str | None, shard: int | None = None) -> list[Job]:
    if stage is not None and stage not in STAGES:
        raise GsqflowError(f"There is no stage {stage}. The stages are {', '.join(STAGES)}.")
    per_layer = stage in (*LAYER_STAGES, "route", "propagate", ACTIVATIONS)
    if layer is None:
        if stage is None:
            raise GsqflowError("Give --layer N, or --stage with a stage such as export.")
        if per_layer or shard is not None:
            raise GsqflowError(f"{f'--stage {stage}' if per_layer else '--shard'} needs --layer.")
        return [job for job in plan.jobs.values() if job.stage == stage]
    if stage is not None and not per_layer:
        raise GsqflowError(f"{stage} runs once for the whole model; leave out --layer.")
    return [plan.inputs_of(layer)] if stage == ACTIVATIONS else plan.all_at(layer, stage, shard)
