"""Results that are only steps toward another one, such as a layer's Hessians toward its `pack`.

Their files go once that consumer has its result. Their records stay, since later ones refer to
them, and a job that needs the files again has them made again.
"""

from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.plan import Plan
from gsqflow.store.records import Record, read_record
from gsqflow.store.results import Results, is_wanted_back


def is_consumed(job: Job, plan: Plan, stored: Results, own: Results) -> bool:
    """Whether `stored` has the job's consumer, whole, and all the records that led to it.

    They must be made from the inputs that `own` has now. No job then needs this one's files.
    """
    assert job.declaration.consumer
    records: dict[str, Record] = {}
    for step in plan.steps_to(job.declaration.consumer, job.layer):
        if not (found := stored.find(step)) or is_wanted_back(found[0]):
            return False
        if stored.damage(step, *found, thorough=True):
            return False
        inputs = {
            name: records.get(name) or read_record(own.layout.root / name)
            for name in (upstream.name for upstream in step.depends)
        }
        digests = {name: record.digest for name, record in inputs.items() if record}
        if not found[1].is_made_from(step, digests):
            return False
        records[step.name] = found[1]
    return True
