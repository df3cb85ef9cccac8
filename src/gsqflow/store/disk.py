"""Whether a run fits its disk."""

import shutil
from dataclasses import dataclass

from gsqflow.files import size_on_disk
from gsqflow.planning.estimates import Estimates
from gsqflow.store.worklist import Worklist

# Estimates are rough, so only a run that needs clearly more than there is gets refused.
MARGIN = 0.8


@dataclass(frozen=True)
class DiskNeeds:
    needed: int
    free: int  # counting what the run deletes as it starts

    @property
    def fits(self) -> bool:
        return MARGIN * self.needed <= self.free


def disk_needs(work: Worklist) -> DiskNeeds:
    root = work.layout.root.absolute()
    existing = next(path for path in (root, *root.parents) if path.exists())
    # The sets and checkpoints that a resumed run starts from are part of its peak.
    passing = [job for job in work.finished if not work.is_lasting(job)]
    freed = {*work.unused_activations(), *map(work.layout.folder, passing)}
    freed |= {path for job in work.pending if (path := work.layout.checkpoint(job)).exists()}
    free = shutil.disk_usage(existing).free + sum(map(size_on_disk, freed))
    return DiskNeeds(Estimates(work.plan).disk_bytes(work.pending), free)
