"""A job, and the key that names its result."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gsqflow.config.schema import Config
from gsqflow.files import digest_of
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import LAYER_INPUTS, Launch, Stage


@dataclass(frozen=True, eq=False, kw_only=True)
class Job:
    name: str  # also the path of its log, and of its result unless that is activations
    declaration: Stage = field(repr=False)
    key: str
    version: int  # of its stage, which is an older one for some stored results
    settings: Any = None  # of the stage's own type; a job that is read from a manifest has none
    layer: int | None = None
    shard: int | None = None
    phase: str | None = None  # the part of a staged layer, or the stage of a curriculum
    # By role. Where several have one role, each is under `ROLE/NUMBER`.
    reads: dict[str, "Job"] = field(default_factory=dict, repr=False)
    after: tuple["Job", ...] = field(default=(), repr=False)  # waited for, and not among `reads`
    # The results whose change makes this one stale. A layer's results don't list earlier
    # layers here, which is what lets one layer be recomputed without retraining the rest.
    depends: tuple["Job", ...] = field(default=(), repr=False)
    # The names of those among `depends` that an earlier release made this result without.
    unread: frozenset[str] = field(default=frozenset(), repr=False)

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
        """Return how many the job takes of its own machine's, if that has any."""
        launch = self.launch(config)
        here = self.uses_gpu and config.device != "cpu" and not launch.ray_address
        return launch.processes if here else 0

    def inputs(self, role: str) -> list["Job"]:
        return [job for name, job in self.reads.items() if name.partition("/")[0] == role]

    @property
    def allocation(self) -> "Job | None":
        """The job that chooses this one's bits, if one does."""
        return next((job for job in self.after if job.stage == "allocate"), None)

    @property
    def feeds_layer(self) -> int:
        """The layer for which a job makes activations."""
        return 0 if self.layer is None else self.layer + (self.declaration.output == LAYER_INPUTS)

    @property
    def upstream(self) -> tuple["Job", ...]:
        return (*self.reads.values(), *self.after)


def make_job(
    stage: Stage,
    settings: Settings,
    *,
    name: str | None = None,
    layer: int | None = None,
    part: int | str | None = None,
    reads: dict[str, Job] | None = None,
    after: tuple[Job, ...] = (),
    lineage: str | None = None,
) -> Job:
    """Key a job by its settings and by what it reads, or by `lineage` in place of that.

    `part` is a shard's number, or a phase other than the layer's last.
    """
    reads = dict(reads or {})  # which the caller may go on to add to
    assert type(settings) is stage.settings, stage.name
    assert all(role.partition("/")[0] in stage.inputs for role in reads), (stage.name, [*reads])
    depends = [job for job in reads.values() if not job.makes_activations]
    keyed_by = depends
    if stage.makes_activations and "activations" in reads:
        depends, keyed_by = [*reads["activations"].depends, *depends], list(reads.values())
    chosen_by = [job for job in after if job.stage == "allocate"]
    upstream = [lineage or [job.key for job in keyed_by], [job.key for job in chosen_by]]
    if layer is not None:
        suffix = "" if part is None else f"-{part:03d}" if isinstance(part, int) else f"-{part}"
        name = f"layers/{layer:03d}/{stage.name}{suffix}"
    return Job(
        name=name or stage.name,
        declaration=stage,
        key=digest_of(stage.name, stage.version, layer, settings.model_dump(mode="json"), upstream),
        version=stage.version,
        settings=settings,
        layer=layer,
        shard=part if isinstance(part, int) else None,
        phase=getattr(settings, "phase", None),
        reads=reads,
        after=after,
        depends=(*depends, *chosen_by),
    )


def numbered(role: str, jobs: Mapping[int, Job]) -> dict[str, Job]:
    """Return the `reads` for several jobs of one role."""
    return {f"{role}/{number}": job for number, job in jobs.items()}


def changed(jobs: Iterable[Job], change: Callable[[Job], Job]) -> list[Job]:
    """Apply `change` to each job, and have the later ones refer to what it returns."""
    new: dict[Job, Job] = {}
    for job in jobs:
        linked = replace(
            job,
            reads={role: new.get(read, read) for role, read in job.reads.items()},
            after=tuple(new.get(earlier, earlier) for earlier in job.after),
            depends=tuple(new.get(earlier, earlier) for earlier in job.depends),
        )
        new[job] = change(linked)
    return list(new.values())
