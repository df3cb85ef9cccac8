"""The unquantized GGUF file from which llama.cpp's programs start."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gsqflow.gguf.writer import unquantized_file
from gsqflow.stage_io.io import JobIO


@contextmanager
def original_gguf(io: JobIO, name: str) -> Iterator[Path]:
    """Yield the converter's file, or else our own, which is too quick to write to be kept."""
    if io.places:
        yield io.base_gguf()
        return
    with TemporaryDirectory(dir=io.folder) as folder:
        path = Path(folder, "original.gguf")
        unquantized_file(io.model(), name, {}, Path(folder)).write(path)
        yield path
