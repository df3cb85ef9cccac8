"""The families that can be rewritten, and what is particular to each. Free of torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from gsqflow.models.projection import Values
from gsqflow.models.shape import text_values

Width = Literal["hidden", "mlp", "experts", "shared_experts"]


@dataclass(frozen=True)
class Family:
    # The key in config.json of each width that llama.cpp lets grow.
    # Shared experts that have none are a multiple of the routed ones.
    width_keys: Mapping[Width, str]
    # The norms whose outputs these parts of a block read.
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    experts_norm: str | None = None  # if it isn't the MLP's
    gain_offset: float = 0.0  # what a norm adds to its stored gain
    embeds_times_root: bool = False  # whether embeddings are multiplied by the root of the width
    up_degree: int = 1  # an MLP's channel grows with this power of its row in `up_proj`
    # Whether experts only get zeros. gpt-oss clamps their channels, and stores them in MXFP4.
    keeps_experts: bool = False


_HIDDEN: dict[Width, str] = {"hidden": "hidden_size"}
_MLP: dict[Width, str] = {"mlp": "intermediate_size"}
_MIXTURE: dict[Width, str] = _MLP | {"experts": "moe_intermediate_size"}
_ONLY_EXPERTS: dict[Width, str] = {"experts": "intermediate_size"}
_GEMMA = Family(_MLP, mlp_norm="pre_feedforward_layernorm", embeds_times_root=True)

# Some have no "hidden", because their GGUF files imply that the heads are as wide as the model
# (qwen2, granite), or because none of their real models needs it.
FAMILIES = {
    "llama": Family(_HIDDEN | _MLP),
    "mistral": Family(_HIDDEN | _MLP),
    "qwen2": Family(_MLP),
    "qwen3": Family(_HIDDEN | _MLP),
    "qwen3_moe": Family(_HIDDEN | _MIXTURE),
    "qwen3_5": Family(_HIDDEN | _MLP, gain_offset=1.0),
    "qwen3_5_moe": Family(
        _HIDDEN | _MIXTURE | {"shared_experts": "shared_expert_intermediate_size"}, gain_offset=1.0
    ),
    "granite": Family(_MLP),
    "granitemoe": Family(_ONLY_EXPERTS),
    "gemma3": replace(_GEMMA, width_keys=_HIDDEN | _MLP, gain_offset=1.0),
    "gemma4": replace(_GEMMA, width_keys=_MIXTURE, experts_norm="pre_feedforward_layernorm_2"),
    "gpt_oss": Family(_HIDDEN | _ONLY_EXPERTS, keeps_experts=True),
    "glm4_moe": Family(_HIDDEN | _MIXTURE),
    "deepseek_v2": Family(_MIXTURE),
    "deepseek_v3": Family(_MIXTURE),
    "nemotron_h": Family(
        _HIDDEN | _MIXTURE | {"shared_experts": "moe_shared_expert_intermediate_size"},
        attention_norm="norm",
        mlp_norm="norm",
        up_degree=2,
    ),
}


def family_name(config: Values) -> str:
    return text_values(config)["model_type"].removesuffix("_text")


def family_of(config: Values) -> Family:
    return FAMILIES[family_name(config)]
