"""Progress for a person, read from the jobs' status files."""

import threading
import time
from collections.abc import Callable

from rich.live import Live
from rich.text import Text

from gsqflow import display
from gsqflow.planning.graph.job import Job
from gsqflow.store.metrics import describe_losses, loss_span
from gsqflow.store.records import Record, read_record
from gsqflow.store.status import JobStatus, read_status
from gsqflow.store.timing import Forecast
from gsqflow.store.worklist import Worklist

POLL_SECONDS = 0.5
HEARTBEAT_SECONDS = 60  # between lines about a running job, where lines can't be redrawn


class Progress:
    def __init__(
        self,
        work: Worklist,
        attempt: int,
        variant: str,
        forecast: Forecast,
        on_result: Callable[[Job, Record], None],
        has_terminal: bool,
    ) -> None:
        self._work, self._attempt, self._on_result = work, attempt, on_result
        self._prefix = f"{variant}: " if variant else ""
        self._console = display.console(stderr=True)
        # Lines can't be redrawn where Snakemake or a sweep's other variants print too.
        self._redraws = self._console.is_terminal and has_terminal and not variant
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._remaining = dict.fromkeys(work.pending)
        self._forecast = forecast
        self._statuses: dict[Job, JobStatus] = {}
        self._reported: set[tuple[Job, str | None]] = set()
        self._label_width = max((len(self.label(job)) + 2 for job in work.pending), default=0)
        self._last_line = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        if self._redraws:
            self._live.start()
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        self._poll()
        if self._redraws:
            self._live.stop()

    @property
    def is_complete(self) -> bool:
        return not self._remaining

    def has_failures(self) -> bool:
        return any(status.state == "failed" for status in self._read_statuses().values())

    def was_stopped(self) -> bool:
        """Whether a signal reached a job. In a script's background, Snakemake ignores Ctrl-C."""
        states = {status.state for status in self._statuses.values()}
        return "stopped" in states and "failed" not in states

    def running(self) -> dict[Job, JobStatus]:
        return {job: status for job, status in self._statuses.items() if status.state == "running"}

    def label(self, job: Job) -> str:
        layers = self._work.plan.layers
        if job.layer is None:
            which = (
                getattr(job.settings, key, None)
                for key in ("split", "task", "subject", "phase", "file")
            )
            return self._prefix + " ".join([job.stage, *filter(None, which)])
        place = f" ({layers.index(job.layer) + 1} of {len(layers)})" if job.layer in layers else ""
        return f"{self._prefix}layer {job.layer:03d}{place} {job.name.rpartition('/')[2]}"

    def _watch(self) -> None:
        while not self._stopping.wait(POLL_SECONDS):
            self._poll()
            lines = [self._running_line(job, status) for job, status in self.running().items()]
            if self._redraws:
                self._live.update(Text("\n".join(lines), "dim"), refresh=True)
            elif lines and time.monotonic() - self._last_line > HEARTBEAT_SECONDS:
                self._print("\n".join(lines))

    def _read_statuses(self) -> dict[Job, JobStatus]:
        """Read the status of each job that may have started."""
        statuses = {}
        waiting = set(self._remaining)
        for job in self._work.pending:
            if job not in waiting or any(upstream in waiting for upstream in job.upstream):
                continue
            status = read_status(self._work.layout, job)
            if status and status.attempt == self._attempt:
                statuses[job] = status
                if status.succeeded:
                    waiting.remove(job)
        return statuses

    def _poll(self) -> None:
        self._statuses = self._read_statuses()
        for job, status in self._statuses.items():
            self._forecast.note(job, status)
            for warning in status.warnings:
                if (job, warning) not in self._reported:
                    self._reported.add((job, warning))
                    self._print(f"{self.label(job)}: {warning}", "yellow")
            if status.succeeded:
                del self._remaining[job]
                self._report_success(job, status)
            elif status.state == "failed" and (job, status.error) not in self._reported:
                self._reported.add((job, status.error))
                log = self._work.layout.log(job)
                self._print(f"\n{self.label(job)} failed: {status.error}\nIts log: {log}", "red")

    def _report_success(self, job: Job, status: JobStatus) -> None:
        if record := read_record(self._work.layout.folder(job)):
            self._on_result(job, record)
        label = self.label(job).ljust(self._label_width)
        if status.usage is None or status.shared:
            how = (
                "shared with another variant" if status.shared else "kept: its inputs are unchanged"
            )
            self._print(f"{label} {how}")
            return
        parts = [f"{label}{display.duration(status.usage.seconds):>7}"]
        if record and job.declaration.trains and loss_span(record.metrics):
            parts.append(f"held-out loss {describe_losses(record.metrics)}")
        elif record and job.stage == "score":
            parts.append(f"perplexity {record.metrics['perplexity']:.2f}")
        if job.layer is None or job.declaration.trains:
            parts.append(self._time_left())
        self._print("  ".join(parts).rstrip())

    def _running_line(self, job: Job, status: JobStatus) -> str:
        parts = [f"{self.label(job):<{self._label_width}}{status.describe():>7}"]
        if status.seconds_left:
            parts.append(f"{display.duration(status.seconds_left)} to go")
        return "  ".join([*parts, self._time_left()]).rstrip()

    def _time_left(self) -> str:
        left = self._forecast.seconds_left()
        return f"about {display.duration(left)} left" if left else ""

    def _print(self, line: str, style: str | None = None) -> None:
        self._console.print(line, style=style)
        self._last_line = time.monotonic()
