"""What the jobs after the last layer start from."""

from dataclasses import dataclass

from gsqflow.files import digest_of
from gsqflow.planning.graph.job import Job, make_job, numbered
from gsqflow.planning.graph.settings import SchemeSettings, Settings
from gsqflow.planning.graph.stage import Stage
from gsqflow.planning.resolve.spec import Spec


@dataclass(frozen=True)
class PackedModel:
    spec: Spec
    packs: dict[int, Job]  # by layer
    tables: dict[str, Job]  # by name
    tokens: dict[str, Job]  # by split
    allocate: Job | None

    @property
    def layers(self) -> list[SchemeSettings]:
        return [pack.settings.stored for pack in self.packs.values()]

    def job(self, stage: Stage, settings: Settings, reads: dict[str, Job]) -> Job:
        """Make a job that reads the packed layers and tables, and `reads` too."""
        tables = {f"tables/{name}": job for name, job in self.tables.items()}
        reads, lineage = numbered("packs", self.packs) | tables | reads, None
        after: tuple[Job, ...] = (self.allocate,) if self.allocate else ()
        if not self.packs:  # through which a key otherwise knows of the model and a file to refine
            sources = self.spec.model.digest, self.spec.refined_digest
            lineage = digest_of(*sources, *(job.key for job in reads.values()))
            after += (self.tokens["evaluation"],)
        layer = max(self.packs) if stage.per_layer else None
        return make_job(stage, settings, layer=layer, reads=reads, after=after, lineage=lineage)
