"""What an engine allocates besides the weights, projected from config.json.

Both have their default flags and a 16-bit cache. llama-server is build 9222, with flash attention
and four slots that share the context. mlx-lm holds one conversation.
"""

from dataclasses import dataclass
from pathlib import Path

from gsqflow.models.projection import Values, has_full_attention, nemotron_mixers
from gsqflow.models.shape import ModelShape, planning_values, read_model_config

SLOTS = 4
BATCH = 512  # the tokens that are computed at once
CELLS = 256  # a cache holds a multiple of this many tokens
MLX_BATCH = 2048  # the tokens of a prompt that mlx-lm takes at once
MLX_FUSED_HEADS = (64, 80, 128)  # the sizes for which Metal's attention needs no matrix of scores
HALF, FLOAT = 2, 4  # bytes
# The families whose sliding windows llama.cpp makes use of, and how often a layer sees all tokens
# unless config.json lists them. In any other family, every layer's cache takes the whole context.
FULL_ATTENTION_EVERY = {
    **dict.fromkeys(("gemma2", "gpt_oss"), 2),
    **dict.fromkeys(("afmoe", "cohere2", "exaone4", "exaone_moe", "llama4", "olmo3"), 4),
    "gemma3n": 5,
    **dict.fromkeys(("gemma3", "gemma4"), 6),
}
LLAMA4_CHUNK = 8192
EXPANDS_LATENTS = ("minicpm3", "plm")  # latent attention, of which whole keys and values are kept
RECURRENT_TYPES = ("mamba", "linear_attention", "conv")  # in `layer_types`


@dataclass(frozen=True)
class EngineMemory:
    cache: int  # keys and values, and the states of recurrent layers
    buffers: int  # for the computation and its output

    @property
    def total(self) -> int:
        return self.cache + self.buffers


def engine_memory(shape: ModelShape, folder: Path, context: int) -> EngineMemory:
    config, family = planning_values(read_model_config(folder)), shape.text_family
    cells = _padded(context)
    window = LLAMA4_CHUNK if family == "llama4" else config.get("sliding_window")
    window = window if family in FULL_ATTENTION_EVERY else None
    window_cells = min(cells, _padded(SLOTS * window + BATCH)) if window else 0

    cache = state = 0
    for layer in range(shape.layers):
        attends, is_recurrent = _mixers(config, family, layer)
        if attends:
            slides = window and not has_full_attention(config, layer, FULL_ATTENTION_EVERY[family])
            tokens = window_cells if slides else cells
            cache += HALF * tokens * _cached_width(config, shape, layer)
        if is_recurrent:
            state = FLOAT * SLOTS * _state_width(config)
            cache += state

    # The layers and the logits take turns in one buffer. A mask is held in both precisions, though
    # the narrow one of all tokens may fit where the wide one of a window has been.
    masks = (FLOAT + HALF) * window_cells + FLOAT * cells
    masks += HALF * cells if HALF * cells >= FLOAT * window_cells else 0
    activations = FLOAT * BATCH * _activation_width(shape)
    layers = BATCH * masks + activations + 2 * state
    # The logits go behind the last layer's output, wherever the allocator has left that. Recurrent
    # layers may have put it behind the mask, which waits for the first layer with attention.
    gap = activations + (FLOAT * BATCH * cells if state else 0)
    logits = gap + FLOAT * BATCH * (shape.width + shape.vocabulary)
    return EngineMemory(cache, max(layers, logits) + FLOAT * SLOTS * shape.vocabulary)


def mlx_memory(shape: ModelShape, folder: Path, context: int) -> EngineMemory:
    config, family = planning_values(read_model_config(folder)), shape.text_family
    cells, batch = _padded(context), min(context, MLX_BATCH)
    window = config.get("sliding_window") if family in FULL_ATTENTION_EVERY else None
    caches = []
    for layer in range(shape.layers):
        attends, is_recurrent = _mixers(config, family, layer)
        slides = window and not has_full_attention(config, layer, FULL_ATTENTION_EVERY[family])
        tokens = min(cells, window + batch) if window and slides else cells
        caches.append(attends * HALF * tokens * _cached_width(config, shape, layer))
        caches.append(is_recurrent * FLOAT * _state_width(config))
    heads = config.get("num_attention_heads") or 1
    head_size = config.get("head_dim") or shape.width // heads
    is_fused = head_size in MLX_FUSED_HEADS and not config.get("kv_lora_rank")
    # Plain attention holds all heads' scores, and a masked copy. A cache is copied when it grows.
    scores = 0 if is_fused else 2 * HALF * heads * batch * cells
    activations = FLOAT * batch * _activation_width(shape) + FLOAT * shape.vocabulary
    return EngineMemory(sum(caches), max(caches) + scores + activations)


def _padded(tokens: int) -> int:
    return tokens + -tokens % CELLS


def _mixers(config: Values, family: str, layer: int) -> tuple[bool, bool]:
    """Return whether a layer has attention, and whether it has a recurrent state."""
    if family == "nemotron_h":
        mixer = nemotron_mixers(config)[layer]
        return mixer == "attention", mixer == "mamba"
    if family == "falcon_h1":
        return True, True
    if family.startswith(("qwen3_5", "qwen3_next")):
        attends = has_full_attention(config, layer, interval=4)
    elif family == "jamba":
        attends = layer % config.get("attn_layer_period", 8) == config.get("attn_layer_offset", 4)
    elif kinds := config.get("layer_types"):
        attends = kinds[layer] not in RECURRENT_TYPES
    else:
        attends = layer in (config.get("full_attn_idxs") or [layer])
    return attends, not attends


def _cached_width(config: Values, shape: ModelShape, layer: int) -> int:
    """Count the numbers that a layer keeps of each token."""
    if layer >= shape.layers - (config.get("num_kv_shared_layers") or 0):
        return 0
    heads = config.get("num_attention_heads") or 1
    if latent := config.get("kv_lora_rank"):
        rotary = config["qk_rope_head_dim"]
        if shape.text_family in EXPANDS_LATENTS:
            return heads * (config["qk_nope_head_dim"] + rotary + config["v_head_dim"])
        return latent + rotary
    if config.get("new_decoder_architecture"):  # Falcon's words for grouped queries
        return 2 * config["num_kv_heads"] * shape.width // heads
    if config.get("multi_query"):
        return 2 * shape.width // heads
    keys = (rows for name, (rows, _) in shape.linears(layer).items() if name.endswith(".k_proj"))
    return 2 * next(keys, shape.width)


def _state_width(config: Values) -> int:
    """Count the numbers that a recurrent layer keeps of each slot."""

    def first(*keys: str) -> int:
        return next(filter(None, map(config.get, keys)), 0)

    if "conv_L_cache" in config:  # LFM2 has only a convolution
        return config["hidden_size"] * (config["conv_L_cache"] - 1)
    heads = first("linear_num_value_heads", "mamba_num_heads")
    inner = heads * first("linear_value_head_dim", "mamba_head_dim") or first("mamba_d_ssm")
    inner = inner or config.get("mamba_expand", 2) * config["hidden_size"]
    groups = first("linear_num_key_heads", "n_groups", "mamba_n_groups")
    state = first("linear_key_head_dim", "ssm_state_size", "mamba_d_state")
    kernel = first("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv") or 4
    return (kernel - 1) * (inner + 2 * groups * state) + state * inner


def _activation_width(shape: ModelShape) -> int:
    """Bound the numbers of a token that a block holds at once. An MLP holds three of its width."""
    linears = [sides for kind in shape.kinds for sides in kind.values()]
    widest = 3 * max(max(sides) for sides in linears)
    if experts := shape.experts:
        widest = max(widest, experts.active * (3 * experts.width + shape.width))
    return widest + 5 * shape.width
