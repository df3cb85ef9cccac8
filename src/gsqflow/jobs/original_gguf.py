"""The unquantized GGUF file from which llama.cpp's programs start."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gsqflow.export.gguf_model import write_gguf
from gsqflow.jobs.io import JobIO


@contextmanager
def original_gguf(io: JobIO, name: str) -> Iterator[Path]:
    """It is as large as the model and quick to write, so no result keeps it."""
    with TemporaryDirectory(dir=io.folder) as folder:
        write_gguf(io.model(), {}, {}, name, path := Path(folder) / "original.gguf")
        yield path
