"""model.gguf: our codes and scales in llama.cpp's types, with nothing requantized."""

import logging
import math
import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_VERSION, GGUFWriter, RopeScalingType
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.export.gguf_vocabulary import Vocabulary
from gsqflow.export.layers import PackedLayer
from gsqflow.formats.lookup import gguf_format
from gsqflow.formats.packing import unpack_weight
from gsqflow.formats.table import TYPE_NAMES, TYPES
from gsqflow.formats.weight import SMALLEST_SCALE, QuantizedWeight
from gsqflow.models.adapter import BlockModel
from gsqflow.models.gguf.checkpoint import GgufCheckpoint, in_file_order
from gsqflow.models.gguf.names import gguf_name
from gsqflow.models.tokenizer import load_tokenizer

logger = logging.getLogger("gsqflow.export")

PLAIN_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
# Each tensor of the packed layers, with its name there, by its name in the model.
Packed = dict[str, tuple[PackedLayer, str]]


def export_gguf(
    model: BlockModel,
    layers: Sequence[PackedLayer],
    model_name: str,
    avoid: Collection[str],
    init_gguf: Path | None,
    path: Path,
) -> dict[str, Any]:
    """Write a new file, or a copy of `init_gguf` with our tensors in it. Return its metrics."""
    packed = {
        model.prefix(layer.number) + name: (layer, name)
        for layer in layers
        for name in layer.tensors.keys
    }
    types = {
        key: scheme.gguf_type(layer.tensors.shape(name)[1], avoid)
        for key, (layer, name) in packed.items()
        if name in layer.tensors.quantized
        and (scheme := layer.scheme(name.removesuffix(".weight")))
    }
    if init_gguf:
        _refine(model, packed, types, init_gguf, path)
    else:
        write_gguf(model, packed, types, model_name, path)
    written = GgufCheckpoint(path, model)
    _verify(written, packed)
    places = [written.places[key] for key in types]
    weights = sum(math.prod(place.shape) for place in places)
    return {
        "model_bytes": path.stat().st_size,
        "bits_per_weight": 8 * sum(place.size for place in places) / weights,
        "types": dict(Counter(TYPE_NAMES[place.type_number] for place in places)),
    }


def _quantized(layer: PackedLayer, name: str) -> QuantizedWeight:
    return unpack_weight(layer.tensors.read_parts(name))


def _blocks(model: BlockModel, key: str, packed: Packed, type_name: str) -> np.ndarray:
    return in_file_order(
        model, gguf_name(key), gguf_format(type_name).encode(_quantized(*packed[key]))
    ).numpy()


def _refine(
    model: BlockModel, packed: Packed, types: dict[str, str], init_gguf: Path, path: Path
) -> None:
    shutil.copyfile(init_gguf, path)
    places = GgufCheckpoint(path, model).places
    with path.open("r+b") as file:
        for key, type_name in types.items():
            file.seek(places[key].start)
            file.write(_blocks(model, key, packed, type_name).tobytes())


def write_gguf(
    model: BlockModel, packed: Packed, types: dict[str, str], name: str, path: Path
) -> None:
    """Tensors that have none of the `types` are written unquantized."""
    writer, source = GGUFWriter(path, model.config.model_type), model.checkpoint
    writer.add_name(name)
    writer.add_quantization_version(GGML_QUANT_VERSION)
    for commonest, _ in Counter(types.values()).most_common(1):
        writer.add_file_type(TYPES[commonest].file_type)
    _describe(writer, model)
    tied = {"lm_head.weight"} if model.config.tie_word_embeddings else set()
    keys = {key: model.source_keys[key] for key in model.model.state_dict() if key not in tied}
    # llama.cpp needs gains and biases in float32.
    plain = {
        key: source.dtype(stored) if len(source.shape(stored)) > 1 else torch.float32
        for key, stored in keys.items()
    }
    for key, stored in keys.items():
        shape, block = source.shape(stored), TYPES.get(types.get(key, ""))
        size = (
            block.bytes_for(math.prod(shape)) if block else math.prod(shape) * plain[key].itemsize
        )
        number: Any = block.number if block else PLAIN_TYPES[plain[key]]
        writer.add_tensor_info(gguf_name(key), shape, np.dtype("int8"), size, number)
    if (factors := _rope_factors(model)) is not None:
        writer.add_tensor_info("rope_freqs.weight", factors.shape, np.dtype("f4"), factors.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for key, stored in keys.items():
            if key in types:
                writer.write_tensor_data(_blocks(model, key, packed, types[key]))
                continue
            values = (
                packed[key][0].tensors.read(packed[key][1])
                if key in packed
                else source.read(stored)
            )
            values = in_file_order(model, gguf_name(key), values.to(plain[key]))
            writer.write_tensor_data(values.view(torch.uint8).numpy())
        if factors is not None:
            writer.write_tensor_data(factors.numpy())
    finally:
        writer.close()


def _describe(writer: GGUFWriter, model: BlockModel) -> None:
    config, rope = model.config, model.config.rope_parameters
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    tokenizer = load_tokenizer(model.folder, model.trust_remote_code)
    Vocabulary(tokenizer).write(writer, config.vocab_size)


def _rope_factors(model: BlockModel) -> Tensor | None:
    """Return how far Llama 3 slows each of the usual frequencies."""
    rope, width = model.config.rope_parameters, model.config.head_dim
    if rope["rope_type"] != "llama3":
        return None
    usual = rope["rope_theta"] ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    return (usual / model.model.model.rotary_emb.inv_freq.cpu()).float()


def _verify(written: GgufCheckpoint, packed: Packed) -> None:
    """Only a scale too small for float16's precision may change a weight, and then barely."""
    rounded = 0
    for key, (layer, name) in packed.items():
        actual, expected = written.read(key), layer.tensors.read(name).float()
        if torch.equal(actual, expected):
            continue
        if not torch.allclose(actual, expected, rtol=0, atol=4 * SMALLEST_SCALE):
            raise GsqflowError(
                f"{key} in the new GGUF file differs from the packed layer, so the export is "
                "discarded. The layers are kept."
            )
        rounded += int((actual != expected).count_nonzero())
    if rounded:
        logger.warning(
            "%d weights have scales too small for float16, and differ by up to 2.4e-7 in the GGUF "
            "file. `quant: {scale_type: float16}` trains scales that it holds exactly.",
            rounded,
        )
