"""Whether a GGUF file in `baseline` can be scored, known before the first layer."""

from pathlib import Path

from gsqflow.errors import GsqflowError
from gsqflow.gguf.checkpoint import GgufCheckpoint, other_weights, values_of
from gsqflow.gguf.header import read_header
from gsqflow.gguf.places import Places
from gsqflow.gguf.repair import other_metadata
from gsqflow.models.block_model import BlockModel

# Another model's matrix is at about 0 from this one's, and a ruinous quantizer's is well above.
LEAST_COSINE = 0.3


def check_file(path: Path, model: BlockModel, places: Places | None) -> None:
    """Refuse a file of another model or tokenizer, or one with a type that can't be read."""
    if fault := other_metadata(path, model) or other_weights(
        GgufCheckpoint(path, model, places), model, LEAST_COSINE
    ):
        raise GsqflowError(f"{path} can't be scored as a file of this model: {fault}.")
    matrices = (place for place in read_header(path).tensors.values() if len(place.shape) > 1)
    for place in {place.type_number: place for place in matrices}.values():
        values_of(place, range(1))
