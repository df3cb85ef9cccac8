"""The graph of all jobs for a spec."""

from gsqflow.config.groups import ATTENTION, QK, VO
from gsqflow.config.text import Text
from gsqflow.errors import GsqflowError
from gsqflow.files import digest_of
from gsqflow.pipeline.budget import has_free_groups
from gsqflow.pipeline.choice import choose_layers, pattern_settings
from gsqflow.pipeline.final_jobs import FinalJobs
from gsqflow.pipeline.job import LAYER_STAGES, PER_LAYER_STAGES, Job, layer_job_name, make_job
from gsqflow.pipeline.layer_jobs import LayerJobs
from gsqflow.pipeline.spec import Spec
from gsqflow.pipeline.text_keys import text_settings


class Plan:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.config = spec, spec.config
        self.choices = choose_layers(self.config, spec.model.shape)
        self.layers = list(self.choices)
        self.jobs: dict[str, Job] = {}  # by name, each after all that it needs

        # Settings at their defaults are left out, so that adding one changes no earlier key.
        trust = self.config.model_dump(include={"trust_remote_code"}, exclude_defaults=True)
        patterns = self.config.model_dump(include={"include", "exclude"}, exclude_defaults=True)
        group_sizes = {str(n): self.config.recipe(n).quant.group_size for n in self.layers}
        checks = {"model": spec.model.digest, "group_sizes": group_sizes} | patterns | trust
        if staged := [n for n in self.layers if self.config.recipe(n).phases == "staged"]:
            checks["staged"] = staged
        if self.config.allocated:
            checks["allocated"] = sorted(
                {n for each in self.config.allocated.values() for n in each}
            )
        start = self.config.start_file
        refined = {"gguf": spec.digest_of_file(start)} if start else {}
        tasks = {name: list(map(spec.digest_of_file, files)) for name, files in spec.tasks.items()}
        further = {"tasks": tasks, "exports_gguf": "gguf" in self.config.export}
        checks |= refined | {key: value for key, value in further.items() if value}
        preflight = self._add(make_job("preflight", "preflight", checks))
        calibration = self._add_tokens("calibration", self.config.data, {}, preflight)
        evaluation = self._add_tokens(
            "evaluation", self.config.eval, {"calibration": calibration}, preflight
        )
        texts = {"calibration": calibration, "evaluation": evaluation}
        own_text = self.config.distill_text
        distillation_tokens = own_text and self._add_tokens(
            "distillation", own_text, texts, preflight
        )
        allocate = self._add_allocation(calibration, evaluation)
        # Waiting for the other texts finds their faults now, and not days later.
        waits = (evaluation, distillation_tokens) if distillation_tokens else (evaluation,)
        capture = make_job(
            "capture", "capture", refined, reads={"tokens": calibration}, after=waits
        )
        packs = self._add_layers(self._add(capture), preflight, allocate)
        ending = FinalJobs(spec, self.choices, packs, evaluation, allocate)
        for job in ending.all(distillation_tokens or calibration):
            self._add(job)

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
        if stage not in (*PER_LAYER_STAGES, None):
            raise GsqflowError(f"A layer has no stage {stage}.")
        own = [job for job in self.jobs.values() if job.layer == layer]
        jobs = [job for job in own if job.stage in ((stage,) if stage else LAYER_STAGES)]
        if not jobs:
            reason = (
                f"Its stages are {', '.join(dict.fromkeys(job.stage for job in own))}."
                if layer in self.layers
                else f"This config quantizes layers {_spans(self.layers)}."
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
        if layer not in range(self.layers[-1] + 1):
            raise GsqflowError(f"This config has activations for layers 0 to {self.layers[-1]}.")
        return self.at(layer - 1, "propagate") if layer else self.jobs["capture"]

    def _add(self, job: Job) -> Job:
        self.jobs[job.name] = job
        return job

    def _add_tokens(self, split: str, text: Text, reads: dict[str, Job], preflight: Job) -> Job:
        settings = text_settings(self.spec, text)
        settings |= {"split": split, "model": self.spec.model.digest, "seed": self.config.seed}
        # Other evaluation text remakes these windows, and what follows only if they then differ.
        lineage = reads["calibration"].key if split == "distillation" else None
        name, after = f"tokens/{split}", (preflight,)
        job = make_job(name, "tokenize", settings, reads=reads, after=after, lineage=lineage)
        return self._add(job)

    def _add_allocation(self, calibration: Job, evaluation: Job) -> Job | None:
        """Add a probe for each layer, and the job that chooses bits from what they measure."""
        config, data = self.config, self.config.data
        linears = {n: choice.linears for n, choice in self.choices.items() if choice.linears}
        if not config.target_bits or not any(
            has_free_groups(config, *each) for each in linears.items()
        ):
            return None
        # The routed experts' bits follow from the target, and no probe goes by them.
        routed = self.spec.model.shape.experts
        table = {
            layer: {name: bits for name, bits in own.items() if not routed or name != routed.module}
            for layer, own in config.allocated.items()
        }
        probed, probes = config.model_copy(update={"allocation": table}), {}
        for layer in linears:
            recipe = config.recipe(layer)
            settings = {
                "candidates": config.probe.bits,
                "sequences": min(config.probe.sequences, data.sequences),
                "windows": min(config.probe.windows, data.held_out),
                "fixed": recipe.quant.bits if recipe.quant.bits != config.quant.bits else None,
                "limit_outliers": recipe.hessian.limit_outliers,
                **{key: value for key, value in recipe.quant.keyed().items() if key != "bits"},
                **recipe.gptq.keyed(),
                **pattern_settings(probed, layer, with_bits=True),
            }
            name, reads = layer_job_name(layer, "probe"), {"tokens": calibration}
            probe = make_job(name, "probe", settings, layer=layer, reads=reads, after=(evaluation,))
            probes[str(layer)] = self._add(probe)
        experts = {str(n): each.experts.bits for n, each in self.choices.items() if each.experts}
        settings = {"target_bits": config.target_bits, "expert_bits": experts}
        return self._add(make_job("allocate", "allocate", settings, reads=probes))

    def _add_layers(self, activations: Job, preflight: Job, allocate: Job | None) -> dict[str, Job]:
        sequential = self.config.schedule == "sequential"
        one_stream = {"streams": 1} if sequential and self.config.streams == 1 else {}
        lineage = activations.key
        packs: dict[str, Job] = {}
        for layer in range(self.layers[-1] + 1):
            reads = {"activations": activations}
            if choice := self.choices.get(layer):
                recipe = self.config.recipe(layer)
                own = LayerJobs(self.spec, layer, choice, lineage, activations, preflight, allocate)
                pack = packs[str(layer)] = [self._add(job) for job in own.under(recipe)][-1]
                if sequential:
                    reads["pack"] = pack
                    spared = getattr(recipe, "keep_later", False)
                    lineage = (own.under(self.config)[-1] if spared else pack).key
                    lineage = digest_of(lineage, one_stream) if one_stream else lineage
            if layer < self.layers[-1]:
                # A new set of activations waits until an old one's last reader has finished.
                oldest = packs.get(str(layer + 1 - self.config.max_activation_sets))
                after = (oldest,) if oldest and not sequential else ()
                name = layer_job_name(layer, "propagate")
                settings = one_stream if "pack" in reads else {}
                activations = self._add(
                    make_job(name, "propagate", settings, layer=layer, reads=reads, after=after)
                )
        return packs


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
