"""Publishing results, and moving them between their stable paths and `superseded/`.

A result is a folder. It appears by one rename, and is never deleted by a run.
"""

import json
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from gsqflow.activations.arrays import ORIGINAL, QUANTIZED, TARGETS
from gsqflow.activations.chunks import find_chunk_damage
from gsqflow.errors import GsqflowError
from gsqflow.export.paths import GGUF_FILE
from gsqflow.files import file_digest, flush_to_disk, link_or_copy, remove, replacing
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.registry import STAGES
from gsqflow.store.checksummed import is_as_written
from gsqflow.store.layout import CARD, RECORD, Layout, result_patterns
from gsqflow.store.records import FileEntry, Record, find_damage, read_record

# Published as hard links. Other files are published as copies, which users are free to edit.
WEIGHTS_SUFFIXES = (".safetensors", ".gguf")
DROPPED = "dropped"  # an empty file, in a result of which only the record is kept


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

    def require(self, job: Job, verify: bool = True) -> tuple[Path, Record]:
        """Return the job's result, once every byte of it has been checked."""
        found = self.find(job)
        if found is None:
            raise GsqflowError(
                f"{self.layout.folder(job)} holds no result. Run the pipeline again."
            )
        folder, record = found
        if verify and is_dropped(folder):
            raise GsqflowError(
                f"The files in {folder} were not kept. To make them again, set `keep_hessians: "
                f"true` and run `gsqflow rerun CONFIG --layer {job.layer} --stage {job.stage}`."
            )
        if verify and (damage := find_damage(folder, record.files, thorough=True)):
            raise GsqflowError(f"{damage}. Delete {folder} and run again to recompute it.")
        return found

    def damage(self, job: Job, folder: Path, record: Record, thorough: bool) -> str | None:
        """Name a damaged file of a result, or of the weights that are published for it."""
        # Without a checksum, the settings are all of a record that can be checked.
        if not record.checksum and record.settings != json.loads(json.dumps(job.settings)):
            return f"{folder / RECORD} was altered after it was written"
        if job.makes_activations:
            return _activation_damage(folder, record, thorough)
        if is_dropped(folder):
            return None
        root, published = self.layout.root, _published_files(record)
        weights = {
            name: entry for name, entry in published.items() if name.endswith(WEIGHTS_SUFFIXES)
        }
        in_place = folder == self.layout.folder(job)
        present = {name: weights[name] for name in weights if in_place and (root / name).exists()}
        # No job reads weights that are about to be published, so this is their only check.
        own = find_damage(folder, record.files, thorough or present != weights)
        return own or find_damage(root, present, thorough)

    def edited(self, record: Record) -> list[Path]:
        """Return the published copies that no longer match the result."""
        copies = {
            self.layout.root / name: entry.sha256
            for name, entry in _published_files(record).items()
            if not name.endswith(WEIGHTS_SUFFIXES)
        }
        return [path for path in copies if path.is_file() and file_digest(path) != copies[path]]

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
        self.unpublish(record)
        name = folder.relative_to(self.layout.root).as_posix()
        place = self.layout.replaced if replaced else self.layout.superseded_path
        self.move_aside(folder, place(name, record.key))

    def move_aside(self, folder: Path, target: Path) -> None:
        if target.exists():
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

    def drop_files(self, job: Job, stage: str) -> None:
        """Keep only the records of that stage in the job's layer, which later results refer to."""
        for folder in self.layout.folder(job).parent.glob(f"{stage}*"):
            if record := read_record(folder):
                (folder / DROPPED).touch()
                for name in record.files:
                    (folder / name).unlink(missing_ok=True)

    def leave_over(self, path: Path) -> None:
        """Move what no record accounts for, such as a user's edits, to `leftovers/`."""
        if path.is_symlink() or path.is_file() or not all(p.is_dir() for p in path.rglob("*")):
            name = path.relative_to(self.layout.root)
            stamps = count(path.lstat().st_mtime_ns)
            places = (self.layout.leftovers / str(stamp) / name for stamp in stamps)
            _move(path, next(place for place in places if not place.exists()))
        else:
            remove(path)

    def is_published(self, job: Job, record: Record) -> bool:
        published = (self.layout.root / name for name in _published_files(record))
        return self.layout.stamp(job).exists() and all(path.exists() for path in published)

    def publish(self, job: Job, record: Record, fresh: bool = False) -> None:
        """Stamp a result, and put what users look for at the top of the output folder.

        A `fresh` result first clears away what one that was deleted by hand left there.
        """
        if fresh:
            self._clear_leftovers(record)
        for name in _published_files(record):
            if not (self.layout.root / name).exists():
                put = link_or_copy if name.endswith(WEIGHTS_SUFFIXES) else shutil.copyfile
                with replacing(self.layout.root / name) as partial:
                    put(self.layout.folder(job) / name, partial)
        if not self.layout.stamp(job).exists():
            self.layout.stamp(job).touch()

    def unpublish(self, record: Record) -> None:
        for name, entry in _published_files(record).items():
            path = self.layout.root / name
            if path.is_file() and file_digest(path) == entry.sha256:
                path.unlink()
        self._clear_leftovers(record)

    def _clear_leftovers(self, record: Record) -> None:
        for name in _published(record):
            path = self.layout.root / name
            card = path.with_name(CARD) if name == GGUF_FILE else path / CARD
            if is_as_written(card):
                card.unlink()
            self.leave_over(path)


def is_dropped(folder: Path) -> bool:
    return (folder / DROPPED).exists()


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    with suppress(OSError):  # a layer's folder goes with its last result
        path.parent.rmdir()


def _activation_damage(folder: Path, record: Record, thorough: bool) -> str | None:
    inputs = [folder / name for name in (ORIGINAL, QUANTIZED)[: record.metrics["streams"]]]
    arrays = [*inputs, *folder.glob(f"*{TARGETS}")]
    return next(filter(None, (find_chunk_damage(path, thorough) for path in arrays)), None)


def _published(record: Record) -> tuple[str, ...]:
    """A record may be of a stage that only another version has."""
    return STAGES[record.stage].published if record.stage in STAGES else ()


def _published_files(record: Record) -> dict[str, FileEntry]:
    published = _published(record)
    return {name: entry for name, entry in record.files.items() if name.split("/")[0] in published}
