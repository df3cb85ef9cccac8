"""The one reader of each file type. All of them stream."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from gsqflow.errors import GsqflowError
from gsqflow.files import Readable
from gsqflow.text.json_files import json_document, json_lines
from gsqflow.text.records import Records, without_nulls
from gsqflow.text.tables import table_rows

PARQUET_ROWS = 256
UNTYPED = (".csv", ".tsv")  # whose cells can hold a list only as JSON


def format_of(path: Readable) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in SUFFIXES else None


def read_records(path: Readable) -> Records:
    return _READERS[format_of(path) or ""](path)


def _parquet(path: Readable) -> Records:
    # Imported here, since planning a run without such files shouldn't wait for it.
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as stored, parquet.ParquetFile(stored) as file:
            batches = file.iter_batches(PARQUET_ROWS, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", without_nulls(row)
    except (pyarrow.ArrowException, OSError) as error:
        raise GsqflowError(f"{path} is not a readable Parquet file: {error}") from error


_READERS: dict[str, Callable[[Readable], Records]] = {
    ".jsonl": json_lines,
    ".json": json_document,
    ".csv": partial(table_rows, delimiters=",;\t|"),
    ".tsv": partial(table_rows, delimiters="\t,;|"),
    ".parquet": _parquet,
}
SUFFIXES = (".txt", *_READERS)
