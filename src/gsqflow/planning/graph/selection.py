"""The jobs that `--layer`, `--stage`, `--shard` and `--phase` name."""

from typing import NamedTuple

from gsqflow.errors import GsqflowError
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.graph.train import TRAIN

ACTIVATIONS = "activations"  # a layer's inputs, whichever job makes them
SELECTABLE = (*STAGES, ACTIVATIONS)


class Selection(NamedTuple):
    layer: int | None = None
    stage: str | None = None
    shard: int | None = None
    phase: str | None = None


def select(plan: Plan, selection: Selection) -> list[Job]:
    layer, stage, shard, phase = selection
    if stage is not None and stage not in SELECTABLE:
        raise GsqflowError(f"There is no stage {stage}. The stages are {', '.join(SELECTABLE)}.")
    per_layer = stage == ACTIVATIONS or (stage is not None and STAGES[stage].per_layer)
    if layer is None:
        if stage is None:
            raise GsqflowError("Give --layer N, or --stage with a stage such as export.")
        if stage == TRAIN.name and phase and shard is None:
            return _stage_of_training(plan, phase)
        if per_layer or shard is not None or phase:
            flag = f"--stage {stage}" if per_layer else "--phase" if phase else "--shard"
            raise GsqflowError(f"{flag} needs --layer.")
        if jobs := [job for job in plan.jobs.values() if job.stage == stage]:
            return jobs
        raise GsqflowError(f"This config has no {stage} job.")
    if stage is not None and not per_layer:
        raise GsqflowError(f"{stage} runs once for the whole model; leave out --layer.")
    if stage == ACTIVATIONS:
        return [plan.inputs_of(layer)]
    return plan.all_at(layer, stage, shard, phase)


def _stage_of_training(plan: Plan, phase: str) -> list[Job]:
    jobs = select(plan, Selection(stage=TRAIN.name))
    if found := [job for job in jobs if job.phase == phase]:
        return found
    raise GsqflowError(f"Training has no phase {phase}, only 0 to {len(jobs) - 1}.")
