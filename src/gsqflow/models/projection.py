"""The matrices of each block, projected from config.json, since planning can't import torch.

The projection is exact for the LISTED families. For others it is a guess, good for estimates,
which the preflight job checks against the model itself.
"""

from typing import Any

from pydantic import BaseModel

LISTED = (
    *("llama", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4"),
    *("deepseek_v3", "kimi_k2", "mixtral", "granitemoe"),
)
# The families whose MLP has two matrices, and no gate.
UNGATED = (
    *("apertus", "arcee", "biogpt", "falcon", "gpt_neox", "jais2", "nanochat", "nemotron", "opt"),
    *("persimmon", "phi", "starcoder2"),
)
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# By the start of the family's name. All other families call the module `mlp.experts`.
EXPERTS_MODULES = {"granitemoe": "block_sparse_moe.experts", "gemma4": "experts"}

Values = dict[str, Any]
Linears = dict[str, tuple[int, int]]  # outputs and inputs, by name within the block


class ExpertShape(BaseModel):
    module: str
    count: int
    active: int  # for each token
    width: int
    layers: list[int]


def project_experts(config: Values, family: str) -> ExpertShape | None:
    count = next(filter(None, map(config.get, EXPERT_COUNTS)), 0)
    layers = [layer for layer in range(config["num_hidden_layers"]) if _is_sparse(config, layer)]
    if not count or not layers:
        return None
    modules = (name for start, name in EXPERTS_MODULES.items() if family.startswith(start))
    return ExpertShape(
        module=next(modules, "mlp.experts"),
        count=count,
        active=config.get("num_experts_per_tok") or config.get("top_k_experts") or 1,
        width=config.get("moe_intermediate_size") or config["intermediate_size"],
        layers=layers,
    )


def project_linears(config: Values, family: str, layer: int, sparse: bool) -> Linears:
    """Return a block's linears other than routers. A `sparse` block also has routed experts."""
    width = config["hidden_size"]
    if family == "gemma4":
        return _gemma4(config, layer)
    if family.startswith("qwen3_5"):
        mixer = _qwen3_5_mixer(config, layer)
    else:
        mixer = _latent_attention(config) if config.get("kv_lora_rank") else _attention(config)
    if not sparse:
        inner = config.get("intermediate_size") or config.get("ffn_dim") or 4 * width
        return mixer | _mlp("mlp", width, inner, gated=family not in UNGATED)
    if shared := config.get("shared_expert_intermediate_size"):
        return mixer | _mlp("mlp.shared_expert", width, shared)
    if shared := config.get("n_shared_experts"):
        return mixer | _mlp("mlp.shared_experts", width, shared * config["moe_intermediate_size"])
    return mixer


def _is_sparse(config: Values, layer: int) -> bool:
    if kinds := config.get("mlp_layer_types"):
        return kinds[layer] != "dense"
    return (
        config.get("enable_moe_block", True)
        and layer >= (config.get("first_k_dense_replace") or 0)
        and layer not in (config.get("mlp_only_layers") or ())
        and (layer + 1) % (config.get("decoder_sparse_step") or 1) == 0
    )


def _has_full_attention(config: Values, layer: int, interval: int) -> bool:
    if kinds := config.get("layer_types"):
        return kinds[layer] == "full_attention"
    return (layer + 1) % config.get("full_attention_interval", interval) == 0


def _mlp(name: str, width: int, inner: int, gated: bool = True) -> Linears:
    gate = {f"{name}.gate_proj": (inner, width)} if gated else {}
    return gate | {f"{name}.up_proj": (inner, width), f"{name}.down_proj": (width, inner)}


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
    if _has_full_attention(config, layer, interval=4):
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
    full = _has_full_attention(config, layer, interval=6) or layer == depth - 1
    values_are_keys = full and config.get("attention_k_eq_v")
    own = {"head_dim": config.get("global_head_dim", 512)} if full else {}
    if values_are_keys and (heads := config.get("num_global_key_value_heads")):
        own["num_key_value_heads"] = heads
    if "per_layer_config" in config:
        own = {int(n): each for n, each in config["per_layer_config"].items()}.get(layer, {})
    linears = _attention(config | own)
    borrows_keys = layer >= depth - (config.get("num_kv_shared_layers") or 0)
    if borrows_keys:
        del linears["self_attn.k_proj"]
    if borrows_keys or values_are_keys:
        del linears["self_attn.v_proj"]
    doubled = borrows_keys and config.get("use_double_wide_mlp")
    linears |= _mlp("mlp", width, 2 * inner if doubled else inner)
    if extra := config.get("hidden_size_per_layer_input"):
        linears |= {"per_layer_input_gate": (extra, width), "per_layer_projection": (width, extra)}
    return linears
