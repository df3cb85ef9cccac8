"""A job, and the key that names its result."""

from dataclasses import dataclass, field
from typing import Any

from gsqflow.config.groups import QK
from gsqflow.config.schema import Config
from gsqflow.config.text import SELF
from gsqflow.files import digest_of

# Raise a stage's number when its results change in meaning, so that old ones aren't reused.
STAGE_VERSIONS = {
    "preflight": 1,
    "tokenize": 1,
    "probe": 1,
    "allocate": 1,
    "capture": 1,
    "hessian": 1,
    "gptq": 1,
    "gumbel": 1,
    "route": 1,
    "expert_gptq": 1,
    "expert_gumbel": 1,
    "factorize": 1,
    "factor_train": 1,
    "pack": 1,
    "propagate": 1,
    "score": 1,
    "teacher": 1,
    "distill": 1,
    "export": 1,
    "evaluate": 1,
    "task": 1,
}
SHARD_STAGES = ("expert_gptq", "expert_gumbel")
FACTOR_STAGES = ("factorize", "factor_train")
# Those whose results last.
LAYER_STAGES = ("hessian", "gptq", "gumbel", *SHARD_STAGES, *FACTOR_STAGES, "pack")
PER_LAYER_STAGES = (*LAYER_STAGES, "probe", "route", "propagate", "score")
TRAINING_STAGES = ("gumbel", "expert_gumbel", "factor_train")  # of a layer
ACTIVATION_STAGES = ("capture", "route", "propagate")
CPU_STAGES = ("preflight", "tokenize", "allocate", "pack", "export")


@dataclass(frozen=True, eq=False)
class Job:
    name: str  # also the path of its log, and of its result unless that is activations
    stage: str
    key: str
    settings: dict[str, Any]
    layer: int | None = None
    shard: int | None = None
    reads: dict[str, "Job"] = field(default_factory=dict, repr=False)
    after: tuple["Job", ...] = field(default=(), repr=False)  # waited for, and not among `reads`
    # The results whose change makes this one stale. A layer's results don't list earlier
    # layers here, which is what lets one layer be recomputed without retraining the rest.
    depends: tuple["Job", ...] = field(default=(), repr=False)

    @property
    def makes_activations(self) -> bool:
        return self.stage in ACTIVATION_STAGES

    @property
    def uses_gpu(self) -> bool:
        if self.settings.get("server"):
            return False
        return self.stage not in CPU_STAGES or self.settings.get("kind") == SELF

    def processes(self, config: Config) -> int:
        """How many processes do the job, each with a GPU if it uses any."""
        if self.stage == "distill":
            return config.distill_processes
        on_windows = self.stage in TRAINING_STAGES and self.settings["steps"] and self.phase != QK
        return config.gpus if on_windows else 1

    def by_ray(self, config: Config) -> bool:
        return self.stage == "distill" and config.distill.launcher == "ray"

    def runs_elsewhere(self, config: Config) -> bool:
        """Whether a Ray cluster does the work, while the job only waits."""
        return self.by_ray(config) and bool(config.distill.ray_address)

    def is_distributed(self, config: Config) -> bool:
        return self.processes(config) > 1 or self.by_ray(config)

    def gpus(self, config: Config) -> int:
        """How many the job takes of its own machine's, if that has any."""
        here = self.uses_gpu and config.device != "cpu" and not self.runs_elsewhere(config)
        return self.processes(config) if here else 0

    @property
    def phase(self) -> str | None:
        """The part of a staged layer that the job works on."""
        return self.settings.get("phase")

    @property
    def allocation(self) -> "Job | None":
        """The job that chooses this one's bits, if one does."""
        return next((job for job in self.after if job.stage == "allocate"), None)

    @property
    def hub_sources(self) -> list[dict[str, Any]]:
        """The data sets that a `tokenize` job streams, for which it needs the network."""
        return [part for part in self.settings.get("parts", ()) if not part["files"]]

    @property
    def experts(self) -> range:
        """The experts of a shard's job."""
        return range(*self.settings["experts"])

    @property
    def feeds_layer(self) -> int:
        """The layer for which a job makes activations."""
        return 0 if self.layer is None else self.layer + (self.stage == "propagate")

    @property
    def upstream(self) -> tuple["Job", ...]:
        return (*self.reads.values(), *self.after)


def make_job(
    name: str,
    stage: str,
    settings: dict[str, Any],
    *,
    layer: int | None = None,
    shard: int | None = None,
    reads: dict[str, Job] | None = None,
    after: tuple[Job, ...] = (),
    lineage: str | None = None,
) -> Job:
    """Key a job by its settings and by what it reads, or by `lineage` in place of that."""
    reads = reads or {}
    depends = [job for job in reads.values() if not job.makes_activations]
    passes_on = stage in ACTIVATION_STAGES and "activations" in reads
    if passes_on:
        depends = [*reads["activations"].depends, *depends]
    upstream = lineage or [job.key for job in reads.values() if passes_on or job in depends]
    chosen_by = [job for job in after if job.stage == "allocate"]
    key = digest_of(
        stage, STAGE_VERSIONS[stage], layer, settings, upstream, *(job.key for job in chosen_by)
    )
    depends += chosen_by
    return Job(name, stage, key, settings, layer, shard, reads, after, tuple(depends))


def layer_job_name(layer: int, stage: str, part: int | str | None = None) -> str:
    """`part` is a shard's number, or a phase other than the layer's last."""
    suffix = "" if part is None else f"-{part:03d}" if isinstance(part, int) else f"-{part}"
    return f"layers/{layer:03d}/{stage}{suffix}"
