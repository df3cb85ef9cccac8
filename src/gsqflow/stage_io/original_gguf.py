"""The unquantized GGUF file from which llama.cpp's programs start."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gsqflow.export.gguf_model import write_gguf
from gsqflow.stage_io.io import JobIO


@contextmanager
def original_gguf(io: JobIO, name: str) -> Iterator[Path]:
    """Yield the converter's, or else our own, which is so quick to write that nothing keeps it."""
    if io.places:
        yield io.base_gguf()
        return
    with TemporaryDirectory(dir=io.folder) as folder:
        write_gguf(io.model(), {}, {}, name, path := Path(folder) / "original.gguf")
        yield path
