"""Opening a user's text, and file operations that survive crashes and other processes."""

import errno
import fcntl
import gzip
import hashlib
import io
import json
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Protocol, TextIO

import filelock

from gsqflow.errors import GsqflowError

NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LEASE_SECONDS = 30.0


class Readable(Protocol):
    """A local file's path, or a file on the hub."""

    @property
    def name(self) -> str: ...

    def open(self, mode: Literal["rb"], /) -> Any: ...


@contextmanager
def open_text(path: Readable) -> Iterator[TextIO]:
    """Open a user's text file, gzipped or not, as UTF-8, UTF-16 or UTF-32."""
    try:
        with path.open("rb") as stored:
            raw = gzip.open(stored) if path.name.lower().endswith(".gz") else stored  # noqa: SIM115
            # This goes by the byte-order mark, and serves any text as well as JSON.
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.read(4)))
            file.seek(0)
            try:
                yield file
            except UnicodeDecodeError as error:
                raise GsqflowError(
                    f"{path}, line {_first_undecodable_line(file)}: this is not "
                    f"{error.encoding.upper()} text. Save the file as UTF-8."
                ) from error
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise GsqflowError(f"Can't read {path}: {reason}.") from error


def _first_undecodable_line(file: io.TextIOWrapper) -> int:
    file.seek(0)
    file.reconfigure(errors="replace")
    return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(*values: Any) -> str:
    """Return a short digest of JSON values, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def flush_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path to write, which then replaces `path` whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        yield partial
        if durable:
            flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    with replacing(path, durable) as partial:
        partial.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", "utf-8")


def link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def link_tree(source: Path, target: Path, leave_out: tuple[str, ...] = ()) -> None:
    ignore = shutil.ignore_patterns(*leave_out)
    shutil.copytree(source, target, copy_function=link_or_copy, ignore=ignore)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def size_on_disk(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())


@contextmanager
def locked(path: Path, wait: bool = True, across_machines: bool = False) -> Iterator[None]:
    """Hold a lock that dies with the process. Unless `wait`, raise BlockingIOError if taken.

    Some network file systems have no `flock`, and on others it holds only on one machine. A lease
    works on all of them, but takes a while to run out if its holder dies on another machine.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file, ExitStack() as stack:
        if not _flock(file, wait) or across_machines:
            lease = filelock.SoftFileLease(_lease_of(path), lease_duration=LEASE_SECONDS)
            try:
                stack.enter_context(lease.acquire(timeout=-1 if wait else 1.2 * LEASE_SECONDS))
            except filelock.Timeout:
                raise BlockingIOError(f"{path} is locked") from None
        yield


def _flock(file: TextIO, wait: bool) -> bool:
    """Lock the file, and tell whether its file system can."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno in NO_FLOCK:
            return False
        raise
    return True


def _lease_of(path: Path) -> Path:
    return path.with_name(f"{path.stem}-lease{path.suffix}")


def is_locked(path: Path) -> bool:
    """Test a lock without creating or writing anything."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in NO_FLOCK and (lease := _lease_of(path)).exists():
            return time.time() - lease.stat().st_mtime < LEASE_SECONDS
        return isinstance(error, BlockingIOError)
    return False
