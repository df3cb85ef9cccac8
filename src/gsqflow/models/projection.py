"""The matrices of each block, projected from config.json, since planning can't import torch.

The projection is exact for the LISTED families. For others it is a guess, good for estimates,
which the preflight job checks against the model itself.
"""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

LISTED = (
    *("llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4"),
    *("deepseek_v3", "kimi_k2", "mixtral", "granitemoe"),
    *("gpt_oss", "llama4", "nemotron_h", "gpt2", "gpt_neox"),
)
# The families whose MLP has two matrices, and no gate.
UNGATED = (
    *("apertus", "arcee", "biogpt", "falcon", "jais2", "nanochat", "nemotron", "opt"),
    *("persimmon", "phi", "starcoder2"),
)
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# By the start of the family's name. All other families call the module `mlp.experts`.
EXPERTS_MODULES = {
    "granitemoe": "block_sparse_moe.experts",
    "gemma4": "experts",
    "llama4": "feed_forward.experts",
    "nemotron_h": "mixer.experts",
}
# The modules of a block with routed experts that choose or weigh those, and are never quantized.
ROUTER_NAMES = {"router", "gate", "shared_expert_gate", "fc1_latent_proj", "fc2_latent_proj"}
# What a block of Nemotron-H consists of, by the names that config.json may have for it.
NEMOTRON_MIXERS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mamba"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("E", "moe"), "moe"),
}

Values = dict[str, Any]
Linears = dict[str, tuple[int, int]]  # outputs and inputs, by name within the block


class ExpertShape(BaseModel):
    module: str
    count: int
    active: int  # for each token
    width: int
    layers: list[int]
    gated: bool = True
    latent: int | None = None  # the width of their inputs and outputs, if it isn't the model's

    def linears(self, model_width: int) -> Linears:
        return _mlp("", self.latent or model_width, self.width, self.gated)


def project_experts(config: Values, family: str) -> ExpertShape | None:
    count = next(filter(None, map(config.get, EXPERT_COUNTS)), 0)
    layers = [n for n in range(config["num_hidden_layers"]) if _is_sparse(config, family, n)]
    if not count or not layers:
        return None
    modules = (name for start, name in EXPERTS_MODULES.items() if family.startswith(start))
    return ExpertShape(
        module=next(modules, "mlp.experts"),
        count=count,
        active=config.get("num_experts_per_tok") or config.get("top_k_experts") or 1,
        width=config.get("moe_intermediate_size") or config["intermediate_size"],
        layers=layers,
        gated=family != "nemotron_h",
        latent=config.get("moe_latent_size"),
    )


def project_linears(config: Values, family: str, layer: int, sparse: bool) -> Linears:
    """Return a block's linears other than routers. A `sparse` block also has routed experts."""
    width = config["hidden_size"]
    if family in _BLOCKS_BY_FAMILY:
        return _BLOCKS_BY_FAMILY[family](config, layer)
    if family.startswith("qwen3_5"):
        mixer = _qwen3_5_mixer(config, layer)
    else:
        mixer = _latent_attention(config) if config.get("kv_lora_rank") else _attention(config)
    if not sparse:
        inner = config.get("intermediate_size") or config.get("ffn_dim") or 4 * width
        return mixer | _mlp("mlp.", width, inner, gated=family not in UNGATED)
    if shared := config.get("shared_expert_intermediate_size"):
        return mixer | _mlp("mlp.shared_expert.", width, shared)
    if shared := config.get("n_shared_experts"):
        return mixer | _mlp("mlp.shared_experts.", width, shared * config["moe_intermediate_size"])
    return mixer


def nemotron_mixers(config: Values) -> list[str]:
    stated = config.get("layers_block_type") or config["hybrid_override_pattern"]
    return [NEMOTRON_MIXERS[name] for name in stated]


def _is_sparse(config: Values, family: str, layer: int) -> bool:
    if family == "nemotron_h":
        return nemotron_mixers(config)[layer] == "moe"
    if family == "llama4":
        step, listed = config.get("interleave_moe_layer_step", 1), config.get("moe_layers")
        return (layer + 1) % step == 0 if listed is None else layer in listed
    if kinds := config.get("mlp_layer_types"):
        return kinds[layer] != "dense"
    return (
        config.get("enable_moe_block", True)
        and layer >= (config.get("first_k_dense_replace") or 0)
        and layer not in (config.get("mlp_only_layers") or ())
        and (layer + 1) % (config.get("decoder_sparse_step") or 1) == 0
    )


def has_full_attention(config: Values, layer: int, interval: int) -> bool:
    if kinds := config.get("layer_types"):
        return kinds[layer] == "full_attention"
    return (layer + 1) % config.get("full_attention_interval", interval) == 0


def _mlp(prefix: str, width: int, inner: int, gated: bool = True) -> Linears:
    gate = {f"{prefix}gate_proj": (inner, width)} if gated else {}
    return gate | {f"{prefix}up_proj": (inner, width), f"{prefix}down_proj": (width, inner)}


def _attention(config: Values, query_copies: int = 1) -> Linears:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim") or width // heads
    keys = (config.get("num_key_value_heads") or heads) * head
    return {
        "self_attn.q_proj": (query_copies * heads * head, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, heads * head),
    }


def _latent_attention(config: Values) -> Linears:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    latent, value = config["kv_lora_rank"], config["v_head_dim"]
    queries = heads * (plain + rotary)
    linears = {"q_proj": (queries, width)}
    if rank := config.get("q_lora_rank"):
        linears = {"q_a_proj": (rank, width), "q_b_proj": (queries, rank)}
    linears |= {
        "kv_a_proj_with_mqa": (latent + rotary, width),
        "kv_b_proj": (heads * (plain + value), latent),
        "o_proj": (width, heads * value),
    }
    return {f"self_attn.{name}": shape for name, shape in linears.items()}


def _qwen3_5_mixer(config: Values, layer: int) -> Linears:
    if has_full_attention(config, layer, interval=4):
        return _attention(config, query_copies=2)  # the second is an output gate
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = heads * config["linear_value_head_dim"]
    return {
        "linear_attn.in_proj_qkv": (2 * keys + values, width),
        "linear_attn.in_proj_z": (values, width),
        "linear_attn.in_proj_b": (heads, width),
        "linear_attn.in_proj_a": (heads, width),
        "linear_attn.out_proj": (width, values),
    }


def _gemma4(config: Values, layer: int) -> Linears:
    width, inner, depth = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers")
    )
    full = has_full_attention(config, layer, interval=6) or layer == depth - 1
    values_are_keys = full and config.get("attention_k_eq_v")
    overrides = {"head_dim": config.get("global_head_dim", 512)} if full else {}
    if values_are_keys and (heads := config.get("num_global_key_value_heads")):
        overrides["num_key_value_heads"] = heads
    if "per_layer_config" in config:
        by_layer = {int(n): values for n, values in config["per_layer_config"].items()}
        overrides = by_layer.get(layer, {})
    linears = _attention(config | overrides)
    borrows_keys = layer >= depth - (config.get("num_kv_shared_layers") or 0)
    if borrows_keys:
        del linears["self_attn.k_proj"]
    if borrows_keys or values_are_keys:
        del linears["self_attn.v_proj"]
    doubled = borrows_keys and config.get("use_double_wide_mlp")
    linears |= _mlp("mlp.", width, 2 * inner if doubled else inner)
    if extra := config.get("hidden_size_per_layer_input"):
        linears |= {"per_layer_input_gate": (extra, width), "per_layer_projection": (width, extra)}
    return linears


def _llama4(config: Values, layer: int) -> Linears:
    name, inner = "feed_forward.", "intermediate_size_mlp"
    if _is_sparse(config, "llama4", layer):
        name, inner = "feed_forward.shared_expert.", "intermediate_size"
    return _attention(config) | _mlp(name, config["hidden_size"], config[inner])


def _nemotron_h(config: Values, layer: int) -> Linears:
    width, mixer = config["hidden_size"], nemotron_mixers(config)[layer]
    if mixer == "attention":
        return {name.replace("self_attn", "mixer"): s for name, s in _attention(config).items()}
    if mixer == "mlp":
        return _mlp("mixer.", width, config["intermediate_size"], gated=False)
    if mixer == "moe":
        shared = config["moe_shared_expert_intermediate_size"]
        return _mlp("mixer.shared_experts.", width, shared, gated=False)
    heads, states = config["mamba_num_heads"], config["n_groups"] * config["ssm_state_size"]
    inner = heads * config["mamba_head_dim"]
    outputs = 2 * inner + 2 * states + heads  # Mamba-2's gate, input, B, C and time steps
    return {"mixer.in_proj": (outputs, width), "mixer.out_proj": (width, inner)}


def _gpt2(config: Values, _layer: int) -> Linears:
    width = config["hidden_size"]
    inner = config.get("n_inner") or 4 * width
    attention = {"attn.c_attn": (3 * width, width), "attn.c_proj": (width, width)}
    return attention | {"mlp.c_fc": (inner, width), "mlp.c_proj": (width, inner)}


def _gpt_neox(config: Values, _layer: int) -> Linears:
    width, inner = config["hidden_size"], config["intermediate_size"]
    attention = {"attention.query_key_value": (3 * width, width), "attention.dense": (width, width)}
    return attention | {"mlp.dense_h_to_4h": (inner, width), "mlp.dense_4h_to_h": (width, inner)}


_BLOCKS_BY_FAMILY: dict[str, Callable[[Values, int], Linears]] = {
    "gemma4": _gemma4,
    "llama4": _llama4,
    "nemotron_h": _nemotron_h,
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
}
