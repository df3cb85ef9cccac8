"""Types by GGUF's tensor names, which `formats` and a `--tensor-type-file` give as patterns.

The rules are llama-quantize's. A pattern is lower-cased, and is searched for as a regular
expression in a whole name such as `blk.3.ffn_down.weight`. The first that matches wins.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from gsqflow.config.patterns import REGEX, normalized, searches
from gsqflow.config.values import Section
from gsqflow.formats.table import TYPES

# The tensors of the modules that the gguf library doesn't know, or knows under several names.
TENSORS = {
    "experts": ("ffn_gate_up_exps", "ffn_down_exps"),
    "mixer.experts": ("ffn_up_exps", "ffn_down_exps"),
    "mixer.out_proj": ("ssm_out",),
    "feed_forward.down_proj": ("ffn_down",),
    "self_attn.kv_b_proj": ("attn_k_b", "attn_v_b"),
    "shared_mlp.input_linear": ("ffn_gate", "ffn_up"),
    "shared_mlp.output_linear": ("ffn_down",),
}
EXPERTS_TENSORS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


def _checked(pattern: str) -> str:
    return normalized(REGEX + pattern.lower()).removeprefix(REGEX)


TensorPattern = Annotated[str, Field(min_length=1), AfterValidator(_checked)]


class Entry(NamedTuple):
    pattern: str
    type: str | None  # None leaves a tensor as it is


class NamedTypes(Section):
    """The patterns that bear on one layer, for jobs to try on modules that planning can't see."""

    entries: list[Entry]
    has_experts: bool  # whether the model has any

    def entry_of(self, layer: int, module: str) -> Entry | None:
        return widest_entry(self.entries, tensor_names(layer, module, self.has_experts))


def first_entry(entries: Sequence[Entry], name: str) -> Entry | None:
    return next((entry for entry in entries if searches(entry.pattern, name)), None)


def widest_entry(entries: Sequence[Entry], names: Iterable[str]) -> Entry | None:
    """Return the entry for tensors that must share a type: that of the largest type asked for."""
    matched = filter(None, (first_entry(entries, name) for name in names))
    return max(matched, key=lambda entry: _bits(entry.type), default=None)


def _bits(type_name: str | None) -> float:
    return TYPES[type_name].bits_per_weight if type_name in TYPES else 16


def tensor_names(layer: int, module: str, has_experts: bool) -> list[str]:
    """Return the tensors in which llama.cpp's converter puts a block's linear or its experts."""
    tensors = _tensors().get(module, EXPERTS_TENSORS if module.endswith(".experts") else ())
    suffix = "_shexp" if has_experts and module.startswith("shared_mlp.") else ""
    return [f"blk.{layer}.{tensor}{suffix}.weight" for tensor in tensors]


@cache
def entries_for(entries: tuple[Entry, ...], layer: int) -> list[Entry]:
    """Return those that could match in the layer, so that an edit leaves other layers' keys."""
    tensors = {*EXPERTS_TENSORS, *(name for names in _tensors().values() for name in names)}
    return matching(entries, (f"blk.{layer}.{tensor}.weight" for tensor in sorted(tensors)))


def matching(entries: Iterable[Entry], names: Iterable[str]) -> list[Entry]:
    """Return those that match any of the names. One search of all is quick for a long list too."""
    lines = "\n".join(names)
    return [entry for entry in entries if searches(f"(?m){entry.pattern}", lines)]


@cache
def _tensors() -> dict[str, tuple[str, ...]]:
    """Return the tensors of each module that any family has, by its name within a block."""
    from gguf import TENSOR_NAMES, TensorNameMap  # late, for it imports numpy

    tensors: dict[str, tuple[str, ...]] = {}
    for kind, sources in TensorNameMap.block_mappings_cfg.items():
        prefix, _, name = TENSOR_NAMES.get(kind, "").partition("{bid}.")
        if prefix == "blk." and "norm" not in name:
            for source in sources:
                tensors.setdefault(source.partition("{bid}.")[2], (name,))
    return tensors | TENSORS
