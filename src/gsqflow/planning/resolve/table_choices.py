"""Which of the embedding and the head are quantized, and how. Tied ones count as the head."""

from gsqflow.config.schema import EMBEDDING, HEAD, TABLES, Config
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import exports_of
from gsqflow.formats.table import UNQUANTIZED, fitting_type
from gsqflow.models.shape import ModelShape

# A GGUF type or bits by table. None leaves the choice to `target_size`.
TableChoices = dict[str, str | int | None]
_MODULES = {EMBEDDING: "embed", HEAD: "lm_head"}  # as patterns name them


def open_tables(config: Config, shape: ModelShape) -> list[str]:
    """Return those of which the config says nothing, not even in `exclude`."""
    excluded = {name for name in TABLES if any(_MODULES[name] in each for each in config.exclude)}
    settled = excluded | config.tables.keys()
    if shape.tied:
        return [] if settled else [HEAD]
    return [name for name in TABLES if name not in settled]


def wanted_tables(config: Config, shape: ModelShape) -> TableChoices:
    stated: TableChoices = dict(config.tables)
    if shape.tied and stated:
        if len(set(stated.values())) > 1:
            raise GsqflowError(
                "This model's embedding and head are one matrix, so `embedding` and `head` can't "
                "differ. Give one of them: `head`, if it is to win over an allocation."
            )
        stated = {HEAD: stated.popitem()[1]}
    return dict.fromkeys(open_tables(config, shape) if config.is_sized else ()) | stated


def stored_tables(config: Config, shape: ModelShape) -> TableChoices:
    """Return what is wanted as far as the exports can hold it, unquantized types included."""
    exports = exports_of(config.export)
    return {
        name: fitting_type(choice, shape.width) if isinstance(choice, str) else choice
        for name, choice in wanted_tables(config, shape).items()
        if choice in UNQUANTIZED or all(export.holds_table(name, shape) for export in exports)
    }


def quantized_tables(config: Config, shape: ModelShape) -> TableChoices:
    stored = stored_tables(config, shape)
    return {name: choice for name, choice in stored.items() if choice not in UNQUANTIZED}


def table_notices(config: Config, shape: ModelShape) -> list[str]:
    stored, notices = stored_tables(config, shape), []
    for name, wanted in wanted_tables(config, shape).items():
        label = "embedding, which is also the head," if shape.tied else name
        if name not in stored:
            notices.append(
                f"The {label} stays unquantized, since stock loaders of an hf export can't take "
                "it otherwise. A GGUF file can."
            )
        elif stored[name] != wanted:
            notices.append(
                f"The {label} is {shape.width} wide, which {str(wanted).upper()} doesn't fit, so "
                f"it is stored as {str(stored[name]).upper()}."
            )
    return notices
