"""Finding results, and moving them between their stable paths and `superseded/`.

A result is a folder. It appears by one rename, and is never deleted by a run.
"""

import shlex
from contextlib import suppress
from itertools import count
from pathlib import Path

from gsqflow.activations.arrays import ORIGINAL, QUANTIZED, SOLVED, TARGETS
from gsqflow.activations.chunks import find_chunk_damage
from gsqflow.errors import GsqflowError
from gsqflow.files import file_digest, flush_to_disk, remove
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.registry import STAGES
from gsqflow.planning.graph.result_files import LOSSES
from gsqflow.store.layout import RECORD, Layout, result_patterns
from gsqflow.store.records import FileEntry, Record, find_damage, read_record

DROPPED = "dropped"  # a file in a result of which only the record and the losses are kept
WANTED = "wanted"  # its text while a run is to bring the result's files back, and otherwise none


def describe_files(folder: Path) -> dict[str, FileEntry]:
    """Flush and hash a new result's files."""
    entries = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        flush_to_disk(path)
        entry = FileEntry(size=path.stat().st_size, sha256=file_digest(path))
        entries[path.relative_to(folder).as_posix()] = entry
    return entries


class Results:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def find(self, job: Job) -> tuple[Path, Record] | None:
        """Return the result that has the job's key, in place or superseded."""
        for folder in (self.layout.folder(job), self.layout.superseded_path(job.name, job.key)):
            record = read_record(folder)
            if record and record.key == job.key:
                return folder, record
        return None

    def require(
        self, job: Job, verify: bool = True, only: str | None = None
    ) -> tuple[Path, Record]:
        """Return the job's result, once every byte of it, or of `only` one file, is checked."""
        result = self.find(job)
        if result is None:
            raise GsqflowError(
                f"{self.layout.folder(job)} holds no result. Run the pipeline again."
            )
        folder, record = result
        if verify and is_dropped(folder) and only != LOSSES:
            raise not_kept(folder, record)
        files = {name: entry for name, entry in record.files.items() if only in (None, name)}
        if verify and (damage := find_damage(folder, files, thorough=True)):
            raise GsqflowError(f"{damage}. Delete {folder} and run again to recompute it.")
        return result

    def is_begun(self, job: Job) -> bool:
        return bool(self.find(job)) or self.layout.checkpoints(job)[0].exists()

    def damage(self, job: Job, folder: Path, record: Record, thorough: bool) -> str | None:
        """Name a damaged file of a result."""
        if job.makes_activations:
            return _activation_damage(folder, record, thorough)
        # Lost losses aren't worth training a packed layer again.
        return None if is_dropped(folder) else find_damage(folder, record.files, thorough)

    def superseded(self, job: Job) -> list[Record]:
        """Return the records that were set aside from the job's folder, whatever their keys."""
        folders = self.layout.superseded.glob(self.layout.superseded_path(job.name, "*").name)
        records = filter(None, map(read_record, sorted(folders)))
        return [record for record in records if record.name == job.name]

    def in_place(self) -> list[Path]:
        folders = (path for pattern in result_patterns() for path in self.layout.root.glob(pattern))
        return sorted(folder for folder in folders if folder.is_dir())

    def install(self, job: Job, finished: Path) -> None:
        """Make the folder `finished` the job's current result."""
        folder = self.layout.folder(job)
        if job.makes_activations:
            remove(folder)
        elif folder.exists():
            self.supersede(folder, replaced=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        finished.rename(folder)

    def supersede(self, folder: Path, replaced: bool = False) -> None:
        """Move a result out of its stable path. A `replaced` one is never brought back."""
        for stamp in folder.glob(f"{16 * '[0-9a-f]'}.done"):
            stamp.unlink()
        if not any(folder.iterdir()):
            folder.rmdir()
            return
        if not (record := read_record(folder)):
            self.leave_over(folder)
            return
        name = folder.relative_to(self.layout.root).as_posix()
        place = self.layout.replaced if replaced else self.layout.superseded_path
        self.move_aside(folder, place(name, record.key))

    def move_aside(self, folder: Path, target: Path) -> None:
        """Replace any result at `target`, unless its bytes are different."""
        record, moved = read_record(target), read_record(folder)
        if record and not (moved and moved.digest == record.digest):
            first = self.layout.replaced(record.name, record.key)
            places = (first.with_name(f"{first.name}-{number}") for number in count(2))
            target.rename(next(place for place in places if not place.exists()))
        elif target.exists():
            self.discard(target)
        _move(folder, target)

    def discard(self, folder: Path) -> None:
        """Delete the files that a result's record lists. Any others go to `leftovers/`."""
        if record := read_record(folder):
            for name in record.files:
                if (folder / name).resolve().is_relative_to(folder.resolve()):
                    (folder / name).unlink(missing_ok=True)
            for path in (folder / f"{record.key}.done", folder / DROPPED, folder / RECORD):
                path.unlink(missing_ok=True)
        self.leave_over(folder)

    def drop_files(self, job: Job) -> None:
        """Keep of the job's result only its record and its losses."""
        if record := read_record(folder := self.layout.folder(job)):
            (folder / DROPPED).touch()
            for name in record.files.keys() - {LOSSES}:
                (folder / name).unlink(missing_ok=True)

    def leave_over(self, path: Path, name: str | None = None) -> None:
        """Move what no record accounts for, such as a user's edits, to `leftovers/`."""
        if path.is_symlink() or path.is_file() or not all(p.is_dir() for p in path.rglob("*")):
            name = name or path.relative_to(self.layout.root).as_posix()
            stamps = count(path.lstat().st_mtime_ns)
            places = (self.layout.leftovers / str(stamp) / name for stamp in stamps)
            _move(path, next(place for place in places if not place.exists()))
        else:
            remove(path)

    def stamp(self, job: Job) -> None:
        """Tell Snakemake that the result is there. A stamp that exists keeps its time."""
        if not self.layout.stamp(job).exists():
            self.layout.stamp(job).touch()


def holds_a_model(record: Record) -> bool:
    """Tell by the record's stage, which may be one that only another version has."""
    return record.stage in STAGES and STAGES[record.stage].holds_a_model


def is_dropped(folder: Path) -> bool:
    return (folder / DROPPED).exists()


def is_wanted_back(folder: Path) -> bool:
    return is_dropped(folder) and (folder / DROPPED).read_text() == WANTED


def want_back(folder: Path, is_wanted: bool) -> None:
    if is_dropped(folder) and is_wanted != is_wanted_back(folder):
        (folder / DROPPED).write_text(WANTED if is_wanted else "")


def not_kept(folder: Path, record: Record) -> GsqflowError:
    file = min(record.files.keys() - {LOSSES}, default=RECORD)
    remedy = f"`gsqflow run CONFIG {shlex.quote(str(folder / file))}` makes them again"
    if not is_dropped(folder):  # they were never written
        flags = f"--layer {record.layer} --stage {record.stage}"
        remedy = f"Set it, and run `gsqflow rerun CONFIG {flags}`"
    return GsqflowError(
        f"The files in {folder} were not kept, since `keep_intermediates` is false. {remedy}."
    )


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    with suppress(OSError):  # a layer's folder goes with its last result
        path.parent.rmdir()


def _activation_damage(folder: Path, record: Record, thorough: bool) -> str | None:
    inputs = [folder / name for name in (ORIGINAL, QUANTIZED)[: record.metrics["streams"]]]
    arrays = [*inputs, *folder.glob(f"*{TARGETS}"), *folder.glob(SOLVED)]
    return next(filter(None, (find_chunk_damage(path, thorough) for path in arrays)), None)
