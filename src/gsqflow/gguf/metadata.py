"""What gsqflow's own GGUF file says of the model's function, or why it can't."""

from copy import deepcopy

import torch
from gguf import GGUFWriter, RopeScalingType
from torch import Tensor

from gsqflow.errors import GsqflowError
from gsqflow.gguf.names import architecture_of
from gsqflow.models.block_model import BlockModel

HELD_OF_ROPE = ("rope_type", "rope_theta", "factor", "original_max_position_embeddings")


def write_metadata(writer: GGUFWriter, model: BlockModel) -> None:
    config = model.config
    if getattr(config, "is_causal", None) is False:
        raise GsqflowError("llama.cpp runs this family with causal attention, unlike this model.")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    _write_rope_scaling(writer, model)


def rope_factors(model: BlockModel) -> Tensor | None:
    """Return how far Llama 3 slows each of the usual frequencies."""
    rope, width = model.config.rope_parameters, model.config.head_dim
    if rope["rope_type"] != "llama3":
        return None
    usual = rope["rope_theta"] ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    return (usual / model.model.model.rotary_emb.inv_freq.cpu()).float()


def _write_rope_scaling(writer: GGUFWriter, model: BlockModel) -> None:
    rope = model.config.rope_parameters
    if not _is_rope_held(model):
        stated = ", ".join(sorted(rope.keys() - {*HELD_OF_ROPE, "type"})) or "these settings"
        raise GsqflowError(
            f"llama.cpp can't run this model's {rope['rope_type']} rotary embedding with {stated}. "
            "Set `export: hf`."
        )
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _is_rope_held(model: BlockModel) -> bool:
    """Whether transformers makes the same rotation of no more than what a file holds."""
    rope, rotary = model.config.rope_parameters, model.model.model.rotary_emb
    if rope["rope_type"] == "llama3":  # its frequencies are a tensor, which only Llama's files have
        return (
            architecture_of(model.config.model_type) == "llama"
            and 2 * len(rotary.inv_freq) == model.config.head_dim
        )
    if rope["rope_type"] != "default" and not rope.get("factor"):
        return False
    config = deepcopy(model.config)
    config.rope_parameters = {key: rope[key] for key in HELD_OF_ROPE if key in rope}
    vars(config).pop("partial_rotary_factor", None)
    held = type(rotary)(config)
    same = torch.equal(held.inv_freq, rotary.inv_freq.cpu())
    return same and abs(held.attention_scaling - rotary.attention_scaling) < 1e-4
