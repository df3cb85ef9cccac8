"""config.json's keys as they were first published, which other engines still expect.

From transformers 5 on, `AutoConfig` drops some of those, and a fine-tune is saved without them.
"""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

MAMBA_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


def published_keys(model: Path) -> dict[str, Any]:
    """Return what transformers has resolved, under the published keys. None deletes a key."""
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
    except ValueError:  # only the model's own code knows it, and that keeps the published keys
        return {}
    resolved = config.to_dict()
    rope, kinds = resolved.get("rope_parameters") or {}, resolved.get("layer_types") or []
    lifted = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    values = {key: rope[key] for key in lifted if key in rope}
    if "partial_rotary_factor" in rope:
        values["rotary_pct"] = rope["partial_rotary_factor"]
    if rope.get("rope_type", "default") != "default":
        values["rope_scaling"] = rope

    family = config.model_type
    if family == "gpt2":
        values["n_ctx"] = config.n_positions
    elif family.startswith(("qwen3_5", "qwen3_next")) and "full_attention" in kinds:
        values["full_attention_interval"] = kinds.index("full_attention") + 1
    elif family == "granitemoehybrid":
        values["layer_types"] = [MAMBA_LAYER_TYPES.get(kind, kind) for kind in kinds]
    elif family == "nemotron_h":
        values["num_hidden_layers"] = config.num_hidden_layers
        values["hybrid_override_pattern"] = config.hybrid_override_pattern
        values["norm_eps"] = config.layer_norm_epsilon
        if "E" not in config.hybrid_override_pattern:  # by these keys, it would expect experts
            keys = ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")
            values |= dict.fromkeys(keys)
    elif family.startswith("gemma4"):
        own: dict[str, int] = next(iter((resolved.get("per_layer_config") or {}).values()), {})
        values["global_head_dim"] = own.get("head_dim", resolved["head_dim"])
        values["num_global_key_value_heads"] = own.get("num_key_value_heads")
    return values
