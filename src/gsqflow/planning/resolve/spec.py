"""A config together with the identity of everything it names."""

from collections.abc import Sequence
from os.path import normpath
from pathlib import Path

from pydantic import BaseModel

from gsqflow.config.completion import Pins, completed, stated_values
from gsqflow.config.defaults import Values
from gsqflow.config.pins import differing
from gsqflow.config.schema import CompletedConfig, Config
from gsqflow.config.text import Source, Text
from gsqflow.errors import GsqflowError
from gsqflow.evaluation.tasks import find_tasks
from gsqflow.files import digest_of
from gsqflow.gguf.header import read_header
from gsqflow.models.shape import ModelShape
from gsqflow.models.sources import hub
from gsqflow.planning.resolve.budget import settle_allocation
from gsqflow.planning.resolve.checks import baseline_parts, check_fit, check_projector
from gsqflow.planning.resolve.datasets import asked_for, find_commits, hub_parts
from gsqflow.planning.resolve.fingerprints import Fingerprints, digest_in, fingerprints
from gsqflow.planning.resolve.gguf_base import base_files
from gsqflow.planning.resolve.gguf_plan import check_exports, settle_formats
from gsqflow.planning.resolve.implied import ModelFacts
from gsqflow.planning.resolve.model_source import LocalModel, ModelSource, hub_source
from gsqflow.planning.resolve.options import check_extras, check_options
from gsqflow.planning.resolve.padding import (
    Candidate,
    Rewriting,
    described,
    padded_contents,
    padded_shape,
    stated_widths,
    whole_range,
)
from gsqflow.planning.resolve.self_chat import check_self_chat
from gsqflow.planning.resolve.size_range import SizeRange, size_range
from gsqflow.planning.resolve.size_target import (
    check_reachable,
    check_target,
    size_in_bytes,
    with_size,
)
from gsqflow.planning.resolve.train_checks import check_train
from gsqflow.text.documents import holds_conversations
from gsqflow.text.files import format_of
from gsqflow.text.folders import is_dataset_folder
from gsqflow.text.sources import find_files, location

SIZE_KEYS = ("model", "revision", "target_size", "fit", "export")


class Spec(BaseModel):
    """All that a job needs to know. Jobs read it from the manifest, never from the config file."""

    stated: Values  # the keys that the user stated
    pins: Values = {}  # what the output keeps, where today's defaults would give other values
    config: CompletedConfig
    model: ModelSource
    files: Fingerprints  # of the local model and text
    workdir: Path  # what the config's relative paths start from
    text_files: dict[str, list[str]]  # by source; none for a hub data set
    dataset_commits: dict[str, str | None] = {}  # of the hub's data sets, by `asked_for`
    tasks: dict[str, list[str]] = {}  # the local files of each, of which a built-in one has none
    chats: list[str] = []  # the sources whose first file holds conversations
    gguf_files: list[str] = []  # the parts of the base or of the file to refine, or the converter
    baseline_files: dict[str, list[str]] = {}  # the parts of each, by its name
    fallbacks: list[str] = []  # notices of the types that rows don't fit
    trains_on_examples: bool = False  # whether `train` has questions and answers, and not text
    size_range: SizeRange | None = None  # with `target_size` or `fit`
    rewriting: Rewriting | None = None  # if there is any, `model.shape` is the rewritten model's

    @property
    def original_shape(self) -> ModelShape:
        return self.rewriting.original if self.rewriting else self.model.shape

    def text_paths(self, source: str) -> list[Path]:
        return [self.workdir / name for name in self.text_files[source]]

    def pinned_parts(self, text: Text) -> list[Source]:
        """Return the text's parts, each data set of the hub at the commit that the output reads."""
        commits = (self.dataset_commits.get(asked_for(part)) for part in text.parts)
        return [
            part.model_copy(update={"revision": commit or part.revision})
            for part, commit in zip(text.parts, commits, strict=True)
        ]

    @property
    def model_name(self) -> str:
        """The hub's id, or the name of a folder without its path."""
        return self.config.model if self.model.revision else Path(normpath(self.model.folder)).name

    @property
    def init_gguf(self) -> Path | None:
        return self.workdir / name if (name := self.config.init_gguf) else None

    @property
    def refined_parts(self) -> list[Path]:
        """Those of `init_gguf`. An earlier release's manifest lists none, as it took only one."""
        others = [self.workdir / name for name in self.gguf_files[1:]]
        return [self.init_gguf, *others] if self.init_gguf else []

    @property
    def refined_digest(self) -> str | None:
        parts = [digest_in(self.files, path) for path in self.refined_parts]
        return digest_of(*parts) if parts else None

    def digest_of_file(self, name: str) -> str:
        return digest_in(self.files, self.workdir / name)


def resolve(
    stated: Config,
    facts: ModelFacts,
    pins: Pins,
    previous: Spec | None,
    read_contents: bool,
    related: Sequence[Spec] = (),
) -> Spec:
    """Complete the config, check it against the model, and identify the files that it names.

    `read_contents=False` skips hashing, for a look at a run that has no results to match.
    `related` are the output's earlier configs and other variants, whose data sets it stays on.
    """
    implied, folder, workdir = facts.implied(stated), facts.folder, Path.cwd()
    config: Config = completed(stated, implied, pins)
    kept = differing(*(c.model_dump(mode="json") for c in (config, completed(stated, implied))))
    check_extras(config)
    check_target(config)
    if config.rewrite is True:
        config.rewrite = implied["rewrite"]
    rewriting = _rewriting(config, facts, facts.paddings(stated))
    widths = rewriting.widths if rewriting else {}
    shape = padded_shape(facts.shape, folder, widths)
    if config.is_sized:
        weights = padded_contents(config, facts.shape, folder, {}).weights
        size = _begun_size(stated, shape, previous) or size_in_bytes(config, shape, weights, folder)
        config = with_size(config, size)
    text_files, chats = _texts(config, previous, facts.has_examples)
    tasks = find_tasks(config.eval)
    check_train(config, shape, facts.has_examples)
    check_self_chat(config, folder, previous.config if previous else None)
    gguf_files = base_files(config)
    check_options(config, shape)
    config, fallbacks = settle_formats(config, shape, folder)
    check_fit(config, shape)
    config = settle_allocation(config, shape)
    check_exports(config, shape)
    sizes = None
    if config.is_sized:
        contents = padded_contents(config, facts.shape, folder, widths)
        sizes = size_range(config, shape, contents, folder)
        sizes.weights, sizes.least_padding = weights, described(widths)
        is_free = stated.rewrite is True and config.rewrite == implied["rewrite"]
        if is_free and (paddings := facts.paddings(stated)):
            sizes = whole_range(paddings, sizes)
        if not _was_accepted(stated, size, sizes, previous):
            check_reachable(config, size, sizes)
    check_projector(config)
    baseline_files = baseline_parts(config, facts.shape, folder)

    local = None if hub.is_hub_id(config.model) else LocalModel.of(config, folder)
    names = [name for files in (*text_files.values(), *tasks.values()) for name in files]
    if config.init_gguf:
        gguf_files = [config.init_gguf, *map(str, read_header(Path(config.init_gguf)).parts[1:])]
    names += [*gguf_files, *filter(None, [config.self_chat.prompts])]
    names += [part for parts in baseline_files.values() for part in parts]
    paths = [*(local.paths if local else ()), *(workdir / name for name in names)]
    files = fingerprints(paths, previous.files if previous else {}) if read_contents else {}
    known = _known_commits([*filter(None, [previous]), *related])
    commits = find_commits(hub_parts(_parts(config), text_files), known) if read_contents else {}
    assert isinstance(config, CompletedConfig)
    return Spec(
        stated=stated_values(stated),
        pins=kept,
        config=config,
        model=local.source(shape, files) if local else hub_source(config, folder, shape),
        files=files,
        workdir=workdir,
        text_files=text_files,
        dataset_commits=commits,
        tasks=tasks,
        chats=chats,
        gguf_files=gguf_files,
        baseline_files=baseline_files,
        fallbacks=fallbacks,
        trains_on_examples=facts.has_examples,
        size_range=sizes,
        rewriting=rewriting,
    )


def _rewriting(config: Config, facts: ModelFacts, paddings: list[Candidate]) -> Rewriting | None:
    if isinstance(config.rewrite, bool) or not config.rewrite:
        return None
    return Rewriting(
        widths=stated_widths(config.rewrite, config, facts.shape, facts.folder),
        original=facts.shape,
        is_needed=not config.chooses_types
        or any(not each.widths and each.distortion is None for each in paddings),
    )


def _begun_size(stated: Config, shape: ModelShape, previous: Spec | None) -> int | None:
    """Stay with the bytes that a size first came to, as others would retrain all layers."""
    if not previous or previous.model.shape != shape:
        return None
    values = stated_values(stated)
    is_same = all(values.get(key) == previous.stated.get(key) for key in SIZE_KEYS)
    return previous.config.target_bytes if is_same else None


def _was_accepted(stated: Config, size: int, sizes: SizeRange, previous: Spec | None) -> bool:
    """The least size errs high, so it stops an output that has begun only if an edit raised it."""
    if not previous or previous.config.target_bytes != size:
        return False
    has_grown = previous.size_range and sizes.least_bytes > previous.size_range.least_bytes
    return not has_grown or previous.stated == stated_values(stated)


def _texts(
    config: Config, previous: Spec | None, has_examples: bool
) -> tuple[dict[str, list[str]], list[str]]:
    """Return each source's files, and the sources that hold conversations."""
    found = (find_files(key, text) for key, text in config.texts.items())
    text_files = {source: names for each in found for source, names in each.items()}
    chats = set()
    examples = config.texts.get("train.data") if has_examples else None
    for part in _parts(config):
        if examples and part in examples.parts:  # which have no column of text
            continue
        if not (names := text_files.get(part.source)):
            continue
        if previous and _is_as_before(part, names, previous):
            # Both are part of the windows' key, which an upgrade must not change.
            text_files[part.source] = previous.text_files[part.source]
            chats |= {part.source} & set(previous.chats)
        elif not is_dataset_folder(Path(location(part.source))):
            # This also finds a wrong column before any job starts.
            is_chat = holds_conversations(Path(names[0]), part.text_field)
            chats |= {part.source} if is_chat else set()
    return text_files, sorted(chats)


def _known_commits(specs: Sequence[Spec]) -> dict[str, str | None]:
    """Return the commit at which each data set was read. The first spec that has one counts."""
    return {
        name: spec.dataset_commits.get(name)
        for spec in reversed(specs)
        for name in map(asked_for, hub_parts(_parts(spec.config), spec.text_files))
    }


def _parts(config: Config) -> list[Source]:
    return [part for text in config.texts.values() for part in text.parts]


def _is_as_before(part: Source, names: list[str], previous: Spec) -> bool:
    """Whether the last run had this source, with these files and perhaps some that aren't text."""
    before = previous.text_files.get(part.source, [])
    if part not in _parts(previous.config) or not set(names) <= set(before):
        return False
    if any(format_of(Path(name)) or not Path(name).is_file() for name in set(before) - set(names)):
        return False
    known = previous.files.get(str(previous.workdir / names[0]))
    return known is not None and known.holds_for(Path(names[0]))


def pinned_revision(config: Config, previous: Spec | None) -> str | None:
    """Stay on the commit that the output began with, or a push to the hub would void a run."""
    asked = (config.model, config.revision)
    if previous and (previous.config.model, previous.config.revision) == asked:
        return previous.model.revision
    return config.revision


def check_unchanged(spec: Spec, reads_text: bool) -> None:
    """Refuse to go on if a file was written since the run identified it."""
    texts = {str(path) for source in spec.text_files for path in spec.text_paths(source)}
    texts |= {str(spec.workdir / name) for names in spec.tasks.values() for name in names}
    texts |= {str(spec.workdir / name) for name in [spec.config.self_chat.prompts] if name}
    for name, known in spec.files.items():
        if name in texts and not reads_text:
            continue
        if not known.holds_for(Path(name)):
            raise GsqflowError(f"{name} changed during the run. Run again to use it as it is now.")
