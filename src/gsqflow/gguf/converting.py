"""Run llama.cpp's converter under our transformers: converting.py TRUST SCRIPT ARGUMENTS...

It reads config.json through `AutoConfig`, and expects the keys as they were first published. From
transformers 5 on, some of those are gone by then, and a fine-tune is saved without them.
For some families it also runs the model's own code unasked, which needs a TRUST of `True` here.
"""

import runpy
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import AutoConfig, AutoTokenizer

from gsqflow.models.shape import read_model_config

MAMBA_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


def run_converter(script: Path, arguments: list[str], trust_remote_code: bool) -> None:
    load_config, load_tokenizer = AutoConfig.from_pretrained, AutoTokenizer.from_pretrained
    distrust = {} if trust_remote_code else {"trust_remote_code": False}

    def config_of(folder: str | Path, **options: Any) -> Any:
        config = load_config(folder, **options | distrust)
        stored = read_model_config(Path(folder))
        of_text = stored.get("text_config") or {}
        for section, values in ((config, stored), (config.get_text_config(), of_text)):
            for key, value in values.items():
                vars(section).setdefault(key, value)
        _restore_published_keys(config.get_text_config())
        return config

    def tokenizer_of(folder: str | Path, **options: Any) -> Any:
        return load_tokenizer(folder, **options | distrust)

    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))  # as Python does for a script
    with (
        patch.object(AutoConfig, "from_pretrained", config_of),
        patch.object(AutoTokenizer, "from_pretrained", tokenizer_of),
    ):
        runpy.run_path(str(script), run_name="__main__")


def _restore_published_keys(config: Any) -> None:
    """State again, under the keys that the converter reads, what transformers has resolved."""
    values, resolved = vars(config), config.to_dict()
    rope, kinds = resolved.get("rope_parameters") or {}, resolved.get("layer_types") or []
    for key in ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings"):
        if key in rope:
            values[key] = rope[key]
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
        for key in ("num_hidden_layers", "hybrid_override_pattern"):
            values[key] = getattr(config, key)
        values["norm_eps"] = config.layer_norm_epsilon
        if "E" not in config.hybrid_override_pattern:  # the converter takes this key for experts
            values.pop("num_experts_per_tok", None)
    elif family.startswith("gemma4"):
        own: dict[str, int] = next(iter((resolved.get("per_layer_config") or {}).values()), {})
        values["global_head_dim"] = own.get("head_dim", resolved["head_dim"])
        values["num_global_key_value_heads"] = own.get("num_key_value_heads")


if __name__ == "__main__":
    run_converter(Path(sys.argv[2]), sys.argv[3:], sys.argv[1] == "True")
