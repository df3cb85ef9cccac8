"""A job, and the key that names its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gsqflow.config.schema import Config
from gsqflow.config.text import GENERATED
from gsqflow.files import digest_of
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import LAYER_INPUTS, KeyedValues, Launch, Stage


@dataclass(frozen=True, eq=False)
class Job:
    name: str  # also the path of its log, and of its result unless that is activations
    declaration: Stage = field(repr=False)
    key: str
    settings: KeyedValues
    layer: int | None = None
    shard: int | None = None
    # By role. Where several have one role, each is under `ROLE/NUMBER`.
    reads: dict[str, "Job"] = field(default_factory=dict, repr=False)
    after: tuple["Job", ...] = field(default=(), repr=False)  # waited for, and not among `reads`
    # The results whose change makes this one stale. A layer's results don't list earlier
    # layers here, which is what lets one layer be recomputed without retraining the rest.
    depends: tuple["Job", ...] = field(default=(), repr=False)
    # Settings that are in the keys of earlier jobs, from which this one's key follows.
    inherited: KeyedValues = field(default_factory=dict, repr=False)

    @property
    def stage(self) -> str:
        return self.declaration.name

    @property
    def makes_activations(self) -> bool:
        return self.declaration.makes_activations

    @property
    def uses_gpu(self) -> bool:
        return self.declaration.uses_gpu(self.settings)

    def launch(self, config: Config) -> Launch:
        return self.declaration.launch(self.settings, config)

    def gpus(self, config: Config) -> int:
        """How many the job takes of its own machine's, if that has any."""
        launch = self.launch(config)
        here = self.uses_gpu and config.device != "cpu" and not launch.ray_address
        return launch.processes if here else 0

    def typed_settings(self) -> Settings:
        """Return all that the stage is told of the config."""
        kind, place = self.declaration.settings, {"layer": self.layer, "shard": self.shard}
        wanted = {name: value for name, value in place.items() if name in kind.model_fields}
        return kind.model_validate(self.inherited | self.settings | wanted)

    def inputs(self, role: str) -> list["Job"]:
        return [job for name, job in self.reads.items() if name.partition("/")[0] == role]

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
        parts = self.settings.get("parts", ())
        return [part for part in parts if not part["files"] and part["source"] not in GENERATED]

    @property
    def experts(self) -> range:
        """The experts of a shard's job."""
        return range(*self.settings["experts"])

    @property
    def feeds_layer(self) -> int:
        """The layer for which a job makes activations."""
        return 0 if self.layer is None else self.layer + (self.declaration.output == LAYER_INPUTS)

    @property
    def upstream(self) -> tuple["Job", ...]:
        return (*self.reads.values(), *self.after)


def make_job(
    stage: Stage,
    settings: KeyedValues,
    *,
    name: str | None = None,
    layer: int | None = None,
    part: int | str | None = None,
    reads: dict[str, Job] | None = None,
    after: tuple[Job, ...] = (),
    inherited: KeyedValues | None = None,
    lineage: str | None = None,
) -> Job:
    """Key a job by its settings and by what it reads, or by `lineage` in place of that.

    `part` is a shard's number, or a phase other than the layer's last.
    """
    reads = reads or {}
    assert all(role.partition("/")[0] in stage.inputs for role in reads), (stage.name, [*reads])
    depends = [job for job in reads.values() if not job.makes_activations]
    keyed_by = depends
    if stage.makes_activations and "activations" in reads:
        depends, keyed_by = [*reads["activations"].depends, *depends], list(reads.values())
    upstream = lineage or [job.key for job in keyed_by]
    chosen_by = [job for job in after if job.stage == "allocate"]
    key = digest_of(
        stage.name, stage.version, layer, settings, upstream, *(job.key for job in chosen_by)
    )
    if layer is not None:
        suffix = "" if part is None else f"-{part:03d}" if isinstance(part, int) else f"-{part}"
        name = f"layers/{layer:03d}/{stage.name}{suffix}"
    return Job(
        name=name or stage.name,
        declaration=stage,
        key=key,
        settings=settings,
        layer=layer,
        shard=part if isinstance(part, int) else None,
        reads=reads,
        after=after,
        depends=(*depends, *chosen_by),
        inherited=inherited or {},
    )


def numbered(role: str, jobs: Mapping[int, Job]) -> dict[str, Job]:
    """Return the `reads` for several jobs of one role."""
    return {f"{role}/{number}": job for number, job in jobs.items()}
