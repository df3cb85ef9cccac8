"""Which of the tables are quantized, and how. A tied embedding and head count as the head."""

import re

from gsqflow.config.schema import EMBEDDING, HEAD, PER_LAYER, TABLES, Config
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import exports_of
from gsqflow.formats.table import UNQUANTIZED, fitting_type
from gsqflow.models.shape import ModelShape

# A GGUF type or bits by table. None leaves the choice to `target_size`.
TableChoices = dict[str, str | int | None]
# As patterns name them.
_MODULES = {EMBEDDING: "embed(?!_tokens_per_layer)", HEAD: "lm_head", PER_LAYER: "embed"}


def table_width(name: str, shape: ModelShape) -> int:
    return shape.per_layer_width if name == PER_LAYER else shape.width


def open_tables(config: Config, shape: ModelShape) -> list[str]:
    """Return those of which the config says nothing, not even in `exclude`."""
    patterns = " ".join(config.exclude)
    settled = {name for name, module in _MODULES.items() if re.search(module, patterns)}
    settled |= config.tables.keys()
    settled |= {HEAD} if shape.tied and EMBEDDING in settled else set()
    return [name for name in table_names(shape) if name not in settled]


def table_names(shape: ModelShape) -> list[str]:
    return [*([HEAD] if shape.tied else TABLES), *([PER_LAYER] if shape.per_layer_width else [])]


def wanted_tables(config: Config, shape: ModelShape) -> TableChoices:
    stated: TableChoices = dict(config.tables)
    if PER_LAYER in stated and not shape.per_layer_width:
        raise GsqflowError(f"{PER_LAYER}: this model has none. Leave the key out.")
    if shape.tied and (embedding := stated.pop(EMBEDDING, None)):
        if stated.get(HEAD, embedding) != embedding:
            raise GsqflowError(
                "This model's embedding and head are one matrix, so `embedding` and `head` can't "
                "differ. Give one of them: `head`, if it is to win over an allocation."
            )
        stated = {HEAD: embedding} | stated
    return dict.fromkeys(open_tables(config, shape) if config.is_sized else ()) | stated


def stored_tables(config: Config, shape: ModelShape) -> TableChoices:
    """Return what is wanted as far as the exports can hold it, unquantized types included."""
    exports = exports_of(config.export)
    return {
        name: fitting_type(choice, table_width(name, shape)) if isinstance(choice, str) else choice
        for name, choice in wanted_tables(config, shape).items()
        if choice in UNQUANTIZED or all(export.holds_table(name, shape) for export in exports)
    }


def quantized_tables(config: Config, shape: ModelShape) -> TableChoices:
    stored = stored_tables(config, shape)
    return {name: choice for name, choice in stored.items() if choice not in UNQUANTIZED}


def table_notices(config: Config, shape: ModelShape) -> list[str]:
    stored, notices = stored_tables(config, shape), []
    for name, wanted in wanted_tables(config, shape).items():
        label = "embedding, which is also the head," if shape.tied and name == HEAD else name
        if name not in stored:
            notices.append(
                f"The {label} stays unquantized, since stock loaders of an hf export can't take "
                "it otherwise. A GGUF file can."
            )
        elif stored[name] != wanted:
            notices.append(
                f"The {label} is {table_width(name, shape)} wide, which {str(wanted).upper()} "
                f"doesn't fit, so it is stored as {str(stored[name]).upper()}."
            )
    return notices
