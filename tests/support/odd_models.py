"""Tiny models with odd widths, of each family that can be rewritten, which llama.cpp also runs."""

from functools import partial

import torch

from gsqflow.export.rewritten import write_rewritten
from gsqflow.export.writer import stored_entry, write_weights
from gsqflow.models.block_model import BlockModel
from gsqflow.models.rewrite.checkpoint import SPLITS, RewrittenCheckpoint
from gsqflow.models.rewrite.widths import odd_widths
from gsqflow.models.shape import read_model_config
from gsqflow.models.sources.checkpoint import CPU
from support.families import DEEPSEEK, QWEN3_5, QWEN3_5_MOE, QWEN_TOWER, make_family
from support.llama_cpp import VOCABULARY
from support.tiny import rewrite

# Padding 96 splits every channel and adds zeros too. Padding 160 splits only some.
ODD = {"hidden_size": 96, "intermediate_size": 160, "vocab_size": VOCABULARY}
EXPERTS = {"moe_intermediate_size": 96}
WHOLE_HEADS = {"head_dim": 24}  # llama.cpp has these families' heads fill the width
GRANITE = WHOLE_HEADS | {"attention_multiplier": 0.1, "embedding_multiplier": 3.0}
QWEN = {"full_attention_interval": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 224}
GEMMA3 = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 16}
GLM = EXPERTS | {"n_routed_experts": 4, "num_experts_per_tok": 2, "num_nextn_predict_layers": 0}
DEEPSEEK_V2 = {
    "n_group": 1,
    "topk_method": "greedy",
    "scoring_func": "softmax",
    "n_shared_experts": 2,
    "norm_topk_prob": False,
}
MAMBA = {"mamba_num_heads": 2, "mamba_head_dim": 64}
NEMOTRON = MAMBA | EXPERTS | {"num_hidden_layers": 3, "hybrid_override_pattern": "ME*"}

# Name -> the family, its settings, and the widths that can be padded.
ODD_MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}, "hidden mlp"),
    "llama_with_six_heads": ("llama", {"num_attention_heads": 6}, "hidden mlp"),
    "mistral": ("mistral", {"sliding_window": None}, "hidden mlp"),
    "qwen2": ("qwen2", WHOLE_HEADS, "mlp"),
    "qwen3": ("qwen3", {"use_sliding_window": False, "layer_types": None}, "hidden mlp"),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, "hidden experts"),
    "qwen3_5": ("qwen3_5_text", QWEN3_5 | QWEN, "hidden mlp"),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        QWEN3_5_MOE | QWEN | SHARED,
        "hidden experts shared_experts",
    ),
    "qwen3_5_with_all": (
        "qwen3_5_moe",
        QWEN | SHARED | {"mtp_num_hidden_layers": 1, "hidden_size": QWEN_TOWER["out_hidden_size"]},
        "experts shared_experts",
    ),
    "granite": ("granite", GRANITE, "mlp"),
    "granitemoe": ("granitemoe", GRANITE, "experts"),
    "gemma3": ("gemma3_text", GEMMA3 | {"sliding_window": 4}, "hidden mlp"),
    "gemma3_with_vision": ("gemma3", GEMMA3, "mlp"),
    "gemma4": ("gemma4", {"vocab_size_per_layer_input": VOCABULARY}, "mlp"),
    "gemma4_moe": ("gemma4_moe", EXPERTS, "mlp experts"),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 7.0}, "hidden experts"),
    "glm4_moe": ("glm4_moe", GLM, "hidden mlp experts"),
    "glm4_moe_with_multi_token": ("glm4_moe", GLM | {"num_nextn_predict_layers": 1}, "mlp experts"),
    "deepseek_v2": ("deepseek_v2", DEEPSEEK | EXPERTS | DEEPSEEK_V2, "mlp experts"),
    "deepseek_v3": ("deepseek_v3", EXPERTS, "mlp experts"),
    "nemotron_h": ("nemotron_h", MAMBA | {"hybrid_override_pattern": "M-*-"}, "hidden mlp"),
    "nemotron_h_moe": ("nemotron_h", NEMOTRON, "hidden experts shared_experts"),
    "nemotron_h_latent": ("nemotron_h_latent", NEMOTRON, "hidden experts shared_experts"),
}
# Name -> the keys of the block that is copied, of the block for multi-token prediction, and of what
# else that has: a projection, and norms.
MULTI_TOKEN = {
    "qwen3_5_with_all": (
        *("model.language_model.layers.1.", "mtp.layers.0.", "mtp.fc"),
        ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"),
    ),
    "glm4_moe_with_multi_token": (
        *("model.layers.1.", "model.layers.2.", "model.layers.2.eh_proj"),
        ("model.layers.2.enorm", "model.layers.2.hnorm"),
    ),
}


def make_odd_model(folder, name, dtype=torch.bfloat16):
    """Save the model, and return it as transformers made it."""
    family, changes, _ = ODD_MODELS[name]
    model = make_family(folder, family, dtype, **ODD | changes)
    if name in MULTI_TOKEN:
        rewrite(folder, partial(_add_multi_token_block, *MULTI_TOKEN[name]))
    return model


def _add_multi_token_block(source, block, projection, norms, tensors):
    for key in [key for key in tensors if key.startswith(source)]:
        tensors[block + key.removeprefix(source)] = tensors[key].clone()
    gain = tensors[f"{source}input_layernorm.weight"]
    tensors |= {f"{norm}.weight": gain.clone() for norm in norms}
    tensors[f"{projection}.weight"] = gain.new_ones(len(gain), 2 * len(gain))


def rewritten(folder, widths=None):
    """Rewrite a model, by default with all its odd widths padded, into a folder with weights."""
    widths = odd_widths(read_model_config(folder)) if widths is None else widths
    windows, target = torch.randint(1, VOCABULARY, (2, 32)), folder.with_name("rewritten")
    write_rewritten(model := BlockModel(folder, CPU), widths, windows, target)
    weights = RewrittenCheckpoint(target, model)
    write_weights((stored_entry(key, weights, key) for key in weights.stored), target)
    (target / SPLITS).unlink()
    return target
