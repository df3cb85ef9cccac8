"""A job, and the key that names its result."""

from dataclasses import dataclass, field
from typing import Any

from gsqflow.config.schema import SELF
from gsqflow.files import digest_of

# Raise a stage's number when its results change in meaning, so that old ones aren't reused.
STAGE_VERSIONS = {
    "preflight": 1,
    "tokenize": 1,
    "capture": 1,
    "hessian": 1,
    "gptq": 1,
    "gumbel": 1,
    "pack": 1,
    "propagate": 1,
    "export": 1,
    "evaluate": 1,
}
LAYER_STAGES = ("hessian", "gptq", "gumbel", "pack")
GPU_STAGES = ("capture", "hessian", "gptq", "gumbel", "propagate", "evaluate")


@dataclass(frozen=True, eq=False)
class Job:
    name: str  # also the path of its log, and of its result unless that is activations
    stage: str
    key: str
    settings: dict[str, Any]
    layer: int | None = None
    reads: dict[str, "Job"] = field(default_factory=dict, repr=False)
    after: tuple["Job", ...] = field(default=(), repr=False)  # only wait for these
    # The results whose change makes this one stale. A layer's results don't list earlier
    # layers here, which is what lets one layer be recomputed without retraining the rest.
    depends: tuple["Job", ...] = field(default=(), repr=False)

    @property
    def makes_activations(self) -> bool:
        return self.stage in ("capture", "propagate")

    @property
    def uses_gpu(self) -> bool:
        return self.stage in GPU_STAGES or self.settings.get("kind") == SELF

    @property
    def feeds_layer(self) -> int:
        """The layer whose inputs a `capture` or `propagate` job makes."""
        return 0 if self.layer is None else self.layer + 1

    @property
    def upstream(self) -> tuple["Job", ...]:
        return (*self.reads.values(), *self.after)


def make_job(
    name: str,
    stage: str,
    settings: dict[str, Any],
    *,
    layer: int | None = None,
    reads: dict[str, Job] | None = None,
    after: tuple[Job, ...] = (),
    lineage: str | None = None,
) -> Job:
    """Key a job by its settings and by what it reads, or by `lineage` in place of that."""
    reads = reads or {}
    depends = [job for job in reads.values() if not job.makes_activations]
    if stage == "propagate":
        depends = [*reads["activations"].depends, *depends]
    upstream = lineage or [
        job.key for job in reads.values() if stage == "propagate" or job in depends
    ]
    key = digest_of(stage, STAGE_VERSIONS[stage], layer, settings, upstream)
    return Job(name, stage, key, settings, layer, reads, after, tuple(depends))


def layer_job_name(layer: int, stage: str) -> str:
    return f"layers/{layer:03d}/{stage}"
