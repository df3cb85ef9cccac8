"""Which channels each stored tensor reads and writes, going by its key.

Keys serve better than transformers' modules, which leave out the blocks for multi-token prediction.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal

from gsqflow.models.block_model import BlockModel
from gsqflow.models.rewrite.families import Family, Width

# "hidden" is the residual stream, and "normed" a norm's output. The other widths are those inside
# an MLP.
Kind = Width | Literal["normed", "final"]


@dataclass(frozen=True)
class Space:
    """Channels that some tensors write and others read."""

    kind: Kind
    owner: str = ""  # the module, as keys spell it
    expert: int | None = None  # within a stack

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.owner}/{self.expert}"

    @property
    def width(self) -> str:
        """The one that grows these channels."""
        return "hidden" if self.kind in ("normed", "final") else self.kind

    def of_expert(self, expert: int | None) -> "Space":
        return replace(self, expert=expert) if self.kind == "experts" else self


@dataclass(frozen=True)
class Role:
    """A matrix, a stack of matrices, a bias, or a norm's gain."""

    writes: Space | None = None
    reads: Space | None = None
    # For each equal part of the rows, the power of a channel's factor that multiplies it.
    powers: tuple[float, ...] = (1.0,)
    is_gain: bool = False


RESIDUAL, FINAL = Space("hidden"), Space("final")
MULTI_TOKEN_BLOCKS = r"(?:model\.)?mtp\.layers\."
_ATTENTION_READER = re.compile(
    r"(self_attn|mixer)\.(q_proj|k_proj|v_proj|q_a_proj|kv_a_proj_with_mqa)"
    r"|(linear_attn|mamba|mixer)\.in_proj\w*"
)
_MLP_READER = re.compile(
    r"(mlp|mixer|block_sparse_moe)\.(gate|router|router\.layer|shared_expert_gate|fc1_latent_proj)"
)
_WRITER = re.compile(r"\w+\.(o_proj|out_proj|fc2_latent_proj)")
_NORM = re.compile(r"norm|\w+_layernorm")
_DOWN = ("down_proj", "output_linear")
_GATE, _UP, _GATE_UP = ("gate_proj",), ("up_proj",), ("gate_up_proj", "input_linear")
# gpt-oss's stacks, whose keys end in `_bias`, `_blocks` or `_scales`, if in anything.
KEPT_EXPERTS = re.compile(r".*\.experts\.(?P<stack>gate_up|down)_proj(?P<part>_[a-z]+)?")


def find_roles(model: BlockModel, family: Family) -> dict[str, Role]:
    """Return the role of each tensor that has one. Any other stays as it is."""
    blocks = re.escape(re.split(r"(?<=\.)0\.", model.block_keys(0)[0])[0])
    in_block = re.compile(rf"((?:{blocks}|{MULTI_TOKEN_BLOCKS})\d+\.)(.*?)(\.weight|\.bias)?")
    has_latent = bool(getattr(model.config, "moe_latent_size", None))
    roles = {}
    for key in model.checkpoint.keys:
        if not (match := in_block.fullmatch(key)) or is_kept(key, family):
            continue
        block, module, suffix = match.groups()
        if role := _role_in_block(block, module, family, has_latent):
            roles[key] = replace(role, reads=None) if suffix == ".bias" else role
    return roles


def end_roles(model: BlockModel) -> dict[str, Role]:
    """Return the roles of the tables and the final norm, which only a wider stream changes.

    The embedding is treated like the head, so that the two can stay tied.
    """
    tables = {model.table_key(name) for name in model.table_names}
    gains = (key for key in model.end_keys() if model.checkpoint.shape(key) == [model.width])
    roles = dict.fromkeys(tables, Role(reads=FINAL))
    return roles | dict.fromkeys(gains, Role(FINAL, is_gain=True))


def is_kept(key: str, family: Family) -> bool:
    return family.keeps_experts and bool(KEPT_EXPERTS.fullmatch(key))


def _role_in_block(block: str, module: str, family: Family, has_latent: bool) -> Role | None:
    def normed(norm: str) -> Space:
        return Space("normed", block + norm)

    owner, _, name = module.rpartition(".")
    if module in (family.attention_norm, family.mlp_norm, family.experts_norm):
        return Role(normed(module), is_gain=True)
    if _NORM.fullmatch(module):  # Gemma's, between a linear and the stream
        return Role(RESIDUAL, is_gain=True)
    if _ATTENTION_READER.fullmatch(module):
        return Role(reads=normed(family.attention_norm))
    if _WRITER.fullmatch(module):
        return Role(RESIDUAL)
    if _MLP_READER.fullmatch(module):
        return Role(reads=normed(family.mlp_norm))
    if name not in (*_GATE, *_UP, *_GATE_UP, *_DOWN):
        return None

    inner = Space(_mlp_kind(owner), block + owner)
    is_routed = inner.kind == "experts"
    is_latent = is_routed and has_latent  # then other linears lie between them and the stream
    if name in _DOWN:
        return Role(None if is_latent else RESIDUAL, inner)
    norm = (is_routed and family.experts_norm) or family.mlp_norm
    up = 1 / family.up_degree
    powers = (0.0,) if name in _GATE else (up,) if name in _UP else (0.0, up)
    return Role(inner, None if is_latent else normed(norm), powers)


def _mlp_kind(owner: str) -> Width:
    if "shared_expert" in owner:
        return "shared_experts"
    return "experts" if "experts" in owner or owner == "block_sparse_moe" else "mlp"
