"""The types that patterns of GGUF's names give, as far as config.json tells the model's tensors."""

from collections.abc import Iterable
from typing import Any

from gsqflow.config.schema import EMBEDDING, HEAD, PER_LAYER, Config
from gsqflow.config.tensor_types import (
    Entry,
    entries_for,
    first_entry,
    matching,
    tensor_names,
    widest_entry,
)
from gsqflow.errors import GsqflowError
from gsqflow.formats.table import TYPES
from gsqflow.gguf.names import PER_LAYER_NAME, TABLE_NAMES
from gsqflow.models.projection import LISTED
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.choice import projected_names

MOST_MTP_LAYERS = 4  # which follow the model's own in a file, and predict further tokens
MTP_TENSORS = [f"nextn.{name}.weight" for name in ("eh_proj", "embed_tokens", "shared_head_head")]


def named_formats(config: Config, shape: ModelShape) -> dict[int, dict[str, Any]]:
    """Return what the patterns say of each layer's modules, as `formats` would say it."""
    formats: dict[int, dict[str, Any]] = {}
    for (layer, module), names in _layer_tensors(shape).items() if config.tensor_types else ():
        if entry := widest_entry(entries_for(config.named_entries, layer), names):
            formats.setdefault(layer, {})[module] = entry.type
    return formats


def named_tables(config: Config, shape: ModelShape) -> dict[str, str]:
    entries = {
        table: first_entry(config.named_entries, name) for table, name in _tables(shape).items()
    }
    return {table: entry.type or "bf16" for table, entry in entries.items() if entry}


def multi_token_patterns(config: Config, shape: ModelShape) -> list[Entry]:
    """Return those that could match in the blocks that predict further tokens."""
    if not (config.tensor_types and config.gguf.from_converter):
        return []
    return matching(config.named_entries, multi_token_names(shape))


def multi_token_names(shape: ModelShape) -> list[str]:
    """Return the names that their matrices may have: those of a layer's, and a few of their own."""
    names = (name for tensors in _layer_tensors(shape).values() for name in tensors)
    endings = [*dict.fromkeys(name.split(".", 2)[2] for name in names), *MTP_TENSORS]
    layers = range(shape.layers, shape.layers + MOST_MTP_LAYERS)
    return [f"blk.{layer}.{ending}" for layer in layers for ending in endings]


def check_named_types(config: Config, shape: ModelShape) -> None:
    """Refuse a pattern that matches nothing. `preflight` does that with a file's real names."""
    if not config.tensor_types:
        return
    ours = [name for names in _layer_tensors(shape).values() for name in names]
    ours += _tables(shape).values()
    quantizing = [entry for entry in config.named_entries if entry.type in TYPES]
    if shape.text_family in LISTED:
        further = multi_token_names(shape) if config.gguf.from_converter else ()
        require_matches(quantizing, ours, further)
    # A list of a converter's whole file also names routers and the like, to leave them as they are.
    carried = _any_familys_names(shape) if config.gguf.from_converter else ()
    require_matches([e for e in config.named_entries if e.type not in TYPES], ours, carried)


def require_matches(entries: list[Entry], names: list[str], others: Iterable[str] = ()) -> None:
    matched = set(matching(entries, [*names, *others])) if entries else ()
    if not (entry := next((entry for entry in entries if entry not in matched), None)):
        return
    kinds = dict.fromkeys(
        name.split(".", 2)[2] if name.startswith("blk.") else name for name in names
    )
    listed = ", ".join(kind.removesuffix(".weight") for kind in kinds)
    raise GsqflowError(
        f"formats or allocation: `{entry.pattern}` matches no tensor that could be quantized. "
        f"Names read like {names[0]}, and this model has {listed}."
    )


def _layer_tensors(shape: ModelShape) -> dict[tuple[int, str], list[str]]:
    return {
        (layer, module): tensor_names(layer, module, bool(shape.experts))
        for layer, modules in projected_names(shape).items()
        for module in modules
    }


def _tables(shape: ModelShape) -> dict[str, str]:
    """A tied matrix counts as the head here, and a file has it as the embedding."""
    names = {HEAD: TABLE_NAMES[EMBEDDING]} if shape.tied else TABLE_NAMES
    return names | ({PER_LAYER: PER_LAYER_NAME} if shape.per_layer_width else {})


def _any_familys_names(shape: ModelShape) -> Iterable[str]:
    from gguf import TENSOR_NAMES  # late, for it imports numpy

    layers = range(shape.layers + MOST_MTP_LAYERS)
    names = (name for name in TENSOR_NAMES.values() if name.startswith("blk.") or "{" not in name)
    stems = {name.replace("{bid}", str(layer)) for name in names for layer in layers}
    return [stem + ending for stem in stems for ending in ("", ".weight", ".bias")]
