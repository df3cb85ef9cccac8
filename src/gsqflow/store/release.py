"""Keeping release/ in step with the results, without losing anything that a user put there."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from gsqflow.files import digest_of, file_digest, link_or_copy, remove, replacing, write_json
from gsqflow.gguf.assembly import Data
from gsqflow.models.sources.model_files import MODEL_CARD
from gsqflow.planning.graph.result_files import PROJECTOR
from gsqflow.store.contest import released_works
from gsqflow.store.layout import Layout
from gsqflow.store.publishing import is_weights
from gsqflow.store.records import InnerPath, read_as
from gsqflow.store.results import Results
from gsqflow.store.worklist import Worklist

FORMAT = 2


@dataclass(frozen=True)
class ReleaseFile:
    # Weights to link, a part of them to write, or any other file's contents.
    source: Path | Data | bytes
    sha256: str
    is_of_model: bool = True  # False for a text such as the card, which its publisher may edit

    @classmethod
    def of(cls, contents: str | bytes, is_of_model: bool = False) -> Self:
        data = contents.encode(errors="replace") if isinstance(contents, str) else contents
        return cls(data, hashlib.sha256(data).hexdigest(), is_of_model)

    @classmethod
    def of_data(cls, data: Data) -> Self:
        digest = hashlib.sha256()
        for portion in data():
            digest.update(portion)
        return cls(data, digest.hexdigest())

    def write(self, path: Path) -> None:
        if isinstance(self.source, Path):
            link_or_copy(self.source, path)
        elif isinstance(self.source, bytes):
            path.write_bytes(self.source)
        else:
            with path.open("wb") as file:
                file.writelines(self.source())


class _Ledger(BaseModel):
    """What was last written. It lies outside the folder, which holds only what is uploaded."""

    format: int = FORMAT
    signature: str | None = None  # None until all files are in place
    files: dict[InnerPath, str] = {}  # their digests, by path within the folder
    replaced: list[tuple[InnerPath, str]] = []  # the same of the files that are on their way out
    model_files: list[InnerPath] = []  # those that must not be edited. Format 1 has no such list


def release_signature(works: Mapping[str, Worklist]) -> str:
    """Return a digest of all that a release is made from."""
    parts = []
    for variant, work in released_works(works).items():
        spec = work.plan.spec
        results = [
            (job.key, record.digest)
            for job, record in work.finished.items()
            if job.layer is None and not job.makes_activations
        ]
        card = spec.model.folder / MODEL_CARD
        licence = file_digest(card) if card.is_file() else None
        projector = projector_of(work)
        stat = projector.stat() if projector and projector.is_file() else None
        stamp = stat and (stat.st_size, stat.st_mtime_ns)
        settings = int(spec.config.gguf.split_size), spec.config.card.model_dump()
        parts.append([variant, results, licence, stamp, *settings])
    return digest_of(parts)


def projector_of(work: Worklist) -> Path | None:
    """Return the vision projector that goes with the run's GGUF file."""
    if name := work.plan.config.gguf.projector:
        return work.plan.spec.workdir / name
    convert = work.plan.jobs.get("trim") or work.plan.jobs.get("convert")  # the latter until a run
    if convert in work.finished and PROJECTOR in work.finished[convert].files:
        return work.layout.folder(convert) / PROJECTOR
    return None


def is_released(layout: Layout, works: Mapping[str, Worklist], thorough: bool) -> bool:
    ledger = _read_ledger(layout)
    is_whole = all((layout.release / name).exists() for name in ledger.files)
    is_current = ledger.signature == release_signature(works)
    return is_whole and is_current and not release_damage(layout, thorough)


def release_damage(layout: Layout, thorough: bool) -> list[str]:
    """Say what keeps the folder from being the model that was scored. `thorough` reads it all."""
    ledger, folder = _read_ledger(layout), layout.release
    if not folder.exists():
        return []
    if ledger.files and ledger.signature is None:
        return [f"{folder} is only partly written"]
    damage = [f"{path} is left from a write that was killed" for path in _killed_writes(layout)]
    for name, digest in ledger.files.items():
        if is_weights(name) or name in ledger.model_files:
            if not (folder / name).is_file():
                damage.append(f"{folder / name} is missing")
            elif thorough and file_digest(folder / name) != digest:
                damage.append(f"{folder / name} was altered after it was written")
    return damage


def _killed_writes(layout: Layout) -> list[Path]:
    """Return the half-written files that earlier releases could leave in the folder itself."""
    ours = {Path(name).name for name in _read_ledger(layout).files}
    whole_names = {path: path.stem[1:] for path in sorted(layout.release.rglob(".*.partial"))}
    return [path for path, name in whole_names.items() if name in ours or is_weights(name)]


def takes_weights_away(layout: Layout, files: Mapping[str, ReleaseFile]) -> bool:
    """Whether the folder holds weights that it would lose, if it were made to hold `files`."""
    kept, ledger = {file.sha256 for file in files.values()}, _read_ledger(layout)
    return any(
        is_weights(name) and digest not in kept and (layout.release / name).exists()
        for name, digest in (*ledger.files.items(), *ledger.replaced)
    )


def put_release(layout: Layout, files: Mapping[str, ReleaseFile], signature: str) -> list[str]:
    """Make the folder hold `files`, and return what a user should know of their own files.

    All new files are written before the first is moved in, and old ones go last. So wherever a
    run is killed, the folder has a model.
    """
    folder, staged, before = layout.release, layout.publishing / "release", _read_ledger(layout)
    surely_written = before.files | dict(before.replaced)
    wanted = [n for n in files if not _stays(folder / n, files[n], surely_written.get(n))]
    for path in _killed_writes(layout):
        path.unlink()
    _stage({name: files[name] for name in wanted}, staged)

    # The ledger comes first, so that what a killed run has put there is known for ours.
    digests = {name: file.sha256 for name, file in files.items()}
    written = sorted({*before.files.items(), *before.replaced})
    write_json(layout.release_ledger, _Ledger(files=digests, replaced=written).model_dump())
    notices = []
    for name in dict.fromkeys([*wanted, *(name for name, _ in written if name not in files)]):
        path = folder / name
        # A user's file may stand where ours, or its folder, belongs.
        blocking = next((place for place in (path, *path.parents) if place.is_file()), path)
        is_ours = path.is_file() and (name, file_digest(path)) in written
        if not is_ours and (blocking.exists() or blocking.is_symlink()):
            Results(layout).leave_over(blocking)
            notices.append(
                f"{blocking} wasn't as gsqflow wrote it, so it is now in {layout.leftovers}."
            )
        if name in files:
            path.parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(path)
        elif is_ours:
            path.unlink()
            _remove_if_empty(path.parent, folder)
    of_model = [name for name, file in files.items() if file.is_of_model]
    ledger = _Ledger(files=digests, signature=signature, model_files=of_model)
    write_json(layout.release_ledger, ledger.model_dump())
    remove(staged)
    return notices + _added_files(folder, files)


def _stage(files: Mapping[str, ReleaseFile], staged: Path) -> None:
    remove(staged)
    try:
        for name, file in files.items():
            with replacing(staged / name) as partial:
                file.write(partial)
    except BaseException:
        remove(staged)  # or a full disk would stay full
        raise


def _stays(path: Path, wanted: ReleaseFile, written: str | None) -> bool:
    """Whether a file is left alone, as an edited text is while we would write what we did."""
    if not path.is_file():
        return False
    if not wanted.is_of_model:
        return wanted.sha256 in (written, file_digest(path))
    return wanted.sha256 == file_digest(path)


def _added_files(folder: Path, files: Mapping[str, ReleaseFile]) -> list[str]:
    present = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    # Git and the hub's client keep their own state in hidden files.
    added = [n for n in map(Path.as_posix, present) if n not in files and not n.startswith(".")]
    return [f"{folder} also holds files of your own: {', '.join(added)}."] if added else []


def _remove_if_empty(inner: Path, folder: Path) -> None:
    while inner.is_relative_to(folder) and not inner.is_symlink() and not any(inner.iterdir()):
        inner.rmdir()
        inner = inner.parent


def _read_ledger(layout: Layout) -> _Ledger:
    return read_as(_Ledger, layout.release_ledger, FORMAT) or _Ledger()
