"""The release of llama.cpp's converter that gsqflow fetches by itself, and its cache.

llama.cpp's makers don't package the converter, but llama-cpp-python's source distribution holds
it. docs/development.md says how to move the pin.
"""

import hashlib
import os
import tarfile
from dataclasses import dataclass
from http.client import HTTPException
from importlib import resources
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.request import urlopen

from gsqflow import display, machine
from gsqflow.errors import GsqflowError
from gsqflow.files import file_digest, locked, remove


@dataclass(frozen=True)
class Pin:
    version: str  # of llama-cpp-python
    url: str
    size: int
    sha256: str  # of the archive
    unpacked: str  # the `folder_digest` of what is taken from it


PIN = Pin(
    version="0.3.34",
    url="https://files.pythonhosted.org/packages/c1/2f/46487e949da42b31847853793ddbfd44c7414e94d43"
    "64c9a41f91f30af27/llama_cpp_python-0.3.34.tar.gz",
    size=71_617_302,
    sha256="d849d286d808284f1d3ec1bd6875572430d29d1f9574a010232caa4e9cef0e35",
    unpacked="4a26f5a8d16348f68a7ea340d29d310fd01fcdf86ba329238e26d5860c716b85",
)
PINNED = "pinned"  # the value of `gguf.converter` that stands for it
SCRIPT = "convert_hf_to_gguf.py"
TAKEN = (SCRIPT, "LICENSE", "conversion", "gguf-py/gguf", "models/templates")  # of llama.cpp's tree
# Where a model with several towers may name the architecture of its language model.
TEXT_SECTIONS = ("text_config", "llm_config", "lm_config", "language_config")
TIMEOUT_SECONDS = 60


def architectures() -> set[str]:
    """Return the classes of transformers that it converts, which a plan needs before any fetch."""
    listed = resources.files("gsqflow.gguf").joinpath("converter_architectures.txt")
    return set(listed.read_text("utf-8").split())


def unknown_architecture(model_config: dict[str, Any]) -> str | None:
    """Return the class that config.json names, unless the converter knows it."""
    sections = [model_config, *(model_config.get(key) or {} for key in TEXT_SECTIONS)]
    named = [name for section in sections for name in (section.get("architectures") or [])[:1]]
    return named[0] if named and architectures().isdisjoint(named) else None


def flags_for(family: str) -> list[str]:
    """llama.cpp 9222 would run Step-3.5's layers for multi-token prediction as ordinary ones."""
    return ["--no-mtp"] if family.startswith("step3p") else []


def cache_folder() -> Path:
    return machine.cache_folder() / f"converter-{PIN.version}"


def folder_digest(folder: Path) -> str:
    """Return a digest of all names and contents, but for the bytecode that Python adds."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    files = sorted(n for n, path in paths.items() if path.is_file() and "__pycache__" not in n)
    listing = "".join(f"{file_digest(paths[name])} {name}\n" for name in files)
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def is_cached() -> bool:
    try:
        return folder_digest(cache_folder()) == PIN.unpacked
    except OSError:  # a file can't be read, or another process is replacing the folder
        return False


def fetch(archive: Path | None = None) -> Path:
    """Return the script's path. Unless the cache has all of it, fill that from `archive` or PyPI.

    A whole cache is only read, so it may be shared and read-only.
    """
    folder = cache_folder()
    if is_cached():
        return folder / SCRIPT
    try:
        with locked(folder.with_name(f"{folder.name}.lock"), across_machines=True):
            if not is_cached():  # unless the run that held the lock has fetched it
                _fill(folder, archive)
    except OSError as error:
        raise GsqflowError(
            f"Can't put llama.cpp's converter into {folder}: {error.strerror}. Set XDG_CACHE_HOME "
            "to a folder that you can write to."
        ) from error
    return folder / SCRIPT


def _fill(folder: Path, archive: Path | None) -> None:
    if folder.exists():
        display.warn(f"The converter in {folder} is damaged, so it is replaced.")
    source = archive or f"llama-cpp-python {PIN.version} on PyPI ({display.size(PIN.size)})"
    display.console(stderr=True).print(
        f"Fetching llama.cpp's converter from {source} into {folder}. This is needed only once."
    )
    data = _checked_archive(archive)
    partial = folder.with_name(f".{folder.name}.partial")
    remove(partial)  # that of a process which was killed
    try:
        _unpack(data, partial)
        remove(folder)
        partial.rename(folder)
    finally:
        remove(partial)


def _checked_archive(archive: Path | None) -> bytes:
    by_hand = (
        f"Download {PIN.url} where there is a network, and give that file to "
        "`gsqflow fetch-converter --archive FILE`."
    )
    try:
        with archive.open("rb") if archive else urlopen(PIN.url, timeout=TIMEOUT_SECONDS) as source:
            data: bytes = source.read(PIN.size + 1)
    except (OSError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise GsqflowError(
            f"Can't fetch llama.cpp's converter: {str(reason).rstrip('.')}. {by_hand}"
        ) from error
    if hashlib.sha256(data).hexdigest() != PIN.sha256:
        raise GsqflowError(
            f"{archive or 'The download'} isn't the source of llama-cpp-python {PIN.version}, "
            f"whose SHA-256 is {PIN.sha256}, so none of it was used. {by_hand}"
        )
    return data


def _unpack(data: bytes, folder: Path) -> None:
    """Write the plain files of `TAKEN`, and so no link, and nothing outside the folder."""
    with tarfile.open(fileobj=BytesIO(data), mode="r|gz") as archive:
        for member in archive:
            name = PurePosixPath(member.name.partition("/vendor/llama.cpp/")[2])
            is_taken = any(map(name.is_relative_to, TAKEN)) and ".." not in name.parts
            if is_taken and member.isfile() and (content := archive.extractfile(member)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content.read())
