"""Checks of a config against its model, made before any job starts."""

from pathlib import Path

from gsqflow.config.schema import GROUP_SIZES, SELF, Config
from gsqflow.errors import GsqflowError
from gsqflow.planning.shape import ModelShape

TEXT_SUFFIXES = (".txt", ".jsonl")


def check_paths(config: Config) -> None:
    for key, text in (("data", config.data), ("eval", config.eval)):
        if text.source == SELF:
            continue
        path = Path(text.source)
        if text.kind not in TEXT_SUFFIXES:
            raise GsqflowError(f"{key}.source must be `self`, a .txt or a .jsonl file; got {path}.")
        if not path.is_file():
            raise GsqflowError(f"{key}.source: there is no file {path.absolute()}.")
    # Snakemake would take them for wildcards.
    if set("{}") & set(str(config.output_folder)):
        raise GsqflowError(f"output: {config.output_folder} must not contain braces.")


def check_fit(config: Config, shape: ModelShape) -> None:
    last = shape.layers - 1
    if config.start_layer > last:
        raise GsqflowError(f"start_layer is {config.start_layer}; the layers are 0 to {last}.")
    for layer in config.layers:
        if layer > last:
            raise GsqflowError(f"layers.{layer}: the model's layers are 0 to {last}.")
    for key, text in (("data", config.data), ("eval", config.eval)):
        if shape.positions and text.length > shape.positions:
            raise GsqflowError(
                f"{key}.length is {text.length}, but the model takes {shape.positions} tokens."
            )
    widths = {"the hidden size": shape.width, "the MLP": shape.mlp_width or shape.width}
    for layer in config.quantized_layers(shape.layers):
        check_group_size(config.recipe(layer).quant.group_size, widths)


def check_group_size(group_size: int, widths: dict[str, int]) -> None:
    for name, width in widths.items():
        if width % group_size:
            fitting = [size for size in GROUP_SIZES if not any(w % size for w in widths.values())]
            raise GsqflowError(
                f"quant.group_size {group_size} doesn't divide the width of {name}, {width}. "
                f"Sizes that fit: {', '.join(map(str, fitting)) or 'none'}."
            )
