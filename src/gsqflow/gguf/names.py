"""What GGUF calls the tensors of the families that it is written for."""

import re
from collections.abc import Iterable

FAMILIES = ("llama", "qwen3")  # which are also their architectures' names in a file
REWRITTEN_FAMILIES = {"mistral": "llama"}  # what padding may make of one of those
BASE_ROUTE = "To have llama.cpp's converter write the file, set `gguf: {converter: pinned}`."
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ENDS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
# The embedding's and the head's names in transformers, and then in a file.
TABLE_PARAMETERS = {"embedding": "model.embed_tokens.weight", "head": "lm_head.weight"}
TABLE_NAMES = {"embedding": "token_embd.weight", "head": "output.weight"}
PER_LAYER_NAME = "per_layer_token_embd.weight"
TENSOR_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def architecture_of(family: str) -> str:
    return REWRITTEN_FAMILIES.get(family, family)


def per_layer_parameter(names: Iterable[str]) -> str | None:
    """Find Gemma 4's embedding by layer among a model's parameters, or a checkpoint's keys."""
    return next((name for name in names if name.endswith("embed_tokens_per_layer.weight")), None)


def weight_name(layer: int, module: str) -> str:
    return f"blk.{layer}.{TENSOR_NAMES[module]}.weight"


def gguf_name(parameter: str) -> str:
    """Translate the name that a parameter has in transformers."""
    module, _, leaf = parameter.rpartition(".")
    if inner := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", module):
        return f"blk.{inner[1]}.{TENSOR_NAMES[inner[2]]}.{leaf}"
    return f"{_ENDS[module]}.{leaf}"


def row_order(family: str, name: str, rows: int, head_width: int) -> list[int] | None:
    """Return which of transformers' rows stands in each of the file's, where they differ.

    transformers rotates a head's two halves against each other, and llama.cpp's Llama its pairs.
    """
    if architecture_of(family) != "llama" or not re.search(r"\.attn_[qk]\.", name):
        return None
    places = (divmod(row, head_width) for row in range(rows))
    return [head * head_width + n // 2 + n % 2 * (head_width // 2) for head, n in places]
