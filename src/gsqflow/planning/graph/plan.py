"""A run's jobs, and finding those that a user names."""

from collections.abc import Iterable
from functools import cached_property

from gsqflow.config.groups import ATTENTION, QK, VO
from gsqflow.errors import GsqflowError
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.layers import PACK
from gsqflow.planning.graph.registry import CONSUMERS, STAGES
from gsqflow.planning.resolve.choice import LayerChoice, choose_layers
from gsqflow.planning.resolve.spec import Spec


class Plan:
    """The jobs that `build.make_plan` makes of a spec, or that a manifest lists."""

    def __init__(self, spec: Spec, jobs: Iterable[Job]) -> None:
        self.spec, self.config = spec, spec.config
        self.jobs = {job.name: job for job in jobs}  # each after all that it needs
        packs = (job.layer for job in self.jobs.values() if job.declaration is PACK)
        self.layers = [layer for layer in packs if layer is not None]

    @cached_property
    def choices(self) -> dict[int, LayerChoice]:
        return choose_layers(self.config, self.spec.model.shape)

    @property
    def model_digest(self) -> str:
        """That of the model which is quantized. A trained one goes by the key of its training."""
        trained = self.jobs.get("train/result")
        return trained.reads["train"].key if trained else self.spec.model.digest

    @property
    def signature(self) -> str:
        """One key for everything that decides the run's results."""
        return self.jobs["evaluate"].key

    def at_layer(self, layer: int | None) -> list[Job]:
        """Return a layer's jobs, or with None those of the whole model."""
        return self._by_layer.get(layer, [])

    def steps_to(self, consumer: str, layer: int | None) -> list[Job]:
        """Return a layer's job of that stage, after those whose results serve only it."""
        return [j for j in self.at_layer(layer) if consumer in (j.stage, j.declaration.consumer)]

    def dropped_by(self, job: Job) -> list[Job]:
        """Return the jobs whose files go once this one has its result."""
        if job.stage not in CONSUMERS or self.config.keep_intermediates:
            return []
        # Activations are made again even for jobs whose results then prove to stand.
        replays = (each for each in self.at_layer(job.layer) if each.makes_activations)
        read = {upstream for replay in replays for upstream in replay.upstream}
        steps = self.steps_to(job.stage, job.layer)
        return [step for step in steps if step.stage != job.stage and step not in read]

    @cached_property
    def _by_layer(self) -> dict[int | None, list[Job]]:
        by_layer: dict[int | None, list[Job]] = {}
        for job in self.jobs.values():
            by_layer.setdefault(job.layer, []).append(job)
        return by_layer

    def all_at(
        self,
        layer: int,
        stage: str | None = None,
        shard: int | None = None,
        phase: str | None = None,
    ) -> list[Job]:
        """Return a layer's jobs of one stage, or of all whose results last."""
        if stage is not None and not (stage in STAGES and STAGES[stage].per_layer):
            raise GsqflowError(f"A layer has no stage {stage}.")
        own = self.at_layer(layer)
        jobs = [
            j for j in own if (j.stage == stage if stage else j.declaration.holds_layer_tensors)
        ]
        if not jobs:
            quantized = f"layers {_spans(self.layers)}" if self.layers else "no layer"
            reason = (
                f"Its stages are {', '.join(dict.fromkeys(job.stage for job in own))}."
                if layer in self.layers
                else f"This config quantizes {quantized}."
            )
            raise GsqflowError(f"There is no {stage or 'such'} job for layer {layer}. {reason}")
        if phase is not None:
            jobs = _in_phase(jobs, phase)
        if shard is None:
            return jobs
        shards = sorted({job.shard for job in jobs if job.shard is not None})
        if shard not in shards:
            reason = f"has the shards {_spans(shards)}" if shards else "has no shards"
            raise GsqflowError(f"{' '.join(filter(None, [f'Layer {layer}', stage]))} {reason}.")
        return [job for job in jobs if job.shard == shard]

    def at(self, layer: int, stage: str, shard: int | None = None, phase: str | None = None) -> Job:
        """Return one job. Of a staged layer's, that is by default the last."""
        *others, job = self.all_at(layer, stage, shard, phase)
        if others and job.shard is not None:
            raise GsqflowError(f"{stage} runs in shards: give a shard from 0 to {len(others)}.")
        return job

    def inputs_of(self, layer: int) -> Job:
        """Return the job that makes the layer's input activations."""
        if not self.layers:
            raise GsqflowError("This config quantizes no layers, so it has no activations.")
        if layer not in range(self.layers[-1] + 1):
            raise GsqflowError(f"This config has activations for layers 0 to {self.layers[-1]}.")
        return self.at(layer - 1, "propagate") if layer else self.jobs["capture"]


def _in_phase(jobs: list[Job], phase: str) -> list[Job]:
    parts = (phase, ATTENTION) if phase in (QK, VO) else (phase,)
    if found := [job for job in jobs if job.phase in parts]:
        return found
    phases = ", ".join(dict.fromkeys(job.phase for job in jobs if job.phase))
    reason = f"The phases here are {phases}." if phases else "These jobs don't run in phases."
    raise GsqflowError(f"Layer {jobs[0].layer} has no such job in a phase {phase}. {reason}")


def _spans(numbers: list[int]) -> str:
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(f"{a} to {b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
