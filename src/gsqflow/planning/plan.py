"""The graph of all jobs for a spec."""

from typing import Any

from gsqflow.config.schema import Recipe, Text
from gsqflow.errors import GsqflowError
from gsqflow.planning.jobs import LAYER_STAGES, Job, layer_job_name, make_job
from gsqflow.planning.spec import Spec


class Plan:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.config = spec, spec.config
        self.layers = self.config.quantized_layers(spec.model.shape.layers)
        self.jobs: dict[str, Job] = {}  # by name, each after all that it needs

        group_sizes = {str(n): self.config.recipe(n).quant.group_size for n in self.layers}
        checks = {"model": spec.model.digest, "group_sizes": group_sizes}
        preflight = self._add(make_job("preflight", "preflight", checks))
        calibration = self._add_tokens("calibration", self.config.data, {}, preflight)
        evaluation = self._add_tokens(
            "evaluation", self.config.eval, {"calibration": calibration}, preflight
        )
        # Waiting for the evaluation text finds its faults now, and not days later.
        capture = make_job(
            "capture", "capture", {}, reads={"tokens": calibration}, after=(evaluation,)
        )
        packs = self._add_layers(self._add(capture), preflight)

        formats = {"formats": self.config.export, "extras": spec.model.extras_digest}
        export = self._add(make_job("export", "export", formats, reads=packs))
        # The text's name is a setting here, because metrics.json states it.
        reads = {"export": export, "tokens": evaluation}
        self._add(make_job("evaluate", "evaluate", {"text": self.config.eval.name}, reads=reads))

    @property
    def signature(self) -> str:
        """One key for everything that decides the run's results."""
        return self.jobs["evaluate"].key

    def at(self, layer: int, stage: str) -> Job:
        if stage not in (*LAYER_STAGES, "propagate"):
            raise GsqflowError(f"A layer has no stage {stage}.")
        if layer_job_name(layer, stage) not in self.jobs:
            raise GsqflowError(
                f"There is no {stage} job for layer {layer}. "
                f"This config quantizes layers {self.layers[0]} to {self.layers[-1]}."
            )
        return self.jobs[layer_job_name(layer, stage)]

    def inputs_of(self, layer: int) -> Job:
        """Return the job that makes the layer's input activations."""
        if layer not in range(self.layers.stop):
            raise GsqflowError(f"This config has activations for layers 0 to {self.layers[-1]}.")
        return self.at(layer - 1, "propagate") if layer else self.jobs["capture"]

    def _add(self, job: Job) -> Job:
        self.jobs[job.name] = job
        return job

    def _add_tokens(self, split: str, text: Text, reads: dict[str, Job], preflight: Job) -> Job:
        settings = text.model_dump() | {
            "source": self.spec.text_digest(text.source),
            "kind": text.kind,
            "split": split,
            "model": self.spec.model.digest,
            "seed": self.config.seed,
        }
        if text.kind != ".jsonl":
            del settings["text_field"]
        job = make_job(f"tokens/{split}", "tokenize", settings, reads=reads, after=(preflight,))
        return self._add(job)

    def _add_layers(self, activations: Job, preflight: Job) -> dict[str, Job]:
        sequential = self.config.schedule == "sequential"
        lineage = activations.key  # stands for the earlier layers in a layer's keys
        packs: dict[str, Job] = {}
        for layer in range(self.layers.stop):
            reads = {"activations": activations}
            if layer in self.layers:
                recipe = self.config.recipe(layer)
                jobs = self._layer_jobs(layer, recipe, lineage, activations, preflight)
                pack = packs[str(layer)] = [self._add(job) for job in jobs][-1]
                if sequential:
                    reads["pack"] = pack
                    if getattr(recipe, "keep_later", False):
                        jobs = self._layer_jobs(layer, self.config, lineage, activations, preflight)
                    lineage = jobs[-1].key
            if layer + 1 < self.layers.stop:
                # A new set of activations waits until an old one's last reader has finished.
                oldest = packs.get(str(layer + 1 - self.config.max_activation_sets))
                after = (oldest,) if oldest and not sequential else ()
                name = layer_job_name(layer, "propagate")
                activations = self._add(
                    make_job(name, "propagate", {}, layer=layer, reads=reads, after=after)
                )
        return packs

    def _layer_jobs(
        self, layer: int, recipe: Recipe, lineage: str, activations: Job, preflight: Job
    ) -> list[Job]:
        def job(stage: str, settings: dict[str, Any], **reads: Job) -> Job:
            return make_job(
                layer_job_name(layer, stage),
                stage,
                settings,
                layer=layer,
                reads=reads,
                after=(preflight,),
                lineage=lineage if stage == "hessian" else None,
            )

        bits = {"bits": recipe.quant.bits}
        sequences = min(recipe.hessian.sequences, self.config.data.sequences)
        hessian = job("hessian", {"sequences": sequences}, activations=activations)
        gptq = job("gptq", recipe.quant.model_dump() | recipe.gptq.model_dump(), hessian=hessian)
        training = bits | recipe.gumbel.resolved(recipe.quant.bits)
        gumbel = job("gumbel", training, gptq=gptq, activations=activations)
        return [hessian, gptq, gumbel, job("pack", bits, gumbel=gumbel)]
