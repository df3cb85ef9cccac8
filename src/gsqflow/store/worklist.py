"""Which jobs of a plan must run, judged by the records on disk and never by file times."""

from collections.abc import Collection, Iterator
from copy import copy
from pathlib import Path
from typing import Any

from gsqflow.files import remove
from gsqflow.planning.cost.estimates import Estimates
from gsqflow.planning.cost.hardware import Machine
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.graph.preflight import PREFLIGHT, suits_bfloat16
from gsqflow.planning.graph.stage import LAYER_INPUTS
from gsqflow.store.layout import RECORD, Layout, keyed_entries
from gsqflow.store.publishing import Publisher
from gsqflow.store.records import Record, Usage, read_record
from gsqflow.store.results import Results, is_dropped, want_back
from gsqflow.store.status import read_status


class Worklist:
    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        thorough: bool = False,
        redo: Collection[Job] = (),
        wanted: Collection[Job] = (),
    ) -> None:
        """`redo` are results to recompute, and `wanted` activations to make for their own sake."""
        self.plan, self.layout, self.redo, self._wanted = plan, layout, redo, wanted
        self.results, self.publisher = Results(layout), Publisher(layout)
        self.is_thorough = thorough
        self._estimates: dict[Machine, Estimates] = {}
        self.notices: list[str] = []  # for whoever plans or starts the run
        self._stored = {
            job: result for job in plan.jobs.values() if (result := self.results.find(job))
        }
        self.finished: dict[Job, Record] = {}
        self.damage = {
            job: f"{path} was altered after it was written"
            for job in plan.jobs.values()
            if job not in self._stored
            and (path := layout.folder(job) / RECORD).exists()
            and not read_record(path.parent)
        }
        digests: dict[str, str] = {}
        for job, (folder, record) in self._stored.items():
            if damage := self.publisher.damage(job, folder, record, thorough):
                self.damage[job] = damage
            elif job not in redo and record.is_made_from(job, digests):
                self.finished[job] = record
                digests[job.name] = record.digest
        self.bypassed = self._bypassed()

        # Activations are made only for a job that reads them, or because the config keeps them.
        lasting = set(filter(self.is_lasting, plan.jobs.values()))
        self._needed = (lasting - self.bypassed) | {*wanted}
        self._need_files_of(wanted)
        for job in reversed(plan.jobs.values()):
            if job in self._needed and job not in self.finished:
                self._needed.update(job.reads.values())
                self._need_files_of(job.reads.values())
        self.pending = [
            job for job in plan.jobs.values() if job in self._needed and job not in self.finished
        ]

    def _need_files_of(self, jobs: Collection[Job]) -> None:
        for job in jobs:
            if job in self.finished and self.is_dropped(job):
                del self.finished[job]

    def is_dropped(self, job: Job) -> bool:
        return job in self._stored and is_dropped(self._stored[job][0])

    def _bypassed(self) -> set[Job]:
        """Return the jobs that only serve results which an earlier release made without them."""
        unread = {name for job in self.finished for name in job.unread}
        bypassed: set[Job] = set()
        read: set[Job] = set()  # by the jobs that are still to run
        for job in reversed(self.plan.jobs.values()):
            if job.name in unread and job not in read and job not in self._stored:
                bypassed.add(job)
            elif job not in self.finished and not job.makes_activations:
                read.update(job.depends)
        return bypassed

    def redoing(self, redo: Collection[Job], wanted: Collection[Job]) -> "Worklist":
        work = Worklist(self.plan, self.layout, redo=redo, wanted=wanted)
        work.notices = self.notices
        return work

    def narrowed_to(self, jobs: Collection[Job]) -> "Worklist":
        """Return the worklist of a run that does only these pending jobs, and spares the rest."""
        redo = {job for job in self.redo if job in jobs}
        work = self.redoing(redo, self._wanted) if len(redo) < len(self.redo) else copy(self)
        work.pending = [job for job in work.pending if job in jobs]
        return work

    def is_lasting(self, job: Job) -> bool:
        if job.declaration.output == LAYER_INPUTS:
            return self.plan.config.keeps_inputs_of(job.feeds_layer)
        return not job.makes_activations

    def estimates(self, machine: Machine | None = None) -> Estimates:
        """Project the costs, in float32 once preflight has found that the model needs that."""
        found = (record for job, record in self.finished.items() if job.declaration is PREFLIGHT)
        is_suited = all(suits_bfloat16(record.metrics) for record in found)
        machine = machine or Machine.here(self.plan.config)
        if machine not in self._estimates:
            self._estimates[machine] = Estimates(self.plan, machine, is_suited)
        return self._estimates[machine]

    def usages(self) -> dict[Job, Usage]:
        """Return what jobs took. A record outlasts its status, but activations leave none."""
        statuses = {job: read_status(self.layout, job) for job in self.plan.jobs.values()}
        usages = {job: status.usage for job, status in statuses.items() if status and status.usage}
        return usages | {job: record.usage for job, record in self.finished.items()}

    def seconds(self) -> dict[Job, float]:
        return {job: usage.seconds for job, usage in self.usages().items()}

    def is_stamped(self, job: Job) -> bool:
        return job in self.finished and self.layout.stamp(job).exists()

    @property
    def is_held_back(self) -> bool:
        """Whether the export waits behind an earlier model, which stays published meanwhile."""
        export, evaluate = (self.finished.get(self.plan.jobs[n]) for n in ("export", "evaluate"))
        if export is None:
            return self.publisher.has_finished_model()
        return self.publisher.holds_back(export, evaluate)

    @property
    def lost_contest(self) -> dict[str, Any] | None:
        """Both scores, if the export is held back because the published model has the better."""
        evaluate = self.finished.get(self.plan.jobs["evaluate"])
        return self.publisher.lost_contest(evaluate) if evaluate else None

    def is_in_place(self, job: Job) -> bool:
        """Whether the job is finished, and its files are at all their paths."""
        return self.is_stamped(job) and self.publisher.is_whole(self.finished[job])

    def is_tidy(self) -> bool:
        """Whether the stable paths show the finished results, and nothing else."""
        waiting = ("export", "evaluate") if self.is_held_back else ()
        return not self.stale_folders() and all(
            self.is_stamped(job) if job.stage in waiting else self.is_in_place(job)
            for job in self.finished
        )

    def set_aside_altered_weights(self) -> Iterator[str]:
        """Move this config's altered copies away for `tidy` to restore, and tell of all of them."""
        current = {
            self.layout.root / name: job
            for job, record in self.finished.items()
            if job.declaration.published and self.publisher.is_published(record)
            for name in record.files
        }
        for path, damage in self.publisher.altered_weights(thorough=True).items():
            if job := current.get(path):
                self.results.require(job)  # which checks what is to take its place
                self.results.leave_over(path)
                yield f"{damage}. It is restored, and that file is now in {self.layout.leftovers}."
            else:
                yield f"{damage}, so don't use that model."

    def unused_activations(self) -> list[Path]:
        wanted = {self.layout.folder(job) for job in self._needed if job in self.finished}
        return [path for path in keyed_entries(self.layout.activations) if path not in wanted]

    def tidy(self) -> None:
        """Set aside the results of other configs, and bring back those of this one."""
        self.publisher.note_what_is_published()
        for folder in self.stale_folders():
            self.results.supersede(folder)
        for folder in self.unused_activations():
            remove(folder)
        for job, (folder, _) in self._stored.items():
            if job.makes_activations:
                continue
            if folder != self.layout.folder(job):
                self.results.install(job, folder)
            want_back(self.layout.folder(job), job in self._wanted)
            if job in self.finished:
                self.results.stamp(job)
            elif job in self.redo:
                self.results.supersede(self.layout.folder(job), replaced=True)
            else:
                self.layout.stamp(job).unlink(missing_ok=True)
        stages = {job.stage for job in self.plan.jobs.values()}
        self.publisher.publish(self.finished, stages)

    def stale_folders(self) -> list[Path]:
        keys = {self.layout.folder(job): job.key for job in self.plan.jobs.values()}
        return [
            folder
            for folder in self.results.in_place()
            if (record := read_record(folder)) and record.key != keys.get(folder)
        ]
