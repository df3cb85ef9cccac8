"""A job's log, and the messages that a person sees of it."""

import errno
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gsqflow.errors import GsqflowError
from gsqflow.log import logger
from gsqflow.store.layout import Layout
from gsqflow.store.status import JobStatus

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
PROBE_BYTES = 1 << 20


class Warnings(logging.Handler):
    """Puts warnings in the job's status, so that they show while it runs."""

    def __init__(self, status: JobStatus, save: Callable[[], None]) -> None:
        super().__init__(logging.WARNING)
        self._status, self._save = status, save

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:  # an error has a field of its own
            self._status.warnings.append(record.getMessage())
            self._save()


def log_to(path: Path) -> None:
    """Send stderr to the log, so that it also gets what native code says as it crashes."""
    with suppress(OSError):  # on a full disk the job's own error is the one to show
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as log:
            os.dup2(log.fileno(), sys.stderr.fileno())
    logging.raiseExceptions = False
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def cause_of(error: Exception, layout: Layout) -> str:
    # A library or a program that can't write may say anything.
    if full := full_disk(layout):
        return full
    if isinstance(error, GsqflowError):
        return str(error)
    # The file that filled the disk has been removed. safetensors has an error type of its own.
    if any(os.strerror(code) in str(error) for code in NO_SPACE):
        return _is_full(layout.root)
    return f"{type(error).__name__}: {error}"


def full_disk(layout: Layout) -> str | None:
    """Say so if a disk that jobs write to is full. Only writing tells of a quota."""
    for folder in (layout.root, Path(os.environ.get("TMPDIR") or "/tmp")):
        try:
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                for _ in range(2):  # the first write may only come short
                    file.write(os.urandom(PROBE_BYTES))
                os.fsync(file.fileno())
        except OSError as error:
            if error.errno in NO_SPACE:
                return _is_full(folder)
    return None


def _is_full(folder: Path) -> str:
    return f"The disk that holds {folder} is full, or your quota is. Free some space and run again."
