"""The unquantized GGUF file of a Llama or Qwen3 model, made without llama.cpp's converter."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from gguf import GGML_QUANT_VERSION, GGUFWriter

from gsqflow.errors import GsqflowError
from gsqflow.formats.table import TYPES, UNQUANTIZED
from gsqflow.gguf.assembly import FileTensor, GgufFile
from gsqflow.gguf.chat import with_chat_settings
from gsqflow.gguf.header import read_header
from gsqflow.gguf.metadata import rope_factors, write_metadata
from gsqflow.gguf.names import architecture_of, gguf_name, row_order
from gsqflow.gguf.rewrite_note import with_rewrite_note
from gsqflow.gguf.vocabulary import Vocabulary
from gsqflow.models.block_model import BlockModel
from gsqflow.models.sources.tokenizer import load_tokenizer

FLOAT_TYPE_NUMBERS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
HALF_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


def unquantized_file(
    model: BlockModel, name: str, types: Mapping[str, str], scratch: Path
) -> GgufFile:
    """Describe a base file for an export whose parameters will have `types`.

    Those give the file's stated type. A matrix keeps the source's type, unless f16 or bf16 is
    asked for.
    """
    tensors = {
        gguf_name(parameter): _from_source(model, parameter, key, types.get(parameter, ""))
        for parameter, key in stored_parameters(model).items()
    }
    if (factors := rope_factors(model)) is not None:
        tensors["rope_freqs.weight"] = float32_tensor(factors, [*factors.shape])
    tokenizer = load_tokenizer(model.folder, model.trust_remote_code)
    entries = _entries(model, tokenizer, name, commonest_file_type(types.values()), scratch)
    return with_rewrite_note(
        with_chat_settings(GgufFile(entries, tensors), tokenizer), model.folder
    )


def stored_parameters(model: BlockModel) -> dict[str, str]:
    """Return the source's key for each parameter that a file holds."""
    keys, (embedding, head) = dict(model.source_keys), model.table_names
    if model.is_tied:  # either may be the one that is stored
        keys[embedding] = keys.get(embedding) or keys[head]
        keys.pop(head, None)
    return {name: keys[name] for name in model.model.state_dict() if name in keys}


def commonest_file_type(types: Collection[str]) -> int | None:
    quantized = [name for name in types if name in TYPES]
    for name, _ in Counter(quantized or types).most_common(1):
        return UNQUANTIZED.get(name) or TYPES[name].file_type
    return None


def float32_tensor(values: torch.Tensor, shape: list[int]) -> FileTensor:
    data = values.numpy().tobytes()
    return FileTensor(FLOAT_TYPE_NUMBERS[torch.float32], shape, len(data), lambda: [data])


def _from_source(model: BlockModel, parameter: str, key: str, type_name: str) -> FileTensor:
    config, shape = model.config, model.checkpoint.shape(key)
    if len(shape) == 1:  # llama.cpp needs gains and biases in float32
        dtype = torch.float32
    else:
        dtype = HALF_TYPES.get(type_name) or model.checkpoint.dtype(key)

    def read() -> Iterator[bytes]:
        original = model.checkpoint.read(key)
        values = original.to(dtype)
        if dtype == torch.float16 and (values.isinf() & original.isfinite()).any():
            raise GsqflowError(f"{parameter} has values too large for f16. Store it as bf16.")
        if order := row_order(config.model_type, gguf_name(parameter), shape[0], config.head_dim):
            values = values[order]
        yield values.view(torch.uint8).numpy().tobytes()

    return FileTensor(FLOAT_TYPE_NUMBERS[dtype], shape, math.prod(shape) * dtype.itemsize, read)


def _entries(
    model: BlockModel, tokenizer: Any, name: str, file_type: int | None, scratch: Path
) -> dict[str, bytes]:
    """Encode the metadata, which the library does only into a file."""
    with TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, "metadata.gguf")
        with closing(GGUFWriter(path, architecture_of(model.config.model_type))) as writer:
            writer.add_name(name)
            writer.add_quantization_version(GGML_QUANT_VERSION)
            if file_type:
                writer.add_file_type(file_type)
            write_metadata(writer, model)
            Vocabulary(tokenizer).write(writer, model.config.vocab_size)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
        return read_header(path).entries
