"""One output's part of Snakemake's DAG: which paths each of its jobs waits for.

All graphs hang the pending jobs below the attempt's mark, which is always made anew.
"""

from collections.abc import Iterable, Sequence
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

    def group(self, job: Job) -> list[Job]:
        """Return the jobs that Snakemake runs together with this one, and knows by the last."""
        return [job]

    def group_stamp(self, job: Job) -> str:
        return self.stamp(self.group(job)[-1])

    def stamps(self, jobs: Iterable[Job]) -> list[str]:
        """Leave out the finished results that the attempt has yet to bring back."""
        return [self.group_stamp(j) for j in jobs if j in self.pending or self.work.is_stamped(j)]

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


class GroupedGraph(RunGraph):
    """For a run on a cluster, where each group of jobs is one job to Snakemake."""

    def __init__(self, work: Worklist, groups: Sequence[list[Job]]) -> None:
        super().__init__(work, reads_weights=True)
        self._groups = {job: group for group in groups for job in group}

    def group(self, job: Job) -> list[Job]:
        return self._groups.get(job, [job])

    def reads(self, job: Job, role: str) -> list[str]:
        return []  # `waits_for` has those of the whole group

    def waits_for(self, job: Job) -> list[str]:
        if job not in self.pending:
            return []
        members = set(self.group(job))
        earlier = dict.fromkeys(each for member in self.group(job) for each in member.upstream)
        # A group frees the activations of an earlier attempt, so a retry mustn't look for them.
        outside = [
            each
            for each in earlier
            if each not in members and (each in self.pending or not each.makes_activations)
        ]
        mark = [self.mark] if self.pending.isdisjoint(outside) else []
        return list(dict.fromkeys([*mark, *self.stamps(outside)]))

    def freed_by(self, job: Job) -> list[Job]:
        """Return the activations that the job reads, and that Snakemake won't delete."""
        sets = (read for read in job.reads.values() if read.makes_activations)
        passing = (read for read in sets if not self.work.is_lasting(read))
        return [r for r in passing if r not in self.pending or self.group(r)[-1] is not r]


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
