"""The jobs that quantize one layer."""

from dataclasses import dataclass
from typing import Any

from gsqflow.config.schema import Quant, Recipe
from gsqflow.planning.choice import LayerChoice, expert_shards, pattern_settings, scheme_of
from gsqflow.planning.jobs import Job, layer_job_name, make_job
from gsqflow.planning.spec import Spec


@dataclass(frozen=True)
class LayerJobs:
    spec: Spec
    layer: int
    choice: LayerChoice
    lineage: str  # stands for the earlier layers in this one's keys
    activations: Job
    preflight: Job

    def under(self, recipe: Recipe) -> list[Job]:
        """Return the jobs in order. The last is `pack`."""
        jobs = self._linear_jobs(recipe) if self.choice.linears else []
        trained = {"gumbel": jobs[-1]} if jobs else {}
        config, experts = self.spec.config, self.spec.model.shape.experts_of(self.layer)
        if experts and (scheme := scheme_of(config, self.layer, experts.module, recipe.quant)):
            jobs += self._expert_jobs(recipe, scheme, trained)
        shards = {job.name: job for job in jobs if job.stage == "expert_gumbel"}
        return [*jobs, self._job("pack", {"bits": recipe.quant.bits}, trained | shards)]

    def _linear_jobs(self, recipe: Recipe) -> list[Job]:
        config, activations = self.spec.config, {"activations": self.activations}
        taking = self._sequences(recipe) | pattern_settings(config, self.layer, with_bits=False)
        hessian = self._job("hessian", taking, activations, lineage=self.lineage)

        patterns = pattern_settings(config, self.layer, with_bits=True)
        solving = recipe.quant.model_dump() | recipe.gptq.model_dump() | patterns
        gptq = self._job("gptq", solving, {"hessian": hessian})

        training = _training(recipe, recipe.quant.bits)
        # Default rates differ by bits, so those of a pattern's bits are settings too.
        widths = {rule["bits"] for rule in patterns.get("include", ())} - {None, recipe.quant.bits}
        training |= {f"{bits}_bit": recipe.gumbel.resolved(bits) for bits in sorted(widths)}
        return [hessian, gptq, self._job("gumbel", training, {"gptq": gptq} | activations)]

    def _expert_jobs(self, recipe: Recipe, scheme: Quant, trained: dict[str, Job]) -> list[Job]:
        route = self._job("route", {}, {"activations": self.activations} | trained)
        lineage = trained["gumbel"].key if trained else self.lineage
        solving = self._sequences(recipe) | scheme.model_dump() | recipe.gptq.model_dump()
        starts, results = [], []
        for shard, experts in enumerate(expert_shards(self.spec.config, self.spec.model.shape)):
            own = {"experts": [experts.start, experts.stop]}
            # A shard reads `gumbel` only through its tokens, but is stale once that changes.
            reads = {"routed": route} | trained
            starts.append(self._job("expert_gptq", own | solving, reads, shard, lineage))
            training = own | _training(recipe, scheme.bits)
            results.append(
                self._job("expert_gumbel", training, {"gptq": starts[-1]} | reads, shard)
            )
        return [route, *starts, *results]

    def _sequences(self, recipe: Recipe) -> dict[str, Any]:
        return {"sequences": min(recipe.hessian.sequences, self.spec.config.data.sequences)}

    def _job(
        self,
        stage: str,
        settings: dict[str, Any],
        reads: dict[str, Job],
        shard: int | None = None,
        lineage: str | None = None,
    ) -> Job:
        return make_job(
            layer_job_name(self.layer, stage, shard),
            stage,
            settings,
            layer=self.layer,
            shard=shard,
            reads=reads,
            after=(self.preflight,),
            lineage=lineage,
        )


def _training(recipe: Recipe, bits: int) -> dict[str, Any]:
    return {"bits": bits} | recipe.gumbel.resolved(bits)
