"""What a model's config.json says about its size."""

import json
import math
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gsqflow import limits
from gsqflow.errors import GsqflowError
from gsqflow.json_values import read_json_object
from gsqflow.models.projection import (
    LISTED,
    ExpertShape,
    Linears,
    Values,
    nemotron_mixers,
    project_experts,
    project_linears,
)
from gsqflow.models.reasoning import reasoning_in

# A job that runs a whole layer holds no more of its experts than this at once, or else one.
SLICE_WEIGHTS = 1 << 26
MLX_KEY = "quantization"  # in the config.json of a model that is quantized for MLX
# The families whose head isn't tied unless config.json says so.
UNTIED = {*LISTED, "mistral", "qwen2"} - {"gemma3", "gemma4", "gpt2"}
_LLAMA = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
# A multimodal checkpoint's `text_config` may leave out the defaults of its class.
DEFAULTS: dict[str, Values] = {
    "llama": _LLAMA | {"intermediate_size": 11008, "vocab_size": 32000},
    "mistral": _LLAMA | {"intermediate_size": 14336, "vocab_size": 32000, "num_key_value_heads": 8},
    "gemma3": _GEMMA | {"vocab_size": 262208},
    "gemma4": _GEMMA | {"vocab_size": 262144, "hidden_size_per_layer_input": 256},
    "nemotron_h": {"head_dim": 128, "n_groups": 8},
}
# Other names for the keys that planning reads.
SYNONYMS = {
    "gpt2": {
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_positions": "max_position_embeddings",
    },
    "nemotron_h": {"mamba_n_groups": "n_groups", "layer_types": "layers_block_type"},
}


class ModelShape(BaseModel):
    family: str
    text_family: str  # that of the language model within a multimodal one
    layers: int
    width: int
    vocabulary: int
    positions: int | None
    tied: bool
    bytes_per_weight: int
    kinds: list[Linears]  # each distinct block
    kind_by_layer: list[int]
    experts: ExpertShape | None
    latents: int = 0  # the thoughts with which it was trained to answer

    def linears(self, layer: int) -> Linears:
        return self.kinds[self.kind_by_layer[layer]]

    def experts_of(self, layer: int) -> ExpertShape | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    @property
    def per_layer_width(self) -> int:
        """That of Gemma 4's second embedding, which has a part for each layer. Otherwise 0."""
        return self.layers * self.linears(0).get("per_layer_input_gate", (0, 0))[0]

    @property
    def table_weights(self) -> int:
        return self.vocabulary * (self.width * (1 if self.tied else 2) + self.per_layer_width)

    @property
    def weights(self) -> int:
        """The number of weights in all matrices."""
        linears = (size for n in range(self.layers) for size in self.linears(n).values())
        experts = self.experts.count * len(self.experts.layers) if self.experts else 0
        return self.table_weights + sum(map(math.prod, linears)) + experts * self.expert_weights

    @property
    def expert_linears(self) -> Linears:
        """The linears of one routed expert."""
        return self.experts.linears(self.width) if self.experts else {}

    @property
    def expert_weights(self) -> int:
        return sum(map(math.prod, self.expert_linears.values()))


def read_model_config(folder: Path) -> Values:
    values = read_json_object(folder / "config.json")
    if "configuration_files" in values:
        raise GsqflowError(
            f"{folder / 'config.json'} has transformers choose among `configuration_files`. Put "
            "the one that you mean in its place."
        )
    return values


def write_model_config(folder: Path, values: Values) -> None:
    """Write config.json. Infinity stays as the source spells it, even beyond strict JSON."""
    (folder / "config.json").write_text(json.dumps(values, indent=2) + "\n", "utf-8")


def text_values(outer: Values) -> Values:
    """Return the language model's settings, wherever in config.json they stand."""
    return outer | (outer.get("text_config") or {})


def dtype_name(outer: Values) -> str:
    sections = text_values(outer), outer
    stated = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    return next(filter(None, stated), "bfloat16")


def multi_token_layers(outer: Values) -> int:
    """Return how many blocks for predicting further tokens config.json declares."""
    values = text_values(outer)
    return values.get("num_nextn_predict_layers") or values.get("mtp_num_hidden_layers") or 0


def read_shape(folder: Path) -> ModelShape:
    path, outer = folder / "config.json", read_model_config(folder)
    try:
        _check_quantization(folder, text_values(outer).get("quantization_config"))
        return shape_of(outer)
    except KeyError as error:
        raise GsqflowError(
            f"{path} has no {error}; this kind of model is not supported."
        ) from error
    except (ValueError, TypeError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise GsqflowError(f"{path} is not a valid model config: {error}") from error


def _text_family(outer: Values) -> str:
    return text_values(outer)["model_type"].removesuffix("_text")


def planning_values(outer: Values) -> Values:
    """Return the language model's settings under the usual names, with its class's defaults."""
    family = _text_family(outer)
    config = DEFAULTS.get(family, {}) | text_values(outer)
    config |= {name: config[key] for key, name in SYNONYMS.get(family, {}).items() if key in config}
    if family == "nemotron_h":
        config["num_hidden_layers"] = len(nemotron_mixers(config))
    return config


def shape_of(outer: Values) -> ModelShape:
    family, config = _text_family(outer), planning_values(outer)
    if not 0 < config["num_hidden_layers"] <= limits.LAYERS:
        raise ValueError(f"a model may have 1 to {limits.LAYERS:,} layers")
    experts = project_experts(config, family)
    if experts and experts.count > limits.EXPERTS:
        raise ValueError(f"a layer may have {limits.EXPERTS:,} experts at most")
    blocks = [
        project_linears(config, family, layer, experts is not None and layer in experts.layers)
        for layer in range(config["num_hidden_layers"])
    ]
    kinds = [block for layer, block in enumerate(blocks) if blocks.index(block) == layer]
    return ModelShape(
        family=outer["model_type"],
        text_family=family,
        layers=len(blocks),
        width=config["hidden_size"],
        vocabulary=config["vocab_size"],
        positions=config.get("max_position_embeddings"),
        tied=config.get("tie_word_embeddings", family not in UNTIED),
        bytes_per_weight=4 if dtype_name(outer) == "float32" else 2,
        kinds=kinds,
        kind_by_layer=[kinds.index(block) for block in blocks],
        experts=experts,
        latents=reasoning.latents if (reasoning := reasoning_in(outer)) else 0,
    )


def _check_quantization(folder: Path, quantization: dict[str, Any] | None) -> None:
    if not quantization or (method := quantization.get("quant_method")) in ("fp8", "mxfp4"):
        return
    if method != "compressed-tensors":
        problem = f"is already quantized, with {method or 'an unnamed method'}"
    elif quantization.get("transform_config") or not all(
        _is_readable(group.get("weights") or {}) for group in quantization["config_groups"].values()
    ):
        problem = "is already quantized, in a compressed-tensors scheme that can't be read"
    else:
        return
    raise GsqflowError(
        f"{folder} {problem}. Quantized sources must be FP8, gpt-oss's MXFP4, or integers of up "
        "to 4 bits in compressed-tensors without rotations or reordered groups. Start from the "
        "original model."
    )


def _is_readable(weights: Values) -> bool:
    if weights.get("type") == "float":
        return weights["num_bits"] == 8
    reordered = weights.get("actorder") in ("group", "dynamic", True)
    bits = (2, 3, 4) if weights.get("symmetric", True) else (4,)
    return not weights or (weights["num_bits"] in bits and not reordered)
