"""What all exported model folders share: what is carried over, and how they are read back."""

import shutil
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from gsqflow.device import release_host_memory
from gsqflow.errors import GsqflowError
from gsqflow.export.interface import Exporter, Metrics
from gsqflow.export.packed import TABLE_WEIGHT, PackedParts
from gsqflow.export.stock import FAILS, bar_stock_loading, check_stock_loading, is_same
from gsqflow.export.writer import Entry, dense_entry, stored_entry, write_weights
from gsqflow.files import size_on_disk
from gsqflow.models.block_model import BlockModel
from gsqflow.models.building import dense_values
from gsqflow.models.shape import write_model_config
from gsqflow.models.sources.checkpoint import Checkpoint
from gsqflow.models.sources.model_files import carried_files, weight_files


class FolderExporter(Exporter):
    """An export that is a transformers model's folder."""

    def read(self, path: Path, original: BlockModel) -> Checkpoint:
        return Checkpoint.of_model(path)

    def verify(self, packed: PackedParts, path: Path) -> Metrics:
        if name := next(_differences(_opened(path, packed.original), packed), None):
            raise GsqflowError(
                f"{name} in the new {path.name}/ differs from the packed layer, so the export is "
                "discarded. The layers are kept."
            )
        return {"model_bytes": sum(map(size_on_disk, weight_files(path)))}

    def check_in_transformers(self, packed: PackedParts, path: Path) -> Metrics | None:
        export = _opened(path, packed.original)
        reason: str | None
        layers: list[int] = []
        if export.checkpoint.factored:
            reason = "it doesn't know binary factors"
        elif export.latent_token is not None:
            reason = "it would leave out the latent thoughts"
        else:
            reason, layers = check_stock_loading(export, packed.layers)
        # Where a slice of packed weights fails to load, the whole might still be misread.
        needs_bar = reason and (export.checkpoint.quantized or not reason.startswith(FAILS))
        if needs_bar and not bar_stock_loading(export, str(reason)):
            return {"problem": reason, "refusal": None, "layers": layers}
        return {"problem": None, "refusal": reason, "layers": layers}


def _opened(path: Path, original: BlockModel) -> BlockModel:
    return BlockModel(path, original.device, original.trust_remote_code)


def _differences(export: BlockModel, packed: PackedParts) -> Iterator[str]:
    """Name the weights that aren't the packed ones, as `gsqflow.load` and the scores read them."""
    for table in packed.tables:
        for key in table.replaced:
            if not is_same(export.checkpoint.read(key), table.tensors.read(TABLE_WEIGHT)):
                yield key
    for layer in packed.layers:
        release_host_memory()
        for name in layer.other_keys:
            actual = export.checkpoint.read(export.source_key(layer.number, name))
            if not is_same(actual, layer.tensors.read(name)):
                yield f"Layer {layer.number}'s {name}"
        if layer.experts and (experts := export.experts(layer.number)):
            for numbers in experts.slices:
                for name, actual in experts.read_linears(numbers).items():
                    if not is_same(actual, layer.tensors.read(f"{name}.weight")):
                        yield f"Layer {layer.number}'s {name}"


def write_folder(
    packed: PackedParts, entries: Iterable[Entry], settings: dict[str, Any], target: Path
) -> None:
    """Write the model with `entries` for its packed parts, and `settings` in its config."""
    model = packed.original
    target.mkdir()
    carried = (entry_of(key, model.checkpoint, key) for key in packed.carried_keys())
    write_weights(chain(entries, carried), target)
    write_side_files(model, settings, target)


def write_side_files(model: BlockModel, settings: dict[str, Any], target: Path) -> None:
    """Write config.json with `settings` in it, and copy the tokenizer and the like."""
    config = dense_values(model.folder) | settings
    is_untied = model.table_names[1] in model.model.all_tied_weights_keys and not model.is_tied
    for section in filter(None, (config, config.get("text_config"))):
        if not model.trust_remote_code:  # the code that this names isn't copied
            section.pop("auto_map", None)
        if is_untied:  # other engines believe config.json, and would drop the stored head
            section["tie_word_embeddings"] = False
    write_model_config(target, config)
    for path in carried_files(model.folder, model.trust_remote_code):
        copy = target / path.relative_to(model.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def entry_of(
    key: str, checkpoint: Checkpoint, source: str, like: Checkpoint | None = None
) -> Entry:
    """Return a tensor as it is stored or, if quantized, dense in the type it has in `like`."""
    if source not in checkpoint.quantized:
        return stored_entry(key, checkpoint, source)
    dtype, shape = (like or checkpoint).dtype(key), checkpoint.shape(source)
    if key in (like or checkpoint).transposed:
        return dense_entry(key, dtype, shape[::-1], lambda: [checkpoint.read(source).T])
    return dense_entry(key, dtype, shape, lambda: [checkpoint.read(source)])
