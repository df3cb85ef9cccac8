"""Checks of a config against its model, made before any job starts."""

import re
from pathlib import Path

from gsqflow.config.recipe import Quant
from gsqflow.config.schema import STOCK_TOOL, Config
from gsqflow.config.values import GROUP_SIZES, ROW
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import GGUF
from gsqflow.formats.table import TYPES
from gsqflow.gguf.header import read_header
from gsqflow.gguf.rewrite_note import rewritten_widths
from gsqflow.models.rewrite.widths import odd_widths
from gsqflow.models.shape import ModelShape, read_model_config
from gsqflow.planning.resolve.choice import choose_layers
from gsqflow.planning.resolve.table_choices import quantized_tables, table_width


def check_output(config: Config) -> None:
    # Snakemake would take these for its wildcards and its path variables.
    if found := re.search(r"[{}]|<[a-z][a-z0-9_]*>", str(config.output_folder)):
        raise GsqflowError(
            f"output: {config.output_folder} must not contain braces, or a word in angle "
            f"brackets. It has `{found[0]}`."
        )


def baseline_parts(config: Config, shape: ModelShape, folder: Path) -> dict[str, list[str]]:
    """Return the parts of each file in `baseline`, by its name. `preflight` looks closer."""
    if config.baseline and GGUF.name not in config.export:
        raise GsqflowError(
            "baseline compares GGUF files. Add `gguf` to `export`, which retrains nothing."
        )
    parts = {}
    for name, path in config.baseline_files.items():
        if not Path(path).is_file():
            raise GsqflowError(f"baseline: `{path}` is neither a file nor {STOCK_TOOL}.")
        header = read_header(Path(path))
        count, mtp, width = (
            header.values.get(f"{header.values.get('general.architecture')}.{key}", 0)
            for key in ("block_count", "nextn_predict_layers", "embedding_length")
        )
        padded = rewritten_widths(header, folder) or []
        odd = odd_widths(read_model_config(folder))
        expected = odd["hidden"][1] if "hidden" in padded and "hidden" in odd else shape.width
        if (count - mtp, width or expected) != (shape.layers, expected) or set(padded) - set(odd):
            raise GsqflowError(
                f"{path} is of another model: it has {count - mtp} layers that are {width} wide, "
                f"and {config.model} has {shape.layers} that are {shape.width} wide."
            )
        parts[name] = list(map(str, header.parts))
    return parts


def check_projector(config: Config) -> None:
    if not config.gguf.projector:
        return
    if GGUF.name not in config.export:
        raise GsqflowError("gguf.projector goes with a GGUF file. Add `gguf` to `export`.")
    try:
        header = read_header(Path(config.gguf.projector))
    except GsqflowError as error:
        raise GsqflowError(f"gguf.projector: {error}") from error
    if header.values.get("general.architecture") != "clip" or not header.tensors:
        raise GsqflowError(
            f"gguf.projector: {config.gguf.projector} is no projector. llama.cpp's converter "
            "makes one with `--mmproj`."
        )


def check_fit(config: Config, shape: ModelShape) -> None:
    last = shape.layers - 1
    if config.start_layer > last:
        raise GsqflowError(f"start_layer is {config.start_layer}; the layers are 0 to {last}.")
    for layer in config.layers:
        if layer > last:
            raise GsqflowError(f"layers.{layer}: the model's layers are 0 to {last}.")
    for key, text in config.texts.items():
        if shape.positions and text.length > shape.positions:
            raise GsqflowError(
                f"{key}.length is {text.length}, but the model takes {shape.positions} tokens."
            )
    count = shape.experts.count if shape.experts else 0
    if (config.experts.shards or 0) > count:
        raise GsqflowError(
            f"experts.shards is {config.experts.shards}, but a layer has {count or 'no'} experts."
        )
    for layer, choice in choose_layers(config, shape).items():
        gumbel = config.recipe(layer).gumbel
        if gumbel.steps and gumbel.batch < config.gpus:
            raise GsqflowError(
                f"gpus is {config.gpus}, but layer {layer}'s gumbel.batch of {gumbel.batch} would "
                "leave some without a sequence."
            )
        if gumbel.steps and gumbel.batch // gumbel.draws < config.gpus:
            raise GsqflowError(
                f"gpus is {config.gpus}, but layer {layer}'s gumbel.noise_batch splits its batch "
                f"into parts of {gumbel.batch // gumbel.draws}, leaving some without a sequence."
            )
        if gumbel.steps and gumbel.pool and gumbel.pool < gumbel.batch:
            raise GsqflowError(
                f"Layer {layer}'s gumbel.pool of {gumbel.pool} is smaller than its batch."
            )
        if gumbel.steps and gumbel.warmup >= gumbel.steps:
            raise GsqflowError(
                f"Layer {layer}'s gumbel.warmup of {gumbel.warmup} takes all {gumbel.steps} steps."
            )
        inputs = {name: (shape.linears(layer)[name][1], q) for name, q in choice.linears.items()}
        if scheme := choice.experts:
            inputs |= {f"experts' {n}": (s[1], scheme) for n, s in shape.expert_linears.items()}
        check_group_sizes(layer, inputs)
    _check_tables(config, shape)


def _check_tables(config: Config, shape: ModelShape) -> None:
    for name, choice in quantized_tables(config, shape).items():
        has_groups = choice not in TYPES and not config.chooses_types
        scheme = config.quant.grouping.with_bits(choice or 8)
        size = scheme.group_within(0) or GROUP_SIZES[0]
        if (width := table_width(name, shape)) % (size if has_groups else GROUP_SIZES[0]):
            raise GsqflowError(
                f"The {name} is {width} wide, which its groups don't divide. Choose another "
                f"quant.group_size, or set `{name}: bf16`."
            )


def check_group_sizes(layer: int, inputs: dict[str, tuple[int, Quant]]) -> None:
    """Check each matrix's input width against its scheme."""
    for name, (width, scheme) in inputs.items():
        # A row's codes fill whole 32-bit words.
        if scheme.is_factored or width % (scheme.group_within(0) or GROUP_SIZES[0]) == 0:
            continue
        fitting = [str(n) for n in GROUP_SIZES if not any(w % n for w, _ in inputs.values())]
        problem = f"A group_size of {scheme.group_size} doesn't divide"
        if scheme.format:
            problem, fitting = f"The blocks of {scheme.format} don't divide", []
        elif scheme.group_size == ROW:
            problem = "Rows are packed in runs of 32 codes, which don't divide"
        remedy = "No one size fits this layer: leave that matrix out with `exclude`."
        if fitting:
            remedy = f"Sizes that fit: {', '.join(fitting)}."
        raise GsqflowError(
            f"{problem} the input width of layer {layer}'s {name}, {width}. {remedy}"
        )
