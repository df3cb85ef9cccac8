"""What a `source` of text names: a preset, a data set on the hub, a folder or files."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path

from gsqflow.config.text import GENERATED, Source, Text
from gsqflow.errors import GsqflowError
from gsqflow.text.files import SUFFIXES, format_of
from gsqflow.text.folders import is_dataset_folder, visible_files


@dataclass(frozen=True)
class Preset:
    dataset: str
    subset: str | None = None
    rows_are_lines: bool = False  # of one long text, and not documents


PRESETS = {
    "c4": Preset("allenai/c4", "en"),
    "fineweb_edu": Preset("HuggingFaceFW/fineweb-edu", "sample-10BT"),
    "open_thoughts": Preset("open-thoughts/OpenThoughts-114k", "default"),
    "wikitext2": Preset("Salesforce/wikitext", "wikitext-2-raw-v1", rows_are_lines=True),
}


def location(source: str) -> str:
    """Return a source's path or hub id. A preset's hub id may also be a local copy's path."""
    return PRESETS[source].dataset if source in PRESETS else source


def text_name(text: Text) -> str:
    names = (
        GENERATED.get(name) or (name if _is_hub_id(name) else Path(name).name)
        for name in (part.source for part in text.parts)
    )
    return " + ".join(names)


def find_files(key: str, text: Text) -> dict[str, list[str]]:
    """Return each source's local files. A hub data set has none."""
    files = {}
    for part in (part for part in text.parts if part.source not in GENERATED):
        try:
            files[part.source] = _files_of(part)
        except GsqflowError as error:
            raise GsqflowError(f"{key}.source: {error}") from None
    return files


def _files_of(part: Source) -> list[str]:
    path = Path(location(part.source))
    dataset = is_dataset_folder(path)
    if path.is_dir():
        names = [str(path / file) for file in visible_files(path) if dataset or format_of(file)]
    elif path.is_file():
        names = [part.source]
    elif _is_hub_id(location(part.source)):
        return []
    else:
        matches = glob.glob(part.source, recursive=True)  # noqa: PTH207 (may be absolute)
        names = [name for name in matches if Path(name).is_file()]
    if not names:
        raise GsqflowError(_explain_missing(part.source))
    if not dataset:
        for name in names:
            if format_of(Path(name)) is None:
                raise GsqflowError(f"{name} is none of {', '.join(SUFFIXES)}, gzipped or not.")
        if part.subset or part.split or part.revision:
            raise GsqflowError(
                f"`subset`, `split` and `revision` are for data sets, not for {part.source}."
            )
    return sorted(names)


def _is_hub_id(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII)) and not format_of(
        Path(source)
    )


def _explain_missing(source: str) -> str:
    path = Path(source)
    if path.is_dir():
        return f"the folder {path.absolute()} holds none of {', '.join(SUFFIXES)}."
    if glob.has_magic(source):
        return f"no file matches {path.absolute()}."
    if path.suffix or "/" in source:
        return f"there is no file {path.absolute()}."
    return (
        f"`{source}` is no file, folder or preset ({', '.join([*PRESETS, *GENERATED])}). "
        "A hub data set is written OWNER/NAME."
    )
