"""What can be settled at planning about a file that starts from the converter's."""

from pathlib import Path

from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import GGUF
from gsqflow.formats.table import TYPE_NAMES, TYPES, allowed_types, fitting_type
from gsqflow.gguf.header import read_header
from gsqflow.gguf.pinned_converter import PINNED
from gsqflow.models.shape import ModelShape, read_model_config, text_values
from gsqflow.models.sources.model_files import MODEL_CARD, matching
from gsqflow.planning.resolve.gguf_types import Formats, quantized_modules, with_formats

# The linears that the converter reshapes. `preflight` refuses any other that it has changed.
TRANSPOSED = "self_attn.kv_b_proj"  # of latent attention: half of it is stored as columns
REORDERED = "linear_attn.out_proj"  # of Qwen3.5: the heads among its inputs change places
CONVERTER_PACKAGES = ("conversion/**/*.py", "gguf-py/gguf/**/*.py")  # beside its script
SMALL_BLOCKS = ("iq4_nl", "q5_0", "q8_0")


def base_files(config: Config) -> list[str]:
    """Return the base's parts, or the converter's code and the card that it reads."""
    gguf = config.gguf
    if not gguf.from_converter:
        return []
    key = "gguf.base" if gguf.base else "gguf.converter"
    if GGUF.name not in config.export:
        raise GsqflowError(f"{key} needs gguf in `export`, a GGUF type, or target_size.")
    if config.init_gguf:
        raise GsqflowError(f"init.gguf keeps the file's own metadata. Leave out {key}.")
    if gguf.base:
        _check_unquantized(Path(gguf.base))
        return list(map(str, read_header(Path(gguf.base)).parts))
    if gguf.converter == PINNED:
        return []
    if not Path(str(gguf.converter)).is_file():
        raise GsqflowError(
            f"{key}: there is no file {gguf.converter}. Name llama.cpp's convert_hf_to_gguf.py."
        )
    packages = matching(Path(str(gguf.converter)).resolve().parent, CONVERTER_PACKAGES)
    card = matching(Path(config.model), [MODEL_CARD])  # a hub model's goes by its commit
    return [str(gguf.converter), *map(str, packages + card)]


def _check_unquantized(base: Path) -> None:
    """The converter itself may keep a source's 8 bits or MXFP4, but makes no other type."""
    for name, place in read_header(base).tensors.items():
        if TYPE_NAMES.get(place.type_number, "q8_0") != "q8_0":
            raise GsqflowError(
                f"gguf.base: {base} is already quantized, as its {name} shows. Name the 16-bit "
                "file that llama.cpp's converter makes."
            )


def with_reshaped(config: Config, shape: ModelShape, folder: Path) -> tuple[Config, list[str]]:
    """Store the linears that the converter reshapes in a way that survives it, and say so."""
    table: Formats = {}
    notices = {}
    head = _reordered_head(shape, folder)
    for layer, name, scheme, _ in quantized_modules(config, shape):
        if name == TRANSPOSED:
            table.setdefault(layer, {})[name] = None
            notices[name] = f"{name} stays unquantized, since llama.cpp stores it transposed."
        elif name == REORDERED and head and scheme.format:
            is_open = name not in config.formats.get(layer, {})
            is_open &= config.chooses_types and not config.recipe(layer).quant.format
            wanted = _for_target(config, shape) if is_open else scheme.format
            if (taken := fitting_type(wanted, head)) != scheme.format or is_open:
                table.setdefault(layer, {})[name] = taken
                notices[name] = (
                    f"{name} is stored as {taken.upper()}, since llama.cpp reorders its inputs in "
                    f"runs of {head}, and a block can't span those."
                )
    return with_formats(config, config.formats, table), [*notices.values()]


def _reordered_head(shape: ModelShape, folder: Path) -> int | None:
    values = text_values(read_model_config(folder))
    are_paired = values.get("linear_num_key_heads") == values.get("linear_num_value_heads")
    if are_paired or not shape.text_family.startswith("qwen3_5"):
        return None
    return values.get("linear_value_head_dim", 128)


def _for_target(config: Config, shape: ModelShape) -> str:
    """Return the first type with at least the file's mean bits. These types aren't measured."""
    bits = 8 * (config.target_bytes or 0) / shape.weights
    listed, block = config.gguf.types, TYPES[SMALL_BLOCKS[0]].block
    names = allowed_types(block, listed) if listed else SMALL_BLOCKS
    return next((name for name in names if TYPES[name].bits_per_weight >= bits), names[-1])
