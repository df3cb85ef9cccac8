"""One split of a data set, on the hub or in a folder that is laid out like one there."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gsqflow.config.text import Source
from gsqflow.errors import GsqflowError
from gsqflow.files import Readable
from gsqflow.text import folders
from gsqflow.text.files import format_of
from gsqflow.text.records import Records, without_nulls
from gsqflow.text.sources import PRESETS

# The first of these that a data set has is read, unless the config names another.
SPLITS = {"calibration": ("train",), "evaluation": ("test", "validation", "train")}
# What a card may say of how its files are parsed. Only the `datasets` library goes by that.
READER_OPTIONS = ("field", "column_names", "names", "skiprows", "columns", "filters")
NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


@dataclass(frozen=True)
class HubFile:
    url: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def open(self, mode: str) -> Any:
        import fsspec

        return fsspec.open(self.url, mode)

    def __str__(self) -> str:
        return self.url


@dataclass(frozen=True)
class Split:
    name: str
    files: list[Readable]
    builder: Any = None  # of the `datasets` library, where our own readers can't read the files

    def records(self, source: str, seed: int | None) -> Records:
        rows = self.builder.as_streaming_dataset(self.name)
        for row in rows if seed is None else rows.shuffle(seed=seed):
            yield f"{source}, a row of {self.name}", without_nulls(row)


def find_split(path: str, part: Source, purpose: str) -> Split:
    """Return the split to read of the data set at `path`, a folder or a hub id."""
    folder = Path(path)
    if folder.is_dir() and not folders.lists_its_files(folder) and (splits := _by_name(folder)):
        if part.subset not in (None, "default"):
            raise GsqflowError(f"{part.source} has no subset {part.subset}: its card lists none.")
        name = _chosen(splits, part, purpose)
        return Split(name, splits[name])

    # Imported here, since it takes seconds and most runs don't need it.
    import datasets

    datasets.disable_progress_bars()
    datasets.config.USE_PARQUET_EXPORT = False  # a second host, which streaming has no need of
    subset = part.subset or (PRESETS[part.source].subset if part.source in PRESETS else None)
    with explained(part.source):
        builder = datasets.load_dataset_builder(path, subset, revision=part.revision)
    urls = {str(name): files for name, files in builder.config.data_files.items()}
    name = _chosen(urls, part, purpose)
    files: list[Readable] = [HubFile(url) if "://" in url else Path(url) for url in urls[name]]
    has_options = any(getattr(builder.config, option, None) for option in READER_OPTIONS)
    return Split(name, files, builder if has_options or not all(map(format_of, files)) else None)


def _by_name(folder: Path) -> dict[str, list[Readable]]:
    """Group files by the split that they name. Where none names one, all are for training."""
    files = [f for f in folders.visible_files(folder) if format_of(f) and f.name not in NOT_DATA]
    splits: dict[str, list[Readable]] = defaultdict(list)
    for file in files:
        if name := folders.split_of(file):
            splits[name].append(folder / file)
    return splits or ({"train": [folder / file for file in files]} if files else {})


def _chosen(splits: Collection[str], part: Source, purpose: str) -> str:
    name = part.split or next(name for name in (*SPLITS[purpose], *splits) if name in splits)
    if name not in splits:
        raise GsqflowError(f"{part.source} has no split {name}, only {', '.join(splits)}.")
    return name


@contextmanager
def explained(source: str) -> Iterator[None]:
    try:
        yield
    except GsqflowError:
        raise
    # The errors of `datasets`, of its readers and of the network share no base class.
    except Exception as error:
        reason = " ".join(str(error.__cause__ or error).split()[:60])
        hint = " Name one with `subset`." if "Config name is missing" in reason else ""
        raise GsqflowError(f"Can't read the data set {source}: {reason}{hint}") from error
