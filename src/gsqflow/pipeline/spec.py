"""A config together with the identity of everything it names."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from gsqflow.config.completion import choose_edition, completed
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.evaluation.tasks import find_tasks
from gsqflow.files import digest_of, file_digest
from gsqflow.models import sources
from gsqflow.models.shape import ModelShape, read_shape
from gsqflow.pipeline.budget import settle_allocation, with_allocation_file
from gsqflow.pipeline.checks import check_fit, check_output
from gsqflow.pipeline.gguf_plan import check_exports, settle_formats
from gsqflow.pipeline.options import check_extras, check_options
from gsqflow.pipeline.size_target import check_reachable, check_target
from gsqflow.text.documents import first_column
from gsqflow.text.sources import find_files, is_dataset_folder, location

UNREAD = "unread"
SLOW_TO_HASH = 1 << 30


class ModelSource(BaseModel):
    folder: Path
    revision: str | None  # the commit, for a hub model
    digest: str  # of the weights, config and tokenizer
    extras_digest: str  # of the files that are copied into the export
    template_digest: str | None = None  # of the chat template, which is among those
    shape: ModelShape


class Fingerprint(BaseModel):
    """A file's digest, trusted for as long as the file system reports no change."""

    stat: tuple[int, int, int]  # size, and the times of the last write and the last change
    sha256: str


class Spec(BaseModel):
    """All that a job needs to know. Jobs read it from the manifest, never from the config file."""

    config: Config
    model: ModelSource
    files: dict[str, Fingerprint]  # local model and text files, by absolute path
    workdir: Path  # what the config's relative paths start from
    text_files: dict[str, list[str]]  # by source; none for a hub data set
    tasks: dict[str, list[str]] = {}  # the local files of each, of which a built-in one has none
    chats: list[str] = []  # the sources whose first file holds conversations
    fallbacks: list[str] = []  # notices of the types that rows don't fit

    def text_paths(self, source: str) -> list[Path]:
        return [self.workdir / name for name in self.text_files[source]]

    @property
    def init_gguf(self) -> Path | None:
        return self.workdir / name if (name := self.config.init_gguf) else None

    def task_file(self, task: str) -> Path | None:
        return next((self.workdir / name for name in self.tasks[task]), None)

    def digest_of_file(self, name: str) -> str:
        return _digest(self.files, self.workdir / name)

    def text_digests(self, source: str) -> list[str]:
        return [_digest(self.files, path) for path in self.text_paths(source)]


def resolve(config: Config, previous: Spec | None, read_contents: bool = True) -> Spec:
    """Complete the config, and identify the model and the text. Downloads no weights.

    `read_contents=False` skips hashing, for a look at a run that has no results to match.
    """
    check_output(config)
    config = with_allocation_file(config)
    config = completed(config, choose_edition(config, previous.config if previous else None))
    check_extras(config)
    check_target(config)
    found = (find_files(key, text) for key, text in config.texts.items())
    text_files = {source: names for each in found for source, names in each.items()}
    tasks = find_tasks(config.eval)
    chats = _conversations(config, text_files)
    workdir = Path.cwd()
    from_hub = sources.is_hub_id(config.model)
    if from_hub:
        folder = sources.hub_snapshot(config.model, _pinned_revision(config, previous))
    elif config.revision:
        raise GsqflowError(f"revision is for hub models, and {config.model} is a folder.")
    else:
        folder = workdir / config.model
    shape = read_shape(folder)
    check_options(config, shape)
    config, fallbacks = settle_formats(config, shape, folder)
    check_fit(config, shape)
    config = settle_allocation(config, shape)
    check_exports(config, shape)
    check_reachable(config, shape)

    core_patterns = ["config.json", "*.safetensors", sources.INDEX, *sources.TOKENIZER_FILES]
    if config.trust_remote_code:
        core_patterns += sources.CODE_FILES
    core = [] if from_hub else sources.matching(folder, core_patterns)
    extras = [] if from_hub else sources.matching(folder, sources.EXTRA_FILES)
    texts = [workdir / name for names in (*text_files.values(), *tasks.values()) for name in names]
    weights = [*core, workdir / config.init_gguf] if config.init_gguf else core
    known = previous.files if previous else {}
    files = _fingerprints([*weights, *extras, *texts], known) if read_contents else {}

    def digest(paths: list[Path]) -> str:
        if from_hub:
            return folder.name
        return digest_of({path.name: _digest(files, path) for path in paths})

    model = ModelSource(
        folder=folder,
        revision=folder.name if from_hub else None,
        digest=digest(core),
        extras_digest=digest(extras),
        template_digest=digest([path for path in extras if "chat_template" in path.name]),
        shape=shape,
    )
    return Spec(
        config=config,
        model=model,
        files=files,
        workdir=workdir,
        text_files=text_files,
        tasks=tasks,
        chats=chats,
        fallbacks=fallbacks,
    )


def _conversations(config: Config, text_files: dict[str, list[str]]) -> list[str]:
    """Look at each source's first record, which also finds a wrong column before any job starts."""
    chats = set()
    for part in (part for text in config.texts.values() for part in text.parts):
        names = text_files.get(part.source)
        if names and not is_dataset_folder(Path(location(part.source))):
            column = first_column(Path(names[0]), part.text_field)
            chats |= {part.source} if column and column.is_chat else set()
    return sorted(chats)


def _pinned_revision(config: Config, previous: Spec | None) -> str | None:
    """Stay on the commit that the output began with, or a push to the hub would void a run."""
    asked = (config.model, config.revision)
    if previous and (previous.config.model, previous.config.revision) == asked:
        return previous.model.revision
    return config.revision


def _digest(files: dict[str, Fingerprint], path: Path) -> str:
    return files[str(path)].sha256 if str(path) in files else UNREAD


def _fingerprints(paths: list[Path], known: dict[str, Fingerprint]) -> dict[str, Fingerprint]:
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


def check_unchanged(spec: Spec, reads_text: bool) -> None:
    """Refuse to go on if a file was written since the run identified it."""
    texts = {str(path) for source in spec.text_files for path in spec.text_paths(source)}
    texts |= {str(spec.workdir / name) for names in spec.tasks.values() for name in names}
    for name, known in spec.files.items():
        if name in texts and not reads_text:
            continue
        path = Path(name)
        # Change times are left out: a chmod alters them, and so may a network file system.
        untouched = path.is_file() and _file_state(path)[:2] == known.stat[:2]
        if not untouched and not (path.is_file() and file_digest(path) == known.sha256):
            raise GsqflowError(f"{path} changed during the run. Run again to use it as it is now.")


def _file_state(path: Path) -> tuple[int, int, int]:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
