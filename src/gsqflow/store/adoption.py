"""Taking over the results that an output holds under keys which today's code spells otherwise.

Each stored config is planned again. A job of that plan stands for the stored job of its name, so
any plan that has the former's key is given the latter's. Where a user's edit has moved a key, it
has no such entry, and is computed.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from gsqflow.planning.graph.build import make_plan
from gsqflow.planning.graph.job import Job, changed
from gsqflow.planning.graph.plan import Plan
from gsqflow.store.manifest import Manifest


@dataclass(frozen=True)
class Adopted:
    key: str
    version: int
    unread: frozenset[str]
    is_wrong: bool  # whether its stage, or that of a result before it, has had its version raised


Table = dict[str, Adopted]  # by today's key


def adoption_table(manifests: Iterable[Manifest]) -> Table:
    """Map today's keys to stored ones. Of several manifests that have a job, the first counts."""
    table: Table = {}
    for manifest in manifests:
        table = _table_of(manifest) | table
    return table


def adopt(plan: Plan, table: Table, with_wrong: bool = False) -> Plan:
    """Give the plan's jobs their stored keys. Wrong results are left out, and so redone."""

    def adopted(job: Job) -> Job:
        entry = table.get(job.key)
        if entry is None or (entry.is_wrong and not with_wrong):
            return job
        return replace(job, key=entry.key, version=entry.version, unread=entry.unread)

    return Plan(plan.spec, changed(plan.jobs.values(), adopted))


def _table_of(manifest: Manifest) -> Table:
    stored, today, wrong = manifest.plan().jobs, make_plan(manifest).jobs, set[Job]()
    table = {}
    for name, job in stored.items():
        if job.version < job.declaration.version or wrong & {*job.reads.values(), *job.depends}:
            wrong.add(job)
        if name in today:
            added = {up.name for up in today[name].depends} - {up.name for up in job.depends}
            table[today[name].key] = Adopted(job.key, job.version, job.unread | added, job in wrong)
    return table
