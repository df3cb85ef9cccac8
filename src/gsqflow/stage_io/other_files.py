"""Opening the GGUF files in `baseline`, and knowing before the first layer that they can be."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import GGUF, GGUF_EXTRAS
from gsqflow.export.folder import write_side_files
from gsqflow.gguf.checkpoint import GgufCheckpoint, other_weights, values_of
from gsqflow.gguf.header import read_header
from gsqflow.gguf.repair import other_metadata
from gsqflow.gguf.rewrite_note import rewritten_widths
from gsqflow.models.block_model import BlockModel
from gsqflow.models.rewrite.widths import rewritten_config
from gsqflow.models.shape import read_model_config
from gsqflow.models.sources.checkpoint import Checkpoint
from gsqflow.stage_io.io import JobIO

# Another model's matrix is at about 0 from this one's, and a ruinous quantizer's is well above.
LEAST_COSINE = 0.3


def is_rewritten(path: Path, model: BlockModel) -> bool:
    return rewritten_widths(read_header(path), model.folder) is not None


@contextmanager
def opened_file(path: Path, io: JobIO, original: BlockModel) -> Iterator[BlockModel]:
    """Yield the model that a file holds. A rewritten one takes no weights from `original`."""
    if (widths := rewritten_widths(read_header(path), original.folder)) is None:
        yield io.exported_model(GGUF, path)
    elif not io.places:  # the file has all weights, under known names
        with TemporaryDirectory(dir=io.folder) as name:
            config = rewritten_config(read_model_config(original.folder), widths)
            write_side_files(original, config, folder := Path(name))
            yield io.model(folder, GgufCheckpoint(path, io.model(folder, Checkpoint([]))))
    elif path.with_name(GGUF_EXTRAS).is_dir():
        yield io.model_with_extras(path)
    else:
        raise GsqflowError(
            f"{path} is of a rewritten model, and so can be scored only with the folder "
            f"{GGUF_EXTRAS}/ beside it, as it lies in the output of the run that made it."
        )


def check_baseline_files(io: JobIO, model: BlockModel) -> None:
    for path in io.sources.baseline_files.values():
        _check_file(path, io, model)


def _check_file(path: Path, io: JobIO, model: BlockModel) -> None:
    """Refuse a file of another model or tokenizer, or one with a type that can't be read."""
    if is_rewritten(path, model):  # whose weights aren't comparable with the model's
        with opened_file(path, io, model) as rewritten:
            fault = other_metadata(path, rewritten)
    else:
        fault = other_metadata(path, model) or other_weights(
            GgufCheckpoint(path, model, io.places), model, LEAST_COSINE
        )
    if fault:
        raise GsqflowError(f"{path} can't be scored as a file of this model: {fault}.")
    matrices = (place for place in read_header(path).tensors.values() if len(place.shape) > 1)
    for place in {place.type_number: place for place in matrices}.values():
        values_of(place, range(1))
