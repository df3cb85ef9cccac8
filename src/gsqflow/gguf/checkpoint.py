"""A GGUF file's tensors, under the names and in the row order of transformers."""

import logging
import re
from abc import ABC, abstractmethod
from pathlib import Path

import torch
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.formats.lookup import dequantize_gguf, gguf_format
from gsqflow.formats.table import TYPE_NAMES
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.gguf.header import TensorPlace, read_header
from gsqflow.gguf.names import gguf_name, row_order
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU, Checkpoint

logger = logging.getLogger(__name__)

LEAST_LIKENESS = 0.7  # the cosine; even one bit a weight keeps 0.8


def in_file_order(model: BlockModel, name: str, rows: Tensor, undo: bool = False) -> Tensor:
    order = row_order(model.config.model_type, name, len(rows), model.config.head_dim)
    if order is None:
        return rows
    return rows[torch.tensor(order).argsort() if undo else torch.tensor(order)]


def stored_rows(place: TensorPlace, rows: range | None = None) -> Tensor:
    """Return `[rows, bytes]` of a tensor, by default all."""
    rows = rows or range(place.rows)
    data = torch.empty(len(rows), place.size // place.rows, dtype=torch.uint8)
    with place.path.open("rb") as file:
        file.seek(place.start + rows.start * data.shape[1])
        file.readinto(data.view(-1).numpy().data)
    return data


def values_of(place: TensorPlace, data: Tensor) -> Tensor:
    """Return some of a tensor's stored rows in float32."""
    try:
        return dequantize_gguf(data, place.type_number)
    except NotImplementedError as error:
        raise GsqflowError(f"{place.path} holds a tensor of a type that can't be read.") from error


class InFile(Checkpoint, ABC):
    """The weights that a GGUF file holds, by their names in the model."""

    @abstractmethod
    def tensors_of(self, key: str) -> list[TensorPlace]:
        """Return the file's tensors that hold some of a weight."""

    def held_rows(self, key: str) -> slice | list[int]:
        return slice(None)


class GgufCheckpoint(InFile):
    """A file of a family whose names are known here."""

    def __init__(self, path: Path, original: BlockModel) -> None:
        super().__init__([])
        self.path, self.original, tensors = path, original, read_header(path).tensors
        names = {key: gguf_name(key) for key in original.model.state_dict()}
        self.places: dict[str, TensorPlace] = {
            key: tensors[name] for key, name in names.items() if name in tensors
        }
        self.keys = sorted(self.places)

    def read(self, key: str, rows: range | None = None, device: torch.device = CPU) -> Tensor:
        return values_of(self.places[key], self._rows(key)).view(self.shape(key)).to(device)

    def read_quantized(self, key: str, device: torch.device) -> QuantizedWeight:
        weight = gguf_format(TYPE_NAMES[self.places[key].type_number]).decode(self._rows(key))
        return QuantizedWeight(**{name: part.to(device) for name, part in weight.parts().items()})

    def shape(self, key: str) -> list[int]:
        return self.places[key].shape

    def tensors_of(self, key: str) -> list[TensorPlace]:
        return [self.places[key]]

    def _rows(self, key: str) -> Tensor:
        data = stored_rows(self.places[key])
        return in_file_order(self.original, gguf_name(key), data, undo=True)


def check_same_model(file: GgufCheckpoint, model: BlockModel) -> None:
    """Refuse a file with other tensors or other weights, or with a type that can't be read."""
    tried, same_norms = set(), True
    for key, stored in model.source_keys.items():
        if key == "lm_head.weight" and key not in file.places and model.is_tied:
            continue
        if key not in file.places or file.shape(key) != model.checkpoint.shape(stored):
            raise GsqflowError(f"init.gguf: {file.path} lacks the model's {key}, in its shape.")
        if len(file.shape(key)) == 1:
            same_norms &= torch.allclose(file.read(key), model.checkpoint.read(stored).float())
        kind = file.places[key].type_number, re.sub(r"\d+", "", key)
        if kind not in tried and len(file.shape(key)) > 1:
            tried.add(kind)
            pair = file.read(key).flatten(), model.checkpoint.read(stored).float().flatten()
            if torch.cosine_similarity(*pair, dim=0) < LEAST_LIKENESS:
                raise GsqflowError(f"init.gguf: {file.path} is of another model: {key} differs.")
    if not same_norms:
        logger.warning(
            "The norm weights in %s aren't the model's. If it is of another fine-tune, stop now: "
            "refining would undo that.",
            file.path,
        )
