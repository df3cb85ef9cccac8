"""gguf-extras/: what transformers needs besides model.gguf, so that no original model is needed.

That is the model's config and tokenizer, the places of its weights in the file, and the few
weights that have no such place, such as routers and biases.
"""

from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import GGUF_EXTRAS
from gsqflow.export.folder import entry_of, write_side_files
from gsqflow.export.writer import dense_entry, write_file
from gsqflow.gguf.carried import holds_first_rows
from gsqflow.gguf.checkpoint import GgufCheckpoint
from gsqflow.gguf.header import read_header
from gsqflow.gguf.places import Piece, Placed, Places, Weight
from gsqflow.json_values import read_json_object
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.checkpoint import CPU, Checkpoint, Overlay

FORMAT = 1
# Under the usual name, `from_pretrained` would fill in all other weights at random.
REST, LAYOUT = "rest.safetensors", "layout.json"
CUT_ROWS = ".cut_rows"  # ends the key of the rows that a converter has cut off a table


class _Layout(BaseModel):
    format: int = FORMAT
    places: Places | None  # None for a file that is read by its tensors' names


def write_extras(model: BlockModel, path: Path, places: Places | None) -> None:
    """Write the folder beside the GGUF file at `path`, which is an export of `model`."""
    places = _with_further_tables(model, path, places) if places else None
    file = GgufCheckpoint(path, model, places)
    held = set(file.keys)
    if model.is_tied and not held.isdisjoint(model.table_names):
        held.update(model.table_names)
    keys = model.keys_besides(held)
    for layer in range(len(model.blocks)):
        experts = model.experts(layer)
        if experts and not any(name.startswith(f"{experts.name}.") for name in held):
            keys += experts.keys
    entries = [entry_of(key, model.checkpoint, key) for key in keys]
    for name in held.intersection(model.table_names, file.keys):
        if file.held_rows(name) != slice(None):
            rows = file.cut_rows(name)
            entries.append(dense_entry(name + CUT_ROWS, torch.float32, [*rows.shape], [rows].copy))

    (folder := path.with_name(GGUF_EXTRAS)).mkdir()
    write_side_files(model, {}, folder)
    write_file(entries, folder / REST)
    (folder / LAYOUT).write_text(_Layout(places=places).model_dump_json(), "utf-8")


def read_with_extras(path: Path, trust_remote_code: bool) -> Checkpoint:
    """Return all weights of the model that a GGUF export stands for."""
    folder = path.with_name(GGUF_EXTRAS)
    places, rest = _read_layout(folder / LAYOUT).places, Checkpoint([folder / REST])

    class Export(GgufCheckpoint):
        def cut_rows(self, key: str) -> Tensor:
            return rest.read(key + CUT_ROWS)

    file = Export(path, BlockModel(folder, CPU, trust_remote_code, rest), places)
    whole = Overlay(rest, (), {key: (file, key) for key in file.keys})
    whole.quantized = {key for key in file.keys if len(file.shape(key)) > 1}
    return whole


def _read_layout(path: Path) -> _Layout:
    values = read_json_object(path)
    if values.get("format") != FORMAT:
        raise GsqflowError(f"{path} has format {values.get('format')}. Upgrade gsqflow.")
    try:
        return _Layout.model_validate(values)
    except ValidationError:
        raise GsqflowError(f"{path} is damaged. Delete it, and run the config again.") from None


def _with_further_tables(model: BlockModel, path: Path, places: Places) -> Places:
    """Add the matrices outside the layers that the file has unchanged, to spare a copy."""
    weights, tensors, ends = dict(places.weights), dict(places.tensors), set(model.end_keys())
    unplaced = {n: place for n, place in read_header(path).tensors.items() if n not in tensors}
    for weight, key in model.source_keys.items():
        if key not in ends or weight in model.table_names or key in model.checkpoint.transposed:
            continue
        shape = model.checkpoint.shape(key)
        for name, place in unplaced.items():
            if len(shape) == 2 and place.shape == shape and holds_first_rows(place, model, key):
                weights[weight] = Weight(layer=None, module=weight, shape=shape)
                piece = Piece(weight=weight, count=shape[0])
                tensors[name] = Placed(shape=shape, size=place.size, pieces=[piece])
                break
    return Places(file_bytes=places.file_bytes, weights=weights, tensors=tensors)
