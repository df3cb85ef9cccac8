"""A folder of text: its files, and whether they are laid out as a data set."""

import os
import re
from pathlib import Path

from gsqflow.config.yaml_files import front_matter
from gsqflow.text.files import format_of

CARD = "README.md"
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")  # as the hub writes a split of any name
_TRAINING_SPLIT = re.compile(r"(^|/)train([-_.]?\d+|-of-)*[./]")


def entries(folder: Path) -> list[Path]:
    """Return all that a folder holds, by relative path. Links and hidden folders stay closed."""
    paths: list[Path] = []
    for parent, folders, files in os.walk(folder):
        closed = [n for n in folders if n.startswith(".") or Path(parent, n).is_symlink()]
        folders[:] = [name for name in folders if name not in closed]
        paths += (Path(parent, name).relative_to(folder) for name in (*files, *closed))
    return sorted(paths)


def visible_files(folder: Path) -> list[Path]:
    return [p for p in entries(folder) if not p.name.startswith(".") and (folder / p).is_file()]


def split_of(file: Path) -> str | None:
    """Return the split that a path within the folder names."""
    if shard := _SHARD.fullmatch(file.as_posix()):
        return shard[1]
    words = re.split(r"[-/._ \d]+", file.as_posix())
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def lists_its_files(folder: Path) -> bool:
    """Whether the folder's card says which files each subset and split has."""
    return bool(front_matter(folder / CARD).get("configs"))


def is_dataset_folder(path: Path) -> bool:
    """Whether a folder has a card or splits. One file with `test` in its name isn't enough."""
    if not path.is_dir():
        return False
    if lists_its_files(path):
        return True
    has_card, files = bool(front_matter(path / CARD)), visible_files(path)
    data = [file for file in files if format_of(file) not in (None, None if has_card else ".txt")]
    in_splits = [file for file in data if split_of(file)]
    if not in_splits:
        return has_card
    return in_splits == data or any(_TRAINING_SPLIT.search(file.as_posix()) for file in data)
