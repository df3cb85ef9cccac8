"""The graph of all jobs for a spec."""

from functools import cached_property

from gsqflow.config.groups import ATTENTION, QK, VO
from gsqflow.config.schema import HEAD, TABLES
from gsqflow.errors import GsqflowError
from gsqflow.files import digest_of
from gsqflow.planning.cost.sizes import Sizes
from gsqflow.planning.graph.final_jobs import FinalJobs
from gsqflow.planning.graph.first_jobs import (
    allocation_jobs,
    base_jobs,
    calibration_of,
    capture_job,
    preflight_job,
    table_jobs,
    token_jobs,
)
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.layers import PACK, PROPAGATE
from gsqflow.planning.graph.method import LayerJobs
from gsqflow.planning.graph.methods import method_of
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.graph.train_jobs import after_training, as_trained, train_jobs
from gsqflow.planning.resolve.choice import choose_layers
from gsqflow.planning.resolve.spec import Spec


class Plan:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.config = spec, spec.config
        self.choices = choose_layers(self.config, spec.model.shape)
        self.layers = list(self.choices)

        training = train_jobs(spec)
        spec = as_trained(spec, training[-1]) if training else spec
        self.model_digest = spec.model.digest  # of the model that is quantized
        examples = training[0] if spec.trains_on_examples else None
        base = base_jobs(spec)
        preflight = preflight_job(spec, self.layers, base.get("match"))
        tokens = token_jobs(spec, preflight, examples)
        choosing = allocation_jobs(spec, self.choices, tokens, base.get("match"))
        allocate = choosing[-1] if choosing else None
        ends = table_jobs(spec, tokens, allocate)
        tables = {job.stage: job for job in ends if job.stage in TABLES}
        layers = self._layer_jobs(preflight, tokens, tables, allocate) if self.layers else []
        packs = dict(zip(self.layers, (j for j in layers if j.declaration is PACK), strict=True))
        ending = FinalJobs(
            spec, self.choices, packs, tables, tokens, allocate, base, examples
        ).all()
        texts = [each for job in tokens.values() for each in (*job.inputs("conversations"), job)]
        jobs = [*base.values(), preflight, *texts, *choosing, *ends, *layers, *ending]
        if training:
            jobs = [*training, *after_training(jobs, training[-1])]
        self.jobs = {job.name: job for job in jobs}  # each after all that it needs

    @cached_property
    def sizes(self) -> Sizes:
        shape, allocates = self.spec.model.shape, "allocate" in self.jobs
        return Sizes(self.config, shape, self.choices, allocates, self.spec.refined_parts)

    @property
    def signature(self) -> str:
        """One key for everything that decides the run's results."""
        return self.jobs["evaluate"].key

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
        own = [job for job in self.jobs.values() if job.layer == layer]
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

    def _layer_jobs(
        self, preflight: Job, tokens: dict[str, Job], tables: dict[str, Job], allocate: Job | None
    ) -> list[Job]:
        config, method = self.config, method_of(self.config)
        sequential = config.schedule == "sequential"
        one_stream = {"streams": 1} if sequential and config.streams == 1 else {}
        activations = capture_job(self.spec, tokens, tables)
        jobs, lineage = [activations], activations.key
        packs: dict[int, Job] = {}
        for layer in range(self.layers[-1] + 1):
            reads = {"activations": activations}
            if choice := self.choices.get(layer):
                place = LayerJobs(
                    config=config,
                    shape=self.spec.model.shape,
                    layer=layer,
                    choice=choice,
                    lineage=lineage,
                    activations=activations,
                    preflight=preflight,
                    allocate=allocate,
                    head=tables.get(HEAD) if layer == self.spec.model.shape.layers - 1 else None,
                    calibration=calibration_of(tokens),
                )
                recipe = config.recipe(layer)
                jobs += method.jobs(place, recipe)
                packs[layer] = jobs[-1]
                if sequential:
                    reads["pack"] = packs[layer]
                    spared = getattr(recipe, "keep_later", False)
                    lineage = (method.jobs(place, config)[-1] if spared else packs[layer]).key
                    lineage = digest_of(lineage, one_stream) if one_stream else lineage
            if layer < self.layers[-1]:
                # A new set of activations waits until an old one's last reader has finished.
                oldest = packs.get(layer + 1 - config.max_activation_sets)
                after = (oldest,) if oldest and not sequential else ()
                settings = one_stream if "pack" in reads else {}
                activations = make_job(PROPAGATE, settings, layer=layer, reads=reads, after=after)
                jobs.append(activations)
        return jobs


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
