"""One Snakemake run: an attempt at each output that has work, and what those share."""

import os
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gsqflow import display
from gsqflow.config.variants import FOLDER
from gsqflow.driver.attempt import Attempt
from gsqflow.driver.summary import print_contest, print_summary
from gsqflow.errors import GsqflowError
from gsqflow.jobs.gpus import SHARED_GPUS
from gsqflow.jobs.server import fork_server
from gsqflow.machine import driver_fault, first_gpu
from gsqflow.planning.graph.baseline import check_baseline_programs
from gsqflow.report.facts import in_engines
from gsqflow.store import comparison
from gsqflow.store.layout import CARD, REPORT, SWEEP_MARK, Layout
from gsqflow.store.output import exclusive
from gsqflow.store.ownership import check_report
from gsqflow.store.timing import Forecast
from gsqflow.store.verdict import disk_needs
from gsqflow.store.worklist import Worklist


class WholeRun:
    def __init__(
        self,
        root: Path,
        works: Mapping[str, Worklist],
        attempts: Mapping[str, int],
        reported: Collection[str],
        has_terminal: bool,
    ) -> None:
        """All are by variant, and a run that has none is under no name.

        `attempts` numbers those that begin, and `reported` have a job that writes their report.
        """
        self._root, self._works, self._is_sweep = root, works, "" not in works
        self._forecast = Forecast(works.values())
        self._attempts = {
            name: Attempt(works[name], name, number, self._forecast, has_terminal)
            for name, number in attempts.items()
        }
        self._reported = reported
        self._held = ExitStack()
        self._is_all_written = True

    def has_failures(self) -> bool:
        return any(attempt.progress.has_failures() for attempt in self._attempts.values())

    def begin(self, stages: Path, local_gpus: list[str] | None) -> None:
        """Take the output folders and ready them. `local_gpus` is None if jobs run on a cluster."""
        busy = [work for work in self._works.values() if work.pending]
        with ExitStack() as held:
            if self._is_sweep:
                held.enter_context(exclusive(Layout(self._root)))
                comparison.check_comparison(self._root)
                (self._root / FOLDER).mkdir(exist_ok=True)
                (self._root / FOLDER / SWEEP_MARK).touch()
            for attempt in self._attempts.values():
                held.enter_context(attempt.holding())
            if busy:
                self._check_room(busy)
                if local_gpus is not None:
                    _check_gpus(busy, len(local_gpus))
                    os.environ[SHARED_GPUS] = " ".join(local_gpus)
                    held.enter_context(fork_server(stages, busy[0].plan.spec.model.shape.family))
            for attempt in self._attempts.values():
                attempt.fetch()
            for attempt in self._attempts.values():
                attempt.begin()
            if left := self._forecast.seconds_left():
                display.console(stderr=True).print(f"About {display.duration(left)} left")
            self._held = held.pop_all()

    def end(self, succeeded: bool, interrupted: bool) -> bool:
        """Write the reports, a sweep's table and the release, and tell whether that worked."""
        with self._held:
            for attempt in self._attempts.values():
                attempt.progress.stop()
            interrupted |= any(each.progress.was_stopped() for each in self._attempts.values())
            for attempt in self._attempts.values():
                attempt.end(succeeded, interrupted)
            self._works = {n: Worklist(work.plan, work.layout) for n, work in self._works.items()}
            if self._is_sweep:
                with self._writing("The table"):
                    self._compare()
            elif (work := self._works[""]).plan.jobs["evaluate"] in work.finished:
                print_summary(work)
            for name, attempt in self._attempts.items():
                # Writing it again would make stale whatever a user's rule has made from it.
                with self._writing("The report"):
                    self._report(self._works[name], succeeded and name in self._reported)
                attempt.close()
            with self._writing("The release"):
                self._release()
            if not (succeeded and self._is_all_written):
                message = "Finished work is kept. The same command goes on from here."
                if any(work.is_held_back for work in self._works.values()):
                    message += " The last finished model stays where it was until then."
                display.console(stderr=True).print(message)
        return self._is_all_written

    @contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        """Have an error fail the run, but not keep the other files from being written."""
        try:
            yield
        except Exception as error:
            self._is_all_written = False
            cause = error if isinstance(error, GsqflowError | OSError) else repr(error)
            message = f"Error: {what} can't be written: {cause}"
            display.console(stderr=True).print(message, style="red")

    def _report(self, work: Worklist, is_written: bool) -> None:
        from gsqflow.report.writing import write_report  # late, for it imports matplotlib

        path = work.layout.root / REPORT
        if not is_written:
            check_report(work.layout)
            path.unlink(missing_ok=True)  # it tells of an earlier attempt
            write_report(work)
        display.console().print(f"The report is in {path}")

    def _release(self) -> None:
        from gsqflow.report.release import write_release  # late, for it imports matplotlib

        folder, notices = Layout(self._root).release, write_release(self._root, self._works)
        is_outdated = any(w.is_held_back and not w.lost_contest for w in self._works.values())
        if (folder / CARD).exists() and not is_outdated:
            display.console().print(f"What there is to upload is in {folder}")
        for notice in notices:
            display.warn(notice)

    def _compare(self) -> None:
        rows = comparison.comparison_rows(self._works)
        display.console().print()
        comparison.show_comparison(rows)
        for name, work in self._works.items():
            if checked := in_engines(work):
                display.console().print(f"{name}: {checked}")
            print_contest(work, f"{name}: ")
        comparison.write_comparison(self._root, rows)
        display.console().print(f"The table is in {self._root / comparison.NAME}")

    def _check_room(self, works: list[Worklist]) -> None:
        check_baseline_programs(job for work in works for job in work.pending)
        disk = disk_needs(*works)
        if not disk.fits:
            raise GsqflowError(
                f"This run needs about {display.size(disk.needed)} more in {self._root}, and "
                f"{display.size(disk.free)} is free. Choose another `output`, use fewer or shorter "
                "sequences, or free space; `gsqflow plan` shows what takes it."
            )


def _check_gpus(works: list[Worklist], count: int) -> None:
    """In a process of its own, since this one must not take a GPU's memory."""
    gpus = max(job.gpus(work.plan.config) for work in works for job in work.pending)
    if 0 < count < gpus:
        raise GsqflowError(f"gpus is {gpus}, but this machine shows {count}.")
    if not gpus or not (first_gpu() or driver_fault()):
        return
    with TemporaryDirectory() as folder:
        arguments = str(max(1, count)), str(gpus), works[0].plan.config.cuda.kernels, folder
        command = [sys.executable, "-P", "-m", "gsqflow.jobs.gpu_check", *arguments]
        check = subprocess.run(command, capture_output=True, text=True)
    if check.returncode:
        cause = check.stdout.strip() or check.stderr.strip()[-1000:] or "It crashed."
        raise GsqflowError(f"The check of the GPU failed. {cause}")
