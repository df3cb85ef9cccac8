"""Which widths of a model can be padded, and its config.json afterwards. Free of torch."""

import math
from collections.abc import Collection
from copy import deepcopy

from gsqflow.models.projection import Values, project_experts, project_linears
from gsqflow.models.reasoning import reasoning_in
from gsqflow.models.rewrite.families import FAMILIES, Width, family_name, family_of
from gsqflow.models.shape import planning_values
from gsqflow.models.sources.model_files import NAMED_WEIGHTS

BLOCK = 256  # the weights of a row that K-quants and i-quants store together
PADDED_KEY = "gsqflow_rewritten"  # lists the padded widths, in a rewritten config.json
MULTI_TOKEN_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
DOWN_PROJECTIONS: dict[Width, tuple[str, ...]] = {
    "mlp": ("mlp.down_proj", "mixer.down_proj"),
    "shared_experts": ("mlp.shared_expert.down_proj", "mixer.shared_experts.down_proj"),
}


def can_rewrite(config: Values) -> bool:
    return family_name(config) in FAMILIES


def odd_widths(config: Values) -> dict[Width, tuple[int, int]]:
    """Return each width that can be padded to whole blocks, as it is and as it would be."""
    if not can_rewrite(config):
        return {}
    values, odd = planning_values(config), {}
    for name, key in family_of(config).width_keys.items():
        if _has(config, name) and values.get(key, 0) % BLOCK:
            odd[name] = values[key], BLOCK * math.ceil(values[key] / BLOCK)
    if "hidden" in odd and not _can_widen(config, odd["hidden"][1]):
        del odd["hidden"]
    return odd


def rewritten_config(config: Values, widths: Collection[Width]) -> Values:
    """Return config.json of the model with these of its `odd_widths` padded."""
    family, odd, values = family_of(config), odd_widths(config), planning_values(config)
    rewritten = deepcopy(config)
    rewritten.pop(NAMED_WEIGHTS, None)  # the weights are written under the usual names
    text = rewritten.get("text_config") or rewritten
    for section in (rewritten, text):
        if (section.get("quantization_config") or {}).get("quant_method") != "mxfp4":
            section.pop("quantization_config", None)  # the weights are written dense
    text |= {family.width_keys[name]: odd[name][1] for name in widths}
    if "hidden" in widths:
        (width, padded), heads = odd["hidden"], values["num_attention_heads"]
        text["head_dim"] = values.get("head_dim") or width // heads
        if family.keeps_experts:  # so the stream can't grow, and its mean square falls
            text["rms_norm_eps"] = values.get("rms_norm_eps", 1e-5) * width / padded
        if family_name(config) == "llama" and padded % heads:
            text |= _as_mistral(values)
    return rewritten


def _has(config: Values, width: Width) -> bool:
    """Return whether any layer has such a part. config.json may state widths that go unused."""
    family, values = family_name(config), planning_values(config)
    experts = project_experts(values, family)
    if width not in DOWN_PROJECTIONS:
        return width == "hidden" or experts is not None
    sparse = experts.layers if experts else []
    blocks = (
        project_linears(values, family, layer, layer in sparse)
        for layer in range(values["num_hidden_layers"])
    )
    return any(name in linears for linears in blocks for name in DOWN_PROJECTIONS[width])


def _can_widen(config: Values, padded: int) -> bool:
    """Return whether the residual stream can be padded.

    Projectors, multi-token blocks and latent thoughts write to the stream too, and the proof
    wouldn't see what became of them.
    """
    values = planning_values(config)
    if "text_config" in config or any(map(values.get, MULTI_TOKEN_KEYS)) or reasoning_in(config):
        return False
    if padded % values["num_attention_heads"] == 0:
        return True
    # transformers' classes for these two insist on a multiple of the heads.
    if family_name(config) == "llama":
        return not (values.get("attention_bias") or values.get("mlp_bias"))
    return family_name(config) != "gemma3"


def _as_mistral(values: Values) -> Values:
    """Return what makes a Llama without biases a Mistral, which is the same but for defaults."""
    return {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "sliding_window": None,
        "num_key_value_heads": values.get("num_key_value_heads") or values["num_attention_heads"],
        "max_position_embeddings": values.get("max_position_embeddings", 2048),
    }
