"""A tiny random model of each family, with every feature that sets its real ones apart."""

import json
import re
from functools import partial

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.tiny import SIZES, make_tokenizer, rewrite, roughen

SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]},
}
QWEN3_5_MOE = QWEN3_5 | ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 32}
GEMMA4 = {
    "num_hidden_layers": 4,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
    "final_logit_softcapping": 5.0,
    "pad_token_id": 0,
}
GEMMA4_MOE = SLIDING | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
}
DEEPSEEK = ROUTED | {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "topk_method": "noaux_tc",  # these three are published, and only other engines read them
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "head_dim": 8,
}
GPT_OSS = SLIDING | {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 64,  # the model's width, as in the real ones
    "swiglu_limit": 1.0,
}
LLAMA4 = {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "interleave_moe_layer_step": 2,
    "intermediate_size": 32,
    "intermediate_size_mlp": 96,
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 8,
}
NEMOTRON_H = ROUTED | {
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "ME*-",
    "mamba_num_heads": 4,
    "mamba_head_dim": 24,
    "n_groups": 2,
    "ssm_state_size": 8,
    "chunk_size": 8,
    "n_routed_experts": 4,
    "moe_shared_expert_intermediate_size": 96,
}
LATENT = {"num_hidden_layers": 3, "hybrid_override_pattern": "ME*", "moe_latent_size": 32}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
GEMMA4_TOWER = TOWER | {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 2,
    "position_embedding_size": 16,
}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
    "num_position_embeddings": 16,
}
LLAMA4_TOWER = TOWER | {
    "image_size": 8,
    "patch_size": 4,
    "vision_output_dim": 32,
    "projector_input_dim": 32,
    "projector_output_dim": 32,
}
KIMI_IMAGES = {
    "media_proc_cfg": {
        "patch_size": 2,
        "merge_kernel_size": 2,
        "temporal_merge_kernel_size": 4,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
}

# Name -> model type, the language model's settings, and those around it if it is multimodal.
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}, None),
    "qwen3": ("qwen3", SLIDING | {"use_sliding_window": True}, None),
    "qwen3_moe": ("qwen3_moe", ROUTED | {"num_experts": 4}, None),
    "qwen3_5": ("qwen3_5", QWEN3_5, {"vision_config": QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN3_5_MOE, {"vision_config": QWEN_TOWER}),
    "gemma3": (
        "gemma3",
        SLIDING,
        {
            "vision_config": TOWER | {"image_size": 8, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4": ("gemma4", GEMMA4, {"vision_config": GEMMA4_TOWER}),
    "gemma4_moe": ("gemma4_text", GEMMA4_MOE, None),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK, None),
    "kimi_k2": ("deepseek_v3", DEEPSEEK | {"n_group": 1}, None),
    "kimi_k25": (
        "kimi_k25",
        DEEPSEEK,
        {
            "vision_config": TOWER | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
            "projection_hidden_size": 32,
            "tie_word_embeddings": False,
        },
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}, None),
    "granitemoe": ("granitemoe", {"num_local_experts": 4, "residual_multiplier": 0.5}, None),
    "gpt_oss": ("gpt_oss", GPT_OSS, None),
    "llama4": ("llama4", LLAMA4, {"vision_config": LLAMA4_TOWER}),
    "nemotron_h": ("nemotron_h", NEMOTRON_H, None),
    "nemotron_h_latent": ("nemotron_h", NEMOTRON_H | LATENT, None),
    "gpt2": ("gpt2", {}, None),
    "gpt_neox": ("gpt_neox", {"num_key_value_heads": 4}, None),
}

# transformers saves these families under other keys than their publishers did.
PUBLISHED_KEYS = {
    "gpt2": {r"^transformer\.": ""},
    "gemma3": {r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
    "kimi_k25": {
        r"^language_model\.model\.blocks\.": "language_model.model.layers.",
        r"^model\.mm_projector\.": "mm_projector.",
        r"^vision_tower\.encoder\.patch_embed\.": "vision_tower.patch_embed.",
    },
}


def make_family(folder, name, dtype=torch.bfloat16, shard="100KB", **changes):
    """Save the model under the keys of the family's published checkpoints, and return it.

    A name that isn't listed is a model type.
    """
    model_type, text, around = FAMILIES.get(name, (name, {}, None))
    text = SIZES | {"num_hidden_layers": 2} | text | changes
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type, **(text if around is None else around | {"text_config": text})
    )
    model = roughen(stock_class(config).from_config(config))
    for key, biases in model.state_dict().items():
        if key.endswith("_proj_bias"):  # of experts
            biases.normal_(std=0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    make_tokenizer().save_pretrained(folder)
    if name in PUBLISHED_KEYS:
        rewrite(folder, partial(_rename, PUBLISHED_KEYS[name]))
    if name.startswith("kimi"):
        edit_config(
            folder, lambda values: values.get("text_config", values).update(model_type="kimi_k2")
        )
    if name == "kimi_k25":
        published = {"architectures": ["KimiK25ForConditionalGeneration"]}
        edit_config(folder, lambda values: values.update(published))
        (folder / "preprocessor_config.json").write_text(json.dumps(KIMI_IMAGES))
    return model.float().eval()


def _rename(changes, tensors):
    for old, new in changes.items():
        for key in list(tensors):
            tensors[re.sub(old, new, key)] = tensors.pop(key)


def stock_class(config):
    multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and hasattr(
        config, "text_config"
    )
    return AutoModelForImageTextToText if multimodal else AutoModelForCausalLM


def stock_load(folder, dtype=torch.float32):
    model, report = stock_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    assert not any(report[kind] for kind in ("missing_keys", "mismatched_keys"))
    assert all(key.startswith("mtp.") for key in report["unexpected_keys"])
    return model


def edit_config(folder, change):
    values = json.loads((folder / "config.json").read_text())
    change(values)
    (folder / "config.json").write_text(json.dumps(values))


def to_mxfp4(folder):
    """Put random blocks in the experts' place, and return them as transformers decodes them."""
    dense = {}

    def change(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(key).shape
            codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, codes.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{key}_blocks": codes, f"{key}_scales": scales}
            dense[key] = convert_moe_packed_tensors(codes, scales)

    rewrite(folder, change)
    edit_config(folder, lambda values: values.update(quantization_config={"quant_method": "mxfp4"}))
    return dense
