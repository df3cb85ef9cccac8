"""What mlx-lm calls the modules of each family. Planning reads this too, so it is free of torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

LATENT_LINEAR = "self_attn.kv_b_proj"  # of DeepSeek's attention


@dataclass(frozen=True)
class Family:
    """Names are as in transformers, but for what is given here."""

    body: str = "model."  # before the blocks, the embedding and the final norm
    head: str = "lm_head"
    blocks: str = "layers"
    # By the start of a name within a block, or within the body.
    renamed: Mapping[str, str] = field(default_factory=dict)
    # The linears whose rows mlx-lm has in equal parts, with those parts' names.
    split: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


_PLAIN = Family()
_WRAPPED = Family("language_model.model.", "language_model.lm_head")
_SWITCHED = {"mlp.experts.": "mlp.switch_mlp."}
_GEMMA4 = {"experts.": "experts.switch_glu."}
_GRANITE = {
    "block_sparse_moe.experts.": "block_sparse_moe.switch_mlp.",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}
# Without routed experts, mlx-lm makes a usual MLP of Granite 4's shared one.
DENSE_GRANITE = Family(
    renamed={"shared_mlp.output_linear.": "mlp.down_proj."},
    split={"shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj")},
)

# By the `model_type` at the top of config.json.
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "granite", "gemma3_text"), _PLAIN),
    **dict.fromkeys(("qwen3_moe", "deepseek_v3", "kimi_k2"), Family(renamed=_SWITCHED)),
    **dict.fromkeys(("qwen3_5", "gemma3", "llama4"), _WRAPPED),
    **dict.fromkeys(("qwen3_5_moe", "kimi_k25"), replace(_WRAPPED, renamed=_SWITCHED)),
    **dict.fromkeys(("granitemoe", "granitemoehybrid"), Family(renamed=_GRANITE)),
    "gemma4": replace(_WRAPPED, renamed=_GEMMA4),
    "gemma4_text": Family(renamed=_GEMMA4),
    "mixtral": Family(
        renamed={"mlp.experts.": "block_sparse_moe.switch_mlp.", "mlp.": "block_sparse_moe."}
    ),
    "gpt_oss": _PLAIN,
    "nemotron_h": Family(
        "backbone.",
        renamed={
            "mixer.experts.up_proj.": "mixer.switch_mlp.fc1.",
            "mixer.experts.down_proj.": "mixer.switch_mlp.fc2.",
        },
    ),
    "gpt2": Family(blocks="h"),
    "gpt_neox": Family(head="model.embed_out", blocks="h"),
}
