"""One output's part of Snakemake's DAG: which paths each of its jobs waits for.

Both graphs hang the pending jobs below the attempt's mark, which is always made anew.
"""

from collections.abc import Iterable
from functools import cached_property

from gsqflow.planning.graph.job import Job
from gsqflow.store.history import next_attempt
from gsqflow.store.layout import REPORT
from gsqflow.store.manifest import read_manifest
from gsqflow.store.worklist import Worklist


class RunGraph:
    """For a run. A finished job has no inputs, so what it was made from is never rebuilt for it."""

    def __init__(self, work: Worklist, reads_weights: bool = False) -> None:
        """`reads_weights` has every byte of the published ones checked, and not only their size."""
        self._reads_weights = reads_weights
        self.work, self.pending = work, set(work.pending)
        self.attempt = next_attempt(work.layout)
        self.mark = str(work.layout.attempt_mark(self.attempt))

    @cached_property
    def is_idle(self) -> bool:
        """An attempt without jobs still mends the manifest, or brings it to today's format."""
        manifest = read_manifest(self.work.layout)
        is_current = manifest is not None and not manifest.earlier
        return is_current and not self.pending and self.work.is_tidy() and not self._is_altered

    @cached_property
    def _is_altered(self) -> bool:
        return bool(self.work.publisher.altered_weights(self._reads_weights))

    def is_in_place(self, job: Job) -> bool:
        """Whether the job's files are at all their paths, and need no attempt to restore them."""
        return self.work.is_in_place(job) and not (job.declaration.published and self._is_altered)

    def stamp(self, job: Job) -> str:
        return str(self.work.layout.stamp(job))

    def stamps(self, jobs: Iterable[Job]) -> list[str]:
        """Leave out the finished results that the attempt has yet to bring back."""
        return [self.stamp(j) for j in jobs if j in self.pending or self.work.is_stamped(j)]

    def reads(self, job: Job, role: str) -> list[str]:
        return self.stamps(job.inputs(role)) if job in self.pending else []

    def waits_for(self, job: Job) -> list[str]:
        return [*self._mark_if_first(job), *self.stamps(job.after)] if job in self.pending else []

    def everything(self) -> list[str]:
        """List the jobs in order, which spares Snakemake's recursion the one long chain."""
        lasting = filter(self.work.is_lasting, self.work.plan.jobs.values())
        # Pending jobs bring the mark along. As an input, it would rerun a user's rule once it goes.
        needs_mark = not self.pending and not self.is_idle
        return [*([self.mark] if needs_mark else []), *self.stamps(lasting)]

    def result_of(self, job: Job) -> list[str]:
        """Return what puts the job's files in their places."""
        return [*([] if self.is_in_place(job) else [self.mark]), *self.stamps([job])]

    @cached_property
    def has_current_report(self) -> bool:
        """Every attempt that ends writes the report first, and a killed one stays `running`."""
        manifest = read_manifest(self.work.layout)
        has_ended = manifest is not None and manifest.attempts[-1].status != "running"
        return self.is_idle and has_ended and (self.work.layout.root / REPORT).exists()

    def _mark_if_first(self, job: Job) -> list[str]:
        is_first = job in self.pending and self.pending.isdisjoint(job.upstream)
        return [self.mark] if is_first else []


class TrueGraph(RunGraph):
    """For `--dag`, `--summary` and `--report`, which run nothing: each job has all its inputs."""

    def stamps(self, jobs: Iterable[Job]) -> list[str]:
        return [self.stamp(job) for job in jobs if job not in self.work.bypassed]

    def reads(self, job: Job, role: str) -> list[str]:
        return self.stamps(job.inputs(role))

    def waits_for(self, job: Job) -> list[str]:
        """Leave out what the job's other inputs have already waited for."""
        earlier = (self._waited_for[each] for each in job.upstream)
        implied = frozenset[Job]().union(*earlier)
        return [*self._mark_if_first(job), *self.stamps(j for j in job.after if j not in implied)]

    def everything(self) -> list[str]:
        jobs = self.work.plan.jobs.values()
        used = {each for job in jobs for each in job.upstream}
        return self.stamps(job for job in jobs if job not in used)

    def result_of(self, job: Job) -> list[str]:
        return self.stamps([job])

    @cached_property
    def _waited_for(self) -> dict[Job, frozenset[Job]]:
        """For each job, all that it or a job before it has in `after`."""
        waited: dict[Job, frozenset[Job]] = {}
        for job in self.work.plan.jobs.values():
            waited[job] = frozenset(job.after).union(*(waited[each] for each in job.upstream))
        return waited
