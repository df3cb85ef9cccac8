"""What all exported model folders share: the tensors and files that are carried over."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from gsqflow.export.layers import PackedLayer
from gsqflow.export.packed_tables import PackedTable
from gsqflow.export.writer import Entry, dense_entry, stored_entry, write_weights
from gsqflow.models.block_model import BlockModel
from gsqflow.models.building import dense_values
from gsqflow.models.shape import write_model_config
from gsqflow.models.sources.checkpoint import Checkpoint
from gsqflow.models.sources.model_files import carried_files


def write_folder(
    model: BlockModel,
    parts: Sequence[PackedLayer | PackedTable],
    entries: Iterable[Entry],
    settings: dict[str, Any],
    target: Path,
) -> None:
    """Write `model` with `entries` for the tensors of `parts`, and `settings` in its config."""
    target.mkdir()
    carried = (entry_of(key, model.checkpoint, key) for key in carried_keys(model, parts))
    write_weights(chain(entries, carried), target)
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


def carried_keys(model: BlockModel, parts: Sequence[PackedLayer | PackedTable]) -> Iterator[str]:
    replaced = set().union(*(part.replaced for part in parts))
    return (key for key in model.checkpoint.keys if key not in replaced)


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
