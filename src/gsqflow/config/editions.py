"""The defaults of each release. An output stays on the edition that it began with.

An edition never changes, and tests hold it to that. A better default goes into a new one, made
from the last with `replace`. The first edition's plain defaults are those of the config's fields,
and keys leave out only those, so any later default is part of the keys that it bears on.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gsqflow.formats.widths import TERNARY, Width

Values = Mapping[str, Any]  # as in a config file
# Bits -> steps -> logit rate and relative scale rate.
Rates = Mapping[Width, Mapping[int, tuple[float, float]]]


@dataclass(frozen=True)
class Edition:
    changes: Values  # to the fields' own defaults
    low_bit: Values  # what the default recipe changes further, in a layer below 3 bits
    three_bit: Values  # and in one of 3 bits, where an `effort` wins over it
    typed: Values | None  # what it changes in place of those, in a run in GGUF's types
    sized: Values  # what `target_size` changes
    paper: Values  # what `recipe: paper` changes
    efforts: Mapping[str, Values]  # what each `effort` changes
    chat_effort: Values  # what any of them changes further, for a model with a chat template
    gumbel_rates: Rates  # higher ones ruin short runs
    typed_rates: Rates | None  # in their place, in a run in GGUF's types
    absolute_scale_rate: float
    factor_rates: tuple[float, float]  # Adam's, for latent signs and for relative scales
    distill_rates: tuple[float, float]  # below 3 bits, and from there on
    offset_rate: float  # for the offsets of distilled codes, times the root of the steps
    most_distill_warmup: int
    shard_weights: int  # the most in a shard of experts
    refined_types: tuple[str, ...]  # `init.gguf` leaves a file's other tensors as they are
    # Whether `init.gguf` also refines the embedding and the head, and checks the whole result.
    refines_whole_file: bool
    explains_layers: bool  # whether a layer also reports its types, and its losses without GPTQ
    # Whether distillation trains minimums and rounds offsets, and `effort` distils GGUF files too.
    distills_every_format: bool
    validates_on_distill_text: bool  # whether a `distill.data.source` has held-out windows too
    # Whether windows start with a conversation, and scores go by answers and beside calibration.
    aligns_conversations: bool


FIRST = Edition(
    changes={},
    low_bit={},
    three_bit={},
    typed=None,
    sized={},
    paper={
        "streams": 1,
        "phases": "staged",
        "hessian": {"sequences": 512, "limit_outliers": False},
        "gptq": {
            "damping": 0.01,
            "drift_correction": 0,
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
    },
    efforts={
        "quick": {
            "data": {"sequences": 256, "held_out": 8, "length": 1024},
            "gumbel": {"steps": 100, "batch": 8},
            "keep_hessians": False,
        },
        "standard": {
            "data": {"sequences": 1024, "held_out": 16, "length": 2048},
            "gumbel": {"steps": 640, "batch": 16, "pool": 256, "state": "bfloat16"},
            "distill": {"steps": 300, "teacher": "cached"},
            "eval": {"length": 2048},
            "keep_hessians": False,
        },
        "best": {
            "data": {"sequences": 4096, "held_out": 32, "length": 4096},
            "gumbel": {"steps": 640, "batch": 64, "pool": 512, "state": "bfloat16"},
            "distill": {"steps": 1000, "teacher": "cached"},
            "eval": {"windows": 64, "length": 4096},
            "activation_type": "int8",
            "keep_hessians": False,
        },
    },
    chat_effort={},
    gumbel_rates={
        1: {100: (2.5e-4, 4e-3), 640: (1e-4, 1e-3)},
        TERNARY: {100: (2.5e-4, 2e-3), 640: (1e-4, 1e-3)},
        2: {40: (1e-4, 2e-3), 100: (2e-4, 2e-3), 640: (1e-4, 1e-3)},
        3: {100: (7e-5, 1e-3), 640: (7e-5, 5e-4)},
        4: {40: (7e-5, 5e-4)},
    },
    typed_rates=None,
    absolute_scale_rate=5e-5,
    factor_rates=(1e-3, 1e-2),
    distill_rates=(3e-3, 1e-3),
    offset_rate=0.25,
    most_distill_warmup=10,
    shard_weights=1 << 27,  # which keeps its training near 12 GB
    refined_types=("q2_k", "q3_k", "q4_0"),
    refines_whole_file=False,
    explains_layers=False,
    distills_every_format=False,
    validates_on_distill_text=False,
    aligns_conversations=False,
)
SECOND = replace(
    FIRST,
    low_bit={
        "hessian": {"sequential": True},
        "gptq": {"damping": 0.1},
        "gumbel": {"loss": "robust"},
    },
)
THIRD = replace(
    SECOND,
    changes={"cpu_precision": "auto"},
    typed={
        "hessian": {"sequential": True},
        "gptq": {"damping": 0.1, "shrinkage": 0.4, "scale_search": "fitted"},
        "gumbel": {"loss": "robust", "kappa": (2000, 4000)},
    },
    typed_rates={
        2: {40: (3e-4, 2e-3), 640: (1e-4, 1e-3)},
        3: {40: (3e-4, 1e-3), 640: (7e-5, 5e-4)},
        4: {40: (1e-4, 5e-4), 640: (7e-5, 5e-4)},
    },
    sized={"probe": {"bits": (2, 3, 4, 5, 6, 8)}},
    refined_types=(
        *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_xs", "iq4_nl"),
        *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"),
    ),
    refines_whole_file=True,
    explains_layers=True,
)
FOURTH = replace(
    THIRD,
    three_bit={
        "hessian": {"sequential": True, "sequences": 64},
        "gptq": {"damping": 0.1, "shrinkage": 0.3},
        "gumbel": {"steps": 10},
    },
)
FIFTH = replace(
    FOURTH,
    chat_effort={"data": {"source": "self_chat"}, "eval": {"source": "self_chat", "replies": 32}},
    distills_every_format=True,
    validates_on_distill_text=True,
    aligns_conversations=True,
)
EDITIONS = {1: FIRST, 2: SECOND, 3: THIRD, 4: FOURTH, 5: FIFTH}
FIRST_WITH_SIZES = 3
