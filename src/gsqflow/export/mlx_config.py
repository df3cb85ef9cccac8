"""The config.json of an MLX export.

mlx-lm reads the keys as they were first published, and has defaults of its own for any that are
missing. So the export states all that transformers has resolved.
"""

from collections import Counter
from typing import Any

from transformers import PreTrainedConfig

from gsqflow.models.block_model import BlockModel
from gsqflow.models.building import dense_values
from gsqflow.models.published_keys import published_keys
from gsqflow.models.shape import MLX_KEY

Values = dict[str, Any]
Schemes = dict[str, tuple[int, int]]  # bits and group size, by module


def mlx_config(model: BlockModel, schemes: Schemes) -> Values:
    config, resolved = dense_values(model.folder), model.config
    text, general = config.get("text_config") or config, PreTrainedConfig().to_dict()
    own = {key: value for key, value in resolved.to_dict().items() if key not in general}
    own |= {key: getattr(resolved, key) for key in resolved.attribute_map if hasattr(resolved, key)}
    published = {k: v for k, v in published_keys(model.folder).items() if v is not None}
    text |= own | text | published | _further_keys(resolved)
    text["tie_word_embeddings"] = model.is_tied
    config["vocab_size"] = resolved.vocab_size  # which Gemma's wrappers take from the top
    return config | _quantization(schemes)


def _further_keys(resolved: Any) -> Values:
    rope = getattr(resolved, "rope_parameters", None) or {}
    if resolved.model_type == "gpt_neox":
        return {"rotary_emb_base": rope["rope_theta"]}
    if resolved.model_type == "llama4_text" and rope["rope_type"] == "default":
        return {"rope_scaling": None}
    if resolved.model_type != "gemma3_text":
        return {}
    full, kinds = rope["full_attention"], [*resolved.layer_types, "full_attention"]
    return {
        "sliding_window_pattern": kinds.index("full_attention") + 1,
        "rope_theta": full["rope_theta"],
        "rope_local_base_freq": rope["sliding_attention"]["rope_theta"],
    } | ({} if full["rope_type"] == "default" else {"rope_scaling": full})


def _quantization(schemes: Schemes) -> Values:
    """Name each module whose bits or groups aren't the commonest ones."""

    def described(bits: int, group_size: int) -> Values:
        return {"group_size": group_size, "bits": bits, "mode": "affine"}

    if not schemes:
        return {}
    ((usual, _),) = Counter(schemes.values()).most_common(1)
    others = {path: described(*scheme) for path, scheme in schemes.items() if scheme != usual}
    # mlx-lm reads the first key, and the hub the second.
    return dict.fromkeys((MLX_KEY, "quantization_config"), described(*usual) | others)
