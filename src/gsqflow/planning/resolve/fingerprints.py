"""Knowing a user's files by their contents, without reading them again while they are unchanged."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from gsqflow.errors import GsqflowError
from gsqflow.files import file_digest

UNREAD = "unread"
SLOW_TO_HASH = 1 << 30


class Fingerprint(BaseModel):
    """A file's digest, trusted for as long as the file system reports no change."""

    stat: tuple[int, int, int]  # size, and the times of the last write and the last change
    sha256: str

    def looks_unwritten(self, path: Path) -> bool:
        """Change times are left out: a chmod alters them, and so may a network file system."""
        return path.is_file() and _file_state(path)[:2] == self.stat[:2]

    def holds_for(self, path: Path) -> bool:
        return self.looks_unwritten(path) or (path.is_file() and file_digest(path) == self.sha256)


Fingerprints = dict[str, Fingerprint]  # by absolute path


def digest_in(files: Fingerprints, path: Path) -> str:
    return files[str(path)].sha256 if str(path) in files else UNREAD


def fingerprints(paths: list[Path], known: Fingerprints) -> Fingerprints:
    def fingerprint(path: Path) -> Fingerprint:
        try:
            stat = _file_state(path)
            if str(path) in known and known[str(path)].stat == stat:
                return known[str(path)]
            if stat[0] > SLOW_TO_HASH:
                print(f"Reading {path} to identify it", file=sys.stderr)
            return Fingerprint(stat=stat, sha256=file_digest(path))
        except OSError as error:
            raise GsqflowError(f"Can't read {path}: {error.strerror}.") from error

    with ThreadPoolExecutor() as pool:
        return dict(zip(map(str, paths), pool.map(fingerprint, paths), strict=True))


def _file_state(path: Path) -> tuple[int, int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
