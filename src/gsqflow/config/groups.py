"""Which of a block's linears go together: in a phase of training, and in a serving engine."""

from collections import defaultdict
from collections.abc import Iterable

QK, VO, MLP = PHASES = ("qk", "vo", "mlp")
ATTENTION = "attention"  # the two phases that share their Hessians and their GPTQ
ATTENTION_MODULES = ("self_attn", "linear_attn", "attn", "attention", "self_attention")
QUERY_AND_KEY = ("q_proj", "k_proj", "q_a_proj", "q_b_proj")
EXPERTS_DOWN = "down_proj"
# vLLM runs each of these as one matrix, so its parts must share a scheme.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_INTO = {part: whole for whole, parts in FUSED.items() for part in parts}


def phase_of(linear: str) -> str:
    if linear.partition(".")[0] not in ATTENTION_MODULES:
        return MLP
    return QK if linear.rpartition(".")[2] in QUERY_AND_KEY else VO


def phases_of(linears: Iterable[str]) -> list[str]:
    """Return the phases that have a linear, in the order in which they run."""
    present = set(map(phase_of, linears))
    return [phase for phase in PHASES if phase in present]


def in_part(linear: str, part: str | None) -> bool:
    """Whether a linear belongs to a phase, to ATTENTION or, for None, to the block."""
    return part in (None, phase_of(linear)) or (part == ATTENTION and phase_of(linear) != MLP)


def group_of(module: str) -> str:
    """Return the name of the linears that get their bits together with this one."""
    parent, dot, name = module.rpartition(".")
    return parent + dot + _FUSED_INTO.get(name, name)


def down_of(experts: str) -> str:
    """Return the name under which routed experts' down projections may get a type of their own."""
    return f"{experts}.{EXPERTS_DOWN}"


def grouped(modules: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for module in modules:
        groups[group_of(module)].append(module)
    return dict(groups)
