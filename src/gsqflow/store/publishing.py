"""The files at the top of an output folder, such as model.gguf, and which results they are of.

They are copies, so that no edit reaches a result. They stay when their result is set aside, until
a successor takes their place. For an export, that is once its successor has been scored, and has
not lost the contest that store/contest.py describes.
"""

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from gsqflow.export.declarations import GGUF
from gsqflow.files import file_digest, locked, remove, replacing, write_json
from gsqflow.planning.graph.finish import EVALUATE, EXPORT
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.registry import STAGES
from gsqflow.store.checksummed import is_as_written
from gsqflow.store.layout import CARD, RECORD, Layout
from gsqflow.store.records import FileEntry, InnerPath, Record, find_damage, read_as, read_record
from gsqflow.store.results import Results

FORMAT = 1
CONTEST = "contest"  # among the metrics of `evaluate`
EDITED = "differs from what was written. Delete it and run to restore it."


def is_weights(name: str) -> bool:
    """Whether a run restores the file if it is altered. An edit of any other file stays."""
    return name.endswith((".safetensors", ".gguf"))


class Published(BaseModel):
    """A result whose files are at the top of the output folder."""

    key: str
    attempt: int  # that made it, which tells it from a rerun under the same key
    files: dict[InnerPath, FileEntry]

    @classmethod
    def of(cls, record: Record) -> Self:
        names = STAGES[record.stage].published
        return cls(
            key=record.key,
            attempt=record.attempt,
            files={n: entry for n, entry in record.files.items() if n.split("/")[0] in names},
        )


class _Ledger(BaseModel):
    format: int = FORMAT
    results: dict[str, Published] = {}  # by stage
    # What is about to take their place, or None for what is to go. Its files are all staged.
    incoming: dict[str, Published | None] = {}


class Publisher:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._results = layout, Results(layout)
        self._staged, self._outgoing = layout.publishing / "new", layout.publishing / "old"
        self._lock = layout.lock("publishing")

    def published(self, stage: str) -> Published | None:
        return self._read().results.get(stage)

    def is_published(self, record: Record) -> bool:
        """Whether the files at the top of the folder are this result's, if it has any."""
        if not STAGES[record.stage].published:
            return True
        ledger = self._read()
        entry = ledger.results.get(record.stage)
        is_same = entry is not None and (entry.key, entry.attempt) == (record.key, record.attempt)
        return is_same and record.stage not in ledger.incoming

    def keeps(self, record: Record) -> bool:
        """Whether the result is a published one, or holds the same weights."""
        weights = {file.sha256 for name, file in record.files.items() if is_weights(name)}
        entries = self._read().results.values()
        published = {file.sha256 for entry in entries for file in entry.files.values()}
        return bool(weights) and weights <= published

    def is_whole(self, record: Record) -> bool:
        """Whether the result's files are all at the top of the folder, without reading them."""
        root, folder = self._layout.root, self._layout.root / record.name
        return self.is_published(record) and all(
            (root / name).exists() and not _is_link_to(root / name, folder / name)
            for name in Published.of(record).files
        )

    def has_finished_model(self) -> bool:
        """Whether a scored export is published, which only a scored successor may replace."""
        ledger, root = self._read(), self._layout.root
        weights = ledger.results[EXPORT.name].files if EXPORT.name in ledger.results else ()
        is_there = any((root / name).exists() for name in weights if is_weights(name))
        return is_there and EVALUATE.name in ledger.results

    def holds_back(self, export: Record, evaluate: Record | None) -> bool:
        """Whether an export has to wait behind the last finished model: unscored, or beaten."""
        is_behind = evaluate is None or self.lost_contest(evaluate) is not None
        return is_behind and not self.is_published(export) and self.has_finished_model()

    def lost_contest(self, evaluate: Record) -> dict[str, Any] | None:
        """Return the contest in which the published model scored better, if there was one."""
        if not (contest := evaluate.metrics.get(CONTEST)) or contest["kl"] <= contest["rival_kl"]:
            return None
        published = self.published(EXPORT.name) if self.has_finished_model() else None
        return contest if published and published.key == contest["rival"] else None

    def publish(
        self, records: Mapping[Job, Record], stages: Collection[str], by_force: bool = False
    ) -> None:
        """Put these results' files at the top of the folder, or restore those that are missing.

        `stages` are all that the run has. `by_force` publishes an export that is held back.
        """
        with locked(self._lock):  # a job of a killed run may be publishing too
            self._finish_replacing()
            self._stage(records, stages, by_force)
            self._finish_replacing()

    def _stage(
        self, records: Mapping[Job, Record], stages: Collection[str], by_force: bool
    ) -> None:
        by_stage = {job.stage: job for job in records if job.declaration.published}
        export, evaluate = (by_stage.get(stage.name) for stage in (EXPORT, EVALUATE))
        scores = records[evaluate] if evaluate else None
        if export and not by_force and self.holds_back(records[export], scores):
            by_stage = {n: job for n, job in by_stage.items() if job not in (export, evaluate)}
        ledger = self._read()
        for stage, job in by_stage.items():
            entry, is_new = Published.of(records[job]), not self.is_published(records[job])
            for name in entry.files:
                source = self._layout.folder(job) / name
                target = (self._staged if is_new else self._layout.root) / name
                if not target.exists() or _is_link_to(target, source):
                    with replacing(target) as partial:
                        shutil.copyfile(source, partial)
            if is_new:
                ledger.incoming[stage] = entry
        if EVALUATE.name in by_stage:  # what the last model had beside it goes with it
            ledger.incoming |= dict.fromkeys(ledger.results.keys() - set(stages))
        elif EXPORT.name in ledger.incoming:
            ledger.incoming[EVALUATE.name] = None
        if ledger.incoming:
            self._write(ledger)

    def _finish_replacing(self) -> None:
        """Swap in what is staged. Each step can be repeated, so a killed swap is just resumed."""
        ledger = self._read()
        for stage, entry in ledger.incoming.items():
            old = ledger.results.pop(stage, None)
            wanted = {name.split("/")[0] for name in entry.files} if entry else set()
            for name in STAGES[stage].published if stage in STAGES else ():
                if (self._staged / name).exists() or name not in wanted:
                    self._swap(name, old.files if old else {})
                self._discard_outgoing(name, old.files if old else {})
            ledger.results |= {stage: entry} if entry else {}
        if ledger.incoming:
            self._write(_Ledger(results=ledger.results))
        remove(self._staged)

    def damage(self, job: Job, folder: Path, record: Record, thorough: bool) -> str | None:
        """Name a damaged file of a result."""
        weights = {n: file for n, file in Published.of(record).files.items() if is_weights(n)}
        root = self._layout.root
        # No job reads weights that are about to be copied to the top, so this is their only check.
        is_waiting = bool(weights) and (
            not self.is_published(record) or find_damage(root, weights, thorough=False) is not None
        )
        # An edit in release/ reaches the result, whose weights that folder shares.
        paths = (folder / name for name in weights if (folder / name).exists())
        written = (folder / RECORD).stat().st_mtime_ns
        is_touched = any(path.stat().st_mtime_ns > written for path in paths)
        return self._results.damage(job, folder, record, thorough or is_waiting or is_touched)

    def altered_weights(self, thorough: bool) -> dict[Path, str]:
        """Say what is wrong with each published file of weights that isn't as it was written."""
        ledger, root = self._read(), self._layout.root
        return {
            root / name: damage
            for stage, entry in ledger.results.items()
            for name, file in entry.files.items()
            if stage not in ledger.incoming and is_weights(name) and (root / name).exists()
            if (damage := find_damage(root, {name: file}, thorough))
        }

    def edited(self) -> list[Path]:
        """Return the published copies that no longer match their results."""
        copies = {
            self._layout.root / name: file.sha256
            for entry in self._read().results.values()
            for name, file in entry.files.items()
            if not is_weights(name)
        }
        return [path for path in copies if path.is_file() and file_digest(path) != copies[path]]

    def note_what_is_published(self) -> None:
        """Write the ledger, which an output may lack, before its results are set aside."""
        with locked(self._lock):
            self._write(self._read())

    def _swap(self, name: str, old_files: Mapping[str, FileEntry]) -> None:
        path, staged = self._layout.root / name, self._staged / name
        if name == GGUF.path and is_as_written(card := path.with_name(CARD)):
            card.unlink()
        # One rename replaces a file. A folder takes two, as does a file that the user has edited.
        is_replaced = staged.exists() and _is_ours(path, old_files.get(name))
        if not is_replaced and (path.exists() or path.is_symlink()):
            self._outgoing.mkdir(parents=True, exist_ok=True)
            path.rename(self._outgoing / name)
        if staged.exists():
            staged.replace(path)

    def _discard_outgoing(self, name: str, old_files: Mapping[str, FileEntry]) -> None:
        """Delete the files that are as they were published. Any others go to `leftovers/`."""
        for file, entry in old_files.items():
            if file.split("/")[0] == name and _is_ours(self._outgoing / file, entry):
                (self._outgoing / file).unlink()
        if is_as_written(card := self._outgoing / name / CARD):
            card.unlink()
        self._results.leave_over(self._outgoing / name, name)

    def _read(self) -> _Ledger:
        """Without a ledger, the published files are those of the results in place."""
        if ledger := read_as(_Ledger, self._layout.published_ledger, FORMAT):
            return ledger
        root, results = self._layout.root, {}
        for stage in (stage for stage in STAGES.values() if stage.published):
            record = read_record(root / stage.folders)
            if record and any((root / name).exists() for name in stage.published):
                results[stage.name] = Published.of(record)
        return _Ledger(results=results)

    def _write(self, ledger: _Ledger) -> None:
        write_json(self._layout.published_ledger, ledger.model_dump(mode="json"))


def _is_ours(path: Path, entry: FileEntry | None) -> bool:
    return entry is not None and path.is_file() and file_digest(path) == entry.sha256


def _is_link_to(path: Path, source: Path) -> bool:
    """Tell the hard links that earlier releases published, which copies must replace."""
    return source.exists() and path.samefile(source)
