"""One attempt at an output: what happens before its first job and after its last."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gsqflow import display
from gsqflow.driver.progress import Progress
from gsqflow.driver.tracking import Tracker
from gsqflow.errors import GsqflowError
from gsqflow.files import remove
from gsqflow.gguf import pinned_converter
from gsqflow.jobs.logs import full_disk
from gsqflow.models.sources import hub
from gsqflow.planning.graph.base_file import CONVERT, ORIGINAL_GGUF
from gsqflow.planning.graph.texts import hub_sources
from gsqflow.store.history import begin_attempt, next_attempt
from gsqflow.store.layout import RECORD
from gsqflow.store.manifest import AttemptStatus, manifest_damage
from gsqflow.store.output import exclusive
from gsqflow.store.ownership import check_overwrites
from gsqflow.store.timing import Forecast
from gsqflow.store.worklist import Worklist
from gsqflow.text.sources import location


class Attempt:
    def __init__(
        self, work: Worklist, variant: str, number: int, forecast: Forecast, has_terminal: bool
    ) -> None:
        self._work, self._layout = work, work.layout
        self.number = number
        self._tracker = Tracker(work)
        self.progress = Progress(work, number, variant, forecast, self._tracker.log, has_terminal)
        self._console = display.console(stderr=True)

    @contextmanager
    def holding(self) -> Iterator[None]:
        with exclusive(self._layout):
            if next_attempt(self._layout) != self.number:
                raise GsqflowError(
                    f"Another run has just used {self._layout.root}. Start this one again."
                )
            check_overwrites(self._work)
            yield

    def fetch(self) -> None:
        """Here and not in a job, because compute nodes may have no network."""
        spec = self._work.plan.spec
        if not self._work.pending:
            return
        for part in (part for job in self._work.pending for part in hub_sources(job)):
            hub.check_dataset(location(str(part.source)), part.revision)
        converts = any(job.declaration in (CONVERT, ORIGINAL_GGUF) for job in self._work.pending)
        if converts and spec.config.gguf.converter == pinned_converter.PINNED:
            pinned_converter.fetch()
        spec.model.fetch(spec.config)

    def begin(self) -> None:
        """Ready the output folder."""
        work, layout = self._work, self._layout
        if lost := manifest_damage(layout):
            display.warn(lost)
        self._manifest = begin_attempt(work, self.number)
        for damage in work.damage.values():
            display.warn(f"{damage}, so it won't be used.")
        for notice in work.set_aside_altered_weights():
            display.warn(notice)
        returning = [job for job in work.finished if not work.is_stamped(job)]
        self._earlier_model = work.publisher.published("export")
        work.tidy()
        # A user's own rule goes by file times, and must see that these replace other results.
        for job in returning:
            for name in (*work.finished[job].files, RECORD):
                with suppress(OSError):  # as for a file of another owner
                    os.utime(layout.folder(job) / name)
        remove(layout.attempt_mark(self.number).parent)
        self._console.print(
            f"{work.plan.config.model} -> {layout.root}: {len(work.pending)} jobs to run, "
            f"{len(work.finished)} finished earlier"
        )
        self._tracker.start()
        self.progress.start()

    def end(self, succeeded: bool, interrupted: bool) -> None:
        remove(self._layout.attempt_mark(self.number).parent)
        status: AttemptStatus = "interrupted" if interrupted else "failed"
        # Another variant's failure is not this one's.
        if succeeded or (self._work.pending and self.progress.is_complete):
            status = "finished"
        # These never said how they ended, which no job can on a full disk.
        killed = self.progress.running() if status == "failed" else {}
        is_unexplained = killed or (status == "failed" and not self.progress.has_failures())
        if full := is_unexplained and full_disk(self._layout):
            self._console.print(f"\n{full}", style="red")
        for job in () if full else killed:
            self._console.print(
                f"\n{self.progress.label(job)} was killed, most often for lack of memory or "
                f"time.\nIts log: {self._layout.log(job)}",
                style="red",
            )
        self._tell_of_a_replaced_model()
        self._tracker.finish(status == "finished")
        self._status = status

    def _tell_of_a_replaced_model(self) -> None:
        earlier = self._earlier_model
        if earlier and earlier != self._work.publisher.published("export"):
            folder = self._layout.superseded_path("export", earlier.key)
            if folder.exists():
                self._console.print(
                    f"The earlier model is now in {folder}. A run of its config brings it back."
                )

    def close(self) -> None:
        """Record how the attempt ended. Until then, its report doesn't count as up to date."""
        with suppress(OSError):  # a full disk; the next attempt then closes this one
            self._manifest.end_attempt(self._layout, self._status)
