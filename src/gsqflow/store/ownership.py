"""Telling our files in an output folder from the user's, and keeping the two apart."""

import glob
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from gsqflow.config.schema import Config
from gsqflow.config.text import GENERATED
from gsqflow.config.variants import FOLDER
from gsqflow.errors import GsqflowError
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.result_files import ANSWERS, LAYERS_TABLE, METRICS, TRAINED_MODEL
from gsqflow.planning.graph.train import TRAINED
from gsqflow.store.checksummed import is_as_written
from gsqflow.store.layout import RECORD, REPORT, Layout
from gsqflow.store.records import read_versioned
from gsqflow.store.status import FORMAT as STATUS_FORMAT
from gsqflow.store.worklist import Worklist
from gsqflow.text.sources import location

FIRST_REPORTS = b'content="gsqflow report 1"'  # which had no checksum
LOG_OPENING = b" INFO Attempt "


def in_the_way(path: Path) -> GsqflowError:
    return GsqflowError(
        f"{path} isn't as gsqflow wrote it, and the run would overwrite it. Move it away, or "
        "choose another `output`."
    )


def check_report(layout: Layout) -> None:
    path = layout.root / REPORT
    if path.exists() and not (is_as_written(path) or FIRST_REPORTS in _opening(path)):
        raise in_the_way(path)


def check_overwrites(work: Worklist) -> None:
    """Refuse to begin if a file of the user's lies where the attempt writes one in place."""
    layout = work.layout
    check_report(layout)
    for job in work.pending:
        _check_logs(layout, job)
    tracking = layout.tracking / "run.json"
    if work.plan.config.wandb.project and _is_foreign_json(tracking, {"id", "logged"}):
        raise in_the_way(tracking)


def _check_logs(layout: Layout, job: Job) -> None:
    if _is_foreign_json(layout.status(job), {"key", "attempt", "state"}):
        raise in_the_way(layout.status(job))
    if _has_contents(log := layout.log(job)) and LOG_OPENING not in _opening(log):
        raise in_the_way(log)


def _is_foreign_json(path: Path, keys: set[str]) -> bool:
    return _has_contents(path) and not keys <= (read_versioned(path, STATUS_FORMAT) or {}).keys()


def _has_contents(path: Path) -> bool:
    """A power cut may leave a file of ours empty, or full of zeros."""
    return path.is_dir() or bool(_opening(path).strip(b"\0"))


def _opening(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4096)


def check_inputs(config: Config, root: Path) -> None:
    """Refuse an input that the run would replace, or that would take in the run's own files.

    `root` is the output folder, or that of the whole sweep.
    """
    root, layout = root.resolve(), Layout(config.output_folder)
    reserved = layout.reserved_names | {FOLDER, layout.work.name}
    if not (config.train or (layout.root / TRAINED.folders).exists()):
        reserved -= {"train", TRAINED_MODEL}  # which are common names of users' own folders
    for key, name in _inputs(config):
        path = Path(name).resolve()
        if path.is_relative_to(root) and reserved & set(path.relative_to(root).parts[:1]):
            raise GsqflowError(
                f"{key}: {name} lies in the output folder, where a run may replace it. Copy it "
                "elsewhere and name the copy, or choose another `output`."
            )
        if key.endswith("source") and _takes_in(name, config):
            raise GsqflowError(
                f"{key}: {name} would take in the files that the run writes to {layout.root}, and "
                "read them as text. Choose an `output` outside it."
            )


def _inputs(config: Config) -> Iterator[tuple[str, str]]:
    single = {"model": config.model, "init.gguf": config.init_gguf}
    single |= {"eval.answers": config.eval.answers, "gguf.projector": config.gguf.projector}
    single |= {"gguf.converter": config.gguf.converter, "gguf.base": config.gguf.base}
    single |= {"self_chat.prompts": config.self_chat.prompts}
    if isinstance(config.allocation, str):
        single["allocation"] = config.allocation
    named = [*single.items(), *(("eval.tasks", task) for task in config.eval.tasks)]
    named += [("baseline", path) for path in config.baseline_files.values()]
    yield from ((key, name) for key, name in named if name and Path(name).exists())
    for key, text in config.texts.items():
        for name in (location(part.source) for part in text.parts if part.source not in GENERATED):
            if Path(name).exists() or glob.has_magic(name):
                yield f"{key}.source", name


def _takes_in(source: str, config: Config) -> bool:
    pattern, output = Path(source).resolve(), config.output_folder.resolve()
    if pattern.is_file():
        return False
    # One of each kind of file that could pass for text, at each depth.
    written = [METRICS, LAYERS_TABLE, f"export/{LAYERS_TABLE}"]
    written += ["../../sweep.csv"] if output.parent.name == FOLDER else []
    written += [f"{name}/{RECORD}" for name in ("export", "tokens/evaluation", "layers/000/pack")]
    written += [f"tasks/original/answers/{ANSWERS}"] if config.eval.answers else []
    model = Path(config.model)
    if config.export != ["gguf"] and (not model.is_dir() or (model / "merges.txt").exists()):
        written += ["model/merges.txt"]
    parts = [*map(glob.escape, pattern.parts), "**", "*"] if pattern.is_dir() else pattern.parts
    return any(_matches(parts, (output / name).resolve().parts) for name in written)


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Match as `glob` does, whose wildcards pass over hidden names."""
    if not pattern or not parts:
        return not pattern and not parts
    if parts[0].startswith(".") and not pattern[0].startswith(".") and pattern[0] != "**":
        return False
    if pattern[0] != "**":
        return fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:])
    is_visible = not parts[0].startswith(".")
    return _matches(pattern[1:] or ["*"], parts) or (is_visible and _matches(pattern, parts[1:]))
