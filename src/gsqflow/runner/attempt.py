"""One attempt at a run: what happens before its first job and after its last."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

from gsqflow import display
from gsqflow.errors import GsqflowError
from gsqflow.files import remove
from gsqflow.planning import sources
from gsqflow.planning.texts import location
from gsqflow.runner.gpus import SHARED_GPUS
from gsqflow.runner.progress import Progress
from gsqflow.runner.server import fork_server
from gsqflow.runner.summary import print_summary
from gsqflow.store.disk import disk_needs
from gsqflow.store.manifest import begin_attempt, next_attempt
from gsqflow.store.output import exclusive
from gsqflow.store.records import read_record
from gsqflow.store.worklist import Worklist


class Attempt:
    def __init__(self, work: Worklist) -> None:
        self._work, self._layout = work, work.layout
        self.number = next_attempt(work.layout)
        self.progress = Progress(work, self.number)
        self._held = ExitStack()
        self._console = display.console(stderr=True)

    def begin(self, stages: Path, local_gpus: list[str] | None) -> None:
        """Take the output folder and ready it. `local_gpus` is None if jobs run on a cluster."""
        work, layout, spec = self._work, self._layout, self._work.plan.spec
        with ExitStack() as held:
            held.enter_context(exclusive(layout))
            if next_attempt(layout) != self.number:
                raise GsqflowError(
                    f"Another run has just used {layout.root}. Start this one again."
                )
            if work.pending:
                _check_disk(work)
                if local_gpus and len(local_gpus) < spec.config.gpus:
                    raise GsqflowError(
                        f"gpus is {spec.config.gpus}, but this machine shows {len(local_gpus)}."
                    )
                if local_gpus is not None:
                    os.environ[SHARED_GPUS] = " ".join(local_gpus)
                    held.enter_context(fork_server(stages, spec.model.shape.family))
                for part in (part for job in work.pending for part in job.hub_sources):
                    sources.check_dataset(location(part["source"]), part["revision"])
                # Here and not in a job, because compute nodes may have no network.
                if revision := spec.model.revision:
                    sources.download(spec.config.model, revision, spec.config.trust_remote_code)
                sources.weight_files(spec.model.folder)
            self._manifest = begin_attempt(work.plan, layout, self.number)
            for damage in work.damage.values():
                self._console.print(f"{damage}, so it won't be used.", style="yellow")
            work.tidy()
            remove(layout.attempt_mark(self.number).parent)
            self._console.print(
                f"{spec.config.model} -> {layout.root}: {len(work.pending)} jobs to run, "
                f"{len(work.finished)} finished earlier"
            )
            self.progress.start()
            self._held = held.pop_all()

    def end(self, succeeded: bool, interrupted: bool = False) -> None:
        with self._held:
            self.progress.stop()
            remove(self._layout.attempt_mark(self.number).parent)
            if succeeded:
                self._manifest.end_attempt(self._layout, "finished")
                if scored := read_record(self._layout.folder(self._work.plan.jobs["evaluate"])):
                    print_summary(scored.figures, self._layout.root)
                return
            interrupted = interrupted or self.progress.was_stopped()
            for job in () if interrupted else self.progress.unfinished():
                self._console.print(
                    f"\n{self.progress.label(job)} was killed, most often for lack of memory or "
                    f"time.\nIts log: {self._layout.log(job)}",
                    style="red",
                )
            self._console.print("Finished work is kept. The same command goes on from here.")
            with suppress(OSError):  # a full disk; the next attempt then closes this one
                self._manifest.end_attempt(self._layout, "interrupted" if interrupted else "failed")


def _check_disk(work: Worklist) -> None:
    disk = disk_needs(work)
    if not disk.fits:
        raise GsqflowError(
            f"This run needs about {display.size(disk.needed)} more in {work.layout.root}, and "
            f"{display.size(disk.free)} is free. Choose another `output`, use fewer or shorter "
            "sequences, or free space; `gsqflow plan` shows what takes it."
        )
