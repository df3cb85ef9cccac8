"""Whether a run fits its disk."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from gsqflow.files import size_on_disk
from gsqflow.planning.cost.estimates import Estimates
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


def disk_needs(*works: Worklist) -> DiskNeeds:
    """Several are a sweep's variants, which may all run at once, and keep a shared result once."""
    root = works[0].layout.root.absolute()
    existing = next(path for path in (root, *root.parents) if path.exists())
    needed = 0
    freed: set[Path] = set()
    keys: set[str] = set()
    for work in works:
        # The sets and checkpoints that a resumed run starts from are part of its peak.
        passing = [job for job in work.finished if not work.is_lasting(job)]
        freed |= {*work.unused_activations(), *map(work.layout.folder, passing)}
        freed |= {p for job in work.pending for p in work.layout.checkpoints(job) if p.exists()}
        needed += Estimates(work.plan).disk_bytes([j for j in work.pending if j.key not in keys])
        keys |= {job.key for job in work.pending}
    return DiskNeeds(needed, shutil.disk_usage(existing).free + sum(map(size_on_disk, freed)))
