"""Running a group's jobs one after another, in the allocation of its last one."""

import signal
import time
from collections.abc import Callable

from gsqflow.files import remove
from gsqflow.jobs import slurm
from gsqflow.jobs.execute import parse
from gsqflow.jobs.signals import handle_stop_signals
from gsqflow.store.group_tickets import GroupTicket, read_group_ticket
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import require_manifest
from gsqflow.store.status import read_status
from gsqflow.store.tickets import read_ticket

STEADY = 300  # seconds at the projected pace, so that a slow start says little about long jobs


def run_with_its_group(arguments: list[str], run_job: Callable[[list[str]], int]) -> int:
    """Return the exit code. After a requeue or a failure, the group goes on where it was."""
    options = parse(arguments)
    layout = Layout(options.output)
    if not (group := read_group_ticket(layout, options.key)):
        return run_job(arguments)

    started, projected = time.monotonic(), 0.0
    for member in group.members:
        job = read_ticket(layout, member.key)
        if job is None or require_manifest(layout).attempt != group.attempt:
            print("A later run has taken this group's jobs over.")
            return 1
        # Snakemake has deleted the last job's stamp, which only running it brings back.
        if member is group.members[-1] or not _has_succeeded(member.key, group, layout):
            pace = max(1, (time.monotonic() - started + STEADY) / (projected + STEADY))
            needed = 0 if job.declaration.has_checkpoints else pace * member.seconds
            if projected and slurm.is_out_of_time(needed):
                slurm.requeue()
                return 1
            script = options.script.with_stem(job.stage)
            flags = f"--output={layout.root}", f"--key={job.key}", f"--threads={member.threads}"
            if code := run_job([str(script), *flags]):
                return code
            handle_stop_signals(signal.SIG_DFL)  # between jobs there is nothing to save
            projected += member.seconds
        for name, readers in member.frees.items():
            if all(_has_succeeded(key, group, layout) for key in readers):
                remove(layout.activations / name)
    return 0


def _has_succeeded(key: str, group: GroupTicket, layout: Layout) -> bool:
    """Tell it of this attempt, and say no once a later one has begun."""
    job = read_ticket(layout, key)
    status = job and read_status(layout, job)
    is_current = read_group_ticket(layout, group.members[-1].key) == group
    return bool(status and status.succeeded and status.attempt == group.attempt and is_current)
