"""The jobs that quantize one layer."""

from dataclasses import dataclass
from typing import Any

from gsqflow.config.groups import ATTENTION, MLP, QK, phases_of
from gsqflow.config.recipe import FORMAT_BITS, Gumbel, Quant, Recipe
from gsqflow.formats.widths import Width
from gsqflow.pipeline.choice import LayerChoice, expert_shards, pattern_settings, scheme_of
from gsqflow.pipeline.job import Job, layer_job_name, make_job
from gsqflow.pipeline.spec import Spec

FACTOR_SEQUENCES = 8  # enough to measure how loud each input is


@dataclass(frozen=True)
class LayerJobs:
    spec: Spec
    layer: int
    choice: LayerChoice
    lineage: str  # stands for the earlier layers in this one's keys
    activations: Job
    preflight: Job
    allocate: Job | None

    def under(self, recipe: Recipe) -> list[Job]:
        """Return the jobs in order. The last is `pack`."""
        if recipe.quant.is_factored:
            return self._factor_jobs(recipe)
        jobs = self._linear_jobs(recipe) if self.choice.linears else []
        trained = {"gumbel": jobs[-1]} if jobs else {}
        config, experts = self.spec.config, self.spec.model.shape.experts_of(self.layer)
        if experts and (scheme := scheme_of(config, self.layer, experts.module, recipe.quant)):
            jobs += self._expert_jobs(recipe, scheme, trained)
        shards = {job.name: job for job in jobs if job.stage == "expert_gumbel"}
        return [*jobs, self._job("pack", {"bits": recipe.quant.bits}, trained | shards)]

    def _factor_jobs(self, recipe: Recipe) -> list[Job]:
        config, inputs = self.spec.config, {"activations": self.activations}
        ranks = recipe.quant.model_dump(include={"bits", "residual", "kv_factor"})
        windows = min(recipe.hessian.sequences, config.data.sequences, FACTOR_SEQUENCES)
        settings = ranks | {"sequences": windows} | pattern_settings(config, self.layer, False)
        start = self._job("factorize", settings, inputs, lineage=self.lineage)
        training = recipe.gumbel.for_factors() | {"sign_gradient": recipe.quant.sign_gradient}
        trained = self._job("factor_train", training, {"factorize": start} | inputs)
        return [start, trained, self._job("pack", {}, {"factor_train": trained})]

    def _linear_jobs(self, recipe: Recipe) -> list[Job]:
        """Each phase hands on all that is trained so far, so the last one holds the whole layer.

        That one has the names that a joint layer's jobs have.
        """
        phases = phases_of(self.choice.linears) if recipe.phases == "staged" else [None]
        parts = {phase: phase and (MLP if phase == MLP else ATTENTION) for phase in phases}
        jobs: list[Job] = []
        earlier: dict[str, Job] = {}
        for part in dict.fromkeys(parts.values()):
            suffix = None if part == parts[phases[-1]] else part
            start = self._start_jobs(recipe, part, suffix, earlier)
            jobs += start.values()
            for phase in (phase for phase in phases if parts[phase] == part):
                reads = start if phase == QK else {"gptq": start["gptq"]}
                reads = reads | {"activations": self.activations} | earlier
                suffix = None if phase == phases[-1] else phase
                jobs.append(self._job("gumbel", self._training(recipe, phase), reads, suffix))
                earlier = {"earlier": jobs[-1]}
        return jobs

    def _start_jobs(
        self, recipe: Recipe, part: str | None, suffix: str | None, earlier: dict[str, Job]
    ) -> dict[str, Job]:
        config, own = self.spec.config, {"phase": part} if part else {}
        jobs, lineage = {}, earlier["earlier"].key if earlier else self.lineage
        patterns = pattern_settings(config, self.layer, with_bits=True)
        solving = _solving(recipe, recipe.quant) | patterns | own
        if recipe.solves or part == ATTENTION:
            taking = self._statistics(recipe) | pattern_settings(
                config, self.layer, with_bits=False
            )
            if recipe.hessian.sequential and recipe.solves:
                taking |= solving | {"sequential": True}  # it solves as it goes
            reads = {"activations": self.activations} | earlier
            jobs["hessian"] = self._job("hessian", taking | own, reads, suffix, lineage)
        return jobs | {
            "gptq": self._job("gptq", solving, dict(jobs), suffix, None if jobs else lineage)
        }

    def _training(self, recipe: Recipe, phase: str | None) -> dict[str, Any]:
        config, bits = self.spec.config, recipe.quant.bits
        gumbel = recipe.gumbel.on_hessian() if phase == QK else recipe.gumbel
        # Default rates differ by bits, so those of the layer's other widths are settings too.
        patterns = pattern_settings(config, self.layer, with_bits=True)
        widths = {rule["bits"] for rule in patterns.get("include", ())}
        widths |= {*patterns.get("allocation", {}).values()}
        widths |= {FORMAT_BITS.get(name) for name in patterns.get("formats", {}).values()}
        widths |= {*config.probe.bits} if self.allocate else set()
        others = sorted(widths - {None, bits}, key=str)
        settings = _training(gumbel, bits) | {f"{n}_bit": gumbel.resolved(n) for n in others}
        return settings | ({"phase": phase} if phase else {})

    def _expert_jobs(self, recipe: Recipe, scheme: Quant, trained: dict[str, Job]) -> list[Job]:
        route = self._job("route", {}, {"activations": self.activations} | trained)
        lineage = trained["gumbel"].key if trained else self.lineage
        solving = self._statistics(recipe) | _solving(recipe, scheme)
        starts, results = [], []
        for shard, experts in enumerate(expert_shards(self.spec.config, self.spec.model.shape)):
            own = {"experts": [experts.start, experts.stop]}
            # A shard reads `gumbel` only through its tokens, but is stale once that changes.
            reads = {"routed": route} | trained
            starts.append(self._job("expert_gptq", own | solving, reads, shard, lineage))
            training = own | _training(recipe.gumbel, scheme.bits)
            results.append(
                self._job("expert_gumbel", training, {"gptq": starts[-1]} | reads, shard)
            )
        return [route, *starts, *results]

    def _statistics(self, recipe: Recipe) -> dict[str, Any]:
        sequences = min(recipe.hessian.sequences, self.spec.config.data.sequences)
        alike = recipe.hessian.model_copy(update={"sequential": False, "sequences": sequences})
        return alike.keyed()

    def _job(
        self,
        stage: str,
        settings: dict[str, Any],
        reads: dict[str, Job],
        part: int | str | None = None,
        lineage: str | None = None,
    ) -> Job:
        needs_bits = stage in ("gptq", "gumbel", "pack") or "sequential" in settings
        allocate = self.allocate if needs_bits else None
        return make_job(
            layer_job_name(self.layer, stage, part),
            stage,
            settings,
            layer=self.layer,
            shard=part if isinstance(part, int) else None,
            reads=reads,
            after=(self.preflight, allocate) if allocate else (self.preflight,),
            lineage=lineage,
        )


def _solving(recipe: Recipe, scheme: Quant) -> dict[str, Any]:
    init = {} if recipe.solves else {"init": recipe.init}
    return scheme.keyed() | recipe.gptq.keyed() | init


def _training(gumbel: Gumbel, bits: Width) -> dict[str, Any]:
    return {"bits": bits} | gumbel.resolved(bits)
