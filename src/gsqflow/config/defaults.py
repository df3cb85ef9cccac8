"""The defaults that go by more than one key. All others are those of the config's fields.

A layer takes its row of `BY_KIND`. `effort` goes over that, `recipe: paper` over both, and the
user's own keys over all. Any value here may be changed freely. Existing outputs keep their values,
and under other learning rates their finished results.
"""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from gsqflow.formats.widths import TERNARY, Width, nominal_bits

Values = dict[str, Any]  # as in a config file


class Kind(StrEnum):
    """What a layer's weights are stored as, as far as its defaults go."""

    GGUF_TYPES = "GGUF types"
    AFFINE = "codes with biases"
    BELOW_3_BITS = "below 3 bits"
    THREE_BITS = "3 bits"
    OTHER = "4 bits or more, or binary factors"


BY_KIND: dict[Kind, Values] = {
    Kind.GGUF_TYPES: {
        "hessian": {"sequential": True},
        "gptq": {"damping": 0.1, "shrinkage": 0.4},
        "gumbel": {"kappa": (2000, 4000)},
    },
    Kind.AFFINE: {
        "hessian": {"sequential": True},
        "gptq": {"damping": 0.1, "shrinkage": 0.4},
    },
    Kind.BELOW_3_BITS: {
        "hessian": {"sequential": True},
        "gptq": {"damping": 0.1},
    },
    Kind.THREE_BITS: {
        "hessian": {"sequential": True},
        "gptq": {"damping": 0.1, "shrinkage": 0.3},
    },
    Kind.OTHER: {},
}

EFFORTS: dict[str, Values] = {
    "draft": {
        "data": {"sequences": 16, "held_out": 2, "length": 256},
        "hessian": {"sequential": True},
        "gptq": {"row_tiles": 4},
        "probe": {"sequences": 4},
        "gumbel": {"steps": 0},
        "eval": {"windows": 4, "length": 256, "samples": False, "precision": "auto"},
    },
    "quick": {
        "data": {"sequences": 256, "held_out": 8, "length": 1024},
        "gumbel": {"steps": 100, "batch": 8},
    },
    "standard": {
        "data": {"sequences": 1024, "held_out": 16, "length": 2048},
        "gumbel": {"steps": 640, "batch": 16, "pool": 256, "state": "bfloat16"},
        "distill": {"steps": 300, "teacher": "cached"},
        "eval": {"length": 2048},
    },
    "best": {
        "data": {"sequences": 4096, "held_out": 32, "length": 4096},
        "hessian": {"sequences": 1024},
        "gumbel": {"steps": 640, "batch": 64, "pool": 512, "state": "bfloat16"},
        "distill": {"steps": 1000, "teacher": "cached"},
        "eval": {"windows": 64, "length": 4096},
        "activation_type": "int8",
    },
}
# What any `effort` also sets, for a model with a chat template.
CHAT_EFFORT: Values = {
    "data": {"source": "self_chat"},
    "eval": {"source": "self_chat", "replies": 32},
}
# A draft has no time for those replies. Of its own text it scores the held-out windows.
DRAFT: Values = {"eval": {"replies": 0}}
DRAFT_WITH_EXPERTS: Values = {"data": {"sequences": 64}}  # each of which meets few of the tokens
# Larger Hessians need more text, and beside larger matrices a further tile's loop costs little.
WIDE_DRAFT: Values = {"data": {"sequences": 24}, "gptq": {"row_tiles": 8}}
WIDE_FROM = 2048  # the width of the model
SELF_WRITTEN_DRAFT: Values = {"data": {"held_out": EFFORTS["draft"]["eval"]["windows"]}}

PAPER: Values = {
    "streams": 1,
    "phases": "staged",
    "hessian": {"sequences": 512, "sequential": False, "weighted": False},
    "gptq": {
        "damping": 0.01,
        "shrinkage": 0,
        "drift_correction": 0,
        "row_tiles": 1,
        "column_scales": False,
        "order": "column",
        "scale_search": "paper",
    },
    "gumbel": {
        "hessian_steps": 2000,
        "noise_batch": 8,
        "logits": "paper",
        "shifts": 2,
        "ternary": "mask_and_sign",
        "loss": "plain",
        "scale_steps": "absolute",
        "train_norms": False,
        "logit_rate": 1e-4,
        "kappa": (100, 500),
        "tau": (2, 0.05),
    },
}

TARGET_SIZE: Values = {"probe": {"bits": (2, 3, 4, 5, 6, 8)}}
LEAST_TABLE_BITS = {"embedding": 4, "per_layer_embedding": 4, "head": 6}  # in mlx, without a size
SHARD_WEIGHTS = 1 << 27  # the most in a shard of experts, which keeps its training near 12 GB

# Lion's learning rates for logits and relative scales, by bits and by the steps of the run that
# they were measured in. Higher ones ruin short runs.
Rates = Mapping[Width, Mapping[int, tuple[float, float]]]
UNIFORM_RATES: Rates = {
    1: {100: (2.5e-4, 4e-3), 640: (1e-4, 1e-3)},
    TERNARY: {100: (2.5e-4, 2e-3), 640: (1e-4, 1e-3)},
    2: {40: (1e-4, 2e-3), 100: (2e-4, 2e-3), 640: (1e-4, 1e-3)},
    3: {100: (7e-5, 1e-3), 640: (7e-5, 5e-4)},
    4: {40: (7e-5, 5e-4)},
}
GGUF_RATES: Rates = {
    2: {40: (3e-4, 2e-3), 640: (1e-4, 1e-3)},
    3: {40: (3e-4, 1e-3), 640: (7e-5, 5e-4)},
    4: {40: (1e-4, 5e-4), 640: (7e-5, 5e-4)},
}
ABSOLUTE_SCALE_RATE = 5e-5
FACTOR_RATES = 1e-3, 1e-2  # Adam's, for the latent signs and the scales of binary factors


def nearest_rates(table: Rates, bits: Width, steps: int) -> tuple[float, float]:
    """Return the rates of the measured run that is nearest in bits, and then in steps."""
    by_steps = table[min(table, key=lambda width: abs(nominal_bits(width) - nominal_bits(bits)))]
    return by_steps[min(by_steps, key=lambda measured: abs(math.log(max(1, steps) / measured)))]
