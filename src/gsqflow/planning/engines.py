"""What vLLM and SGLang refuse of an hf export, and the remedy for each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gsqflow.config.groups import FUSED, grouped
from gsqflow.config.recipe import Quant
from gsqflow.config.values import GROUP_SIZES
from gsqflow.export.declarations import HF, SGLANG_DENSE_HEADS, VLLM_DENSE_HEADS
from gsqflow.formats.widths import Width, stored_bits
from gsqflow.planning.graph.methods import method_of
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.resolve.budget import fixed_bits
from gsqflow.planning.resolve.table_choices import quantized_tables

MARLIN_BITS = {4, 8}  # the kernel that SGLang runs all packed weights on, and vLLM some
MARLIN_TILE = 64
GPU_COUNTS = (2, 4, 8)
# Tensor parallelism splits the other linears by their outputs.
SPLIT_BY_INPUT = ("o_proj", "out_proj", "down_proj", "c_proj", "dense", "dense_4h_to_h")
# The families that SGLang's code has no packed form of.
SGLANG_DENSE_MODELS = ("gpt_oss", "gpt_neox")


@dataclass(frozen=True)
class Matrix:
    """A packed matrix as an engine holds it, with linears that it fuses as one."""

    label: str
    outputs: int
    inputs: int
    group: int  # 0 for one scale a row
    bits: set[int]  # several while a target has yet to choose
    is_routed: bool = False

    def splits_over(self, gpus: int) -> bool:
        """Each GPU's part of a row must be whole groups, and whole 32-bit words of codes."""
        unit = self.group or 32 // math.gcd(32, *self.bits)
        return not self.label.endswith(SPLIT_BY_INPUT) or self.inputs % (gpus * unit) == 0

    @property
    def fits_marlin(self) -> bool:
        """Outputs are padded to whole tiles. One of the two sides needs an even number of them."""
        tiles = math.ceil(self.outputs / MARLIN_TILE) * (self.inputs // MARLIN_TILE)
        return self.inputs % MARLIN_TILE == 0 and tiles % 2 == 0


def vllm_refusals(plan: Plan) -> list[str]:
    """Return why vLLM can't load the export even on one GPU."""
    if HF.name not in plan.config.export:
        return []
    if not method_of(plan.config).stock_loaders_read_it:
        return ["vLLM and SGLang can't load this method's weights. Add `dense` to `export`."]
    refusals = [_unlike_parts(plan), _ungrouped_experts(plan)]
    if _has_packed_head(plan, VLLM_DENSE_HEADS):
        family = plan.spec.model.shape.text_family
        refusals.append(f"vLLM can't load {family}'s head once it is quantized. Set `head: bf16`.")
    return [*filter(None, refusals)]


def engine_limits(plan: Plan) -> list[str]:
    """Return what only matters to those who serve on several GPUs, or with SGLang."""
    if HF.name not in plan.config.export or not method_of(plan.config).stock_loaders_read_it:
        return []
    split = next(filter(None, (split_problem(plan, gpus) for gpus in GPU_COUNTS)), None)
    sglang = [_sglang_bits(plan), _sglang_shapes(plan)]
    if (family := plan.spec.model.shape.text_family) in SGLANG_DENSE_MODELS:
        sglang = [f"SGLang can't load a packed {family} model. Add `dense` to `export` for it."]
    elif _has_packed_head(plan, SGLANG_DENSE_HEADS):
        sglang.append(
            f"SGLang skips {family}'s quantized head without an error. Serve it with vLLM, or set "
            "`head: bf16`."
        )
    return [*filter(None, (split, *sglang))]


def split_problem(plan: Plan, gpus: int) -> str | None:
    broken = [each for each in _matrices(plan) if not each.splits_over(gpus)]
    if not broken:
        return None
    remedies = ["Serve it on fewer GPUs, or with pipeline parallelism."]
    if all(each.is_routed for each in broken):
        remedies = ["Serve it on fewer GPUs, or with expert parallelism."]
    if sizes := [n for n in GROUP_SIZES if all(each.inputs % (gpus * n) == 0 for each in broken)]:
        remedies.append(f"Or set `quant: {{group_size: {sizes[-1]}}}`.")
    first = broken[0]
    return (
        f"vLLM and SGLang can't split this export over {gpus} GPUs, which would cut through the "
        f"{f'groups of {first.group}' if first.group else 'packed codes'} in the "
        f"{first.inputs:,} inputs of {first.label}. {' '.join(remedies)}"
    )


def _unlike_parts(plan: Plan) -> str | None:
    unlike = []
    for layer, choice in plan.choices.items():
        for names in grouped(plan.spec.model.shape.linears(layer)).values():
            schemes = [choice.linears.get(name) for name in names]
            # A target gives all parts the same bits.
            bits = {stored_bits(each.bits) for each in schemes if each and not _allocates(plan)}
            if len(bits) > 1 or len({each and each.group_within(0) for each in schemes}) > 1:
                unlike.append((layer, names, schemes))
    if not unlike:
        return None
    layer, names, schemes = unlike[0]
    parts = ", ".join(f"{name} is {_told(each)}" for name, each in zip(names, schemes, strict=True))
    return (
        "vLLM and SGLang can't load this export, since they run some linears as one matrix, whose "
        f"parts must be stored alike. In layer {layer}, {parts}. Give such parts the same bits and "
        f"group size, or `exclude` them all. Matrices like that: {len(unlike)}."
    )


def _told(scheme: Quant | None) -> str:
    if not scheme:
        return "unquantized"
    group = scheme.group_within(0)
    return f"{stored_bits(scheme.bits)}-bit {f'in groups of {group}' if group else 'by row'}"


def _ungrouped_experts(plan: Plan) -> str | None:
    """Of vLLM's kernels for experts, only Marlin takes them."""
    ungrouped = [each for each in _matrices(plan) if each.is_routed and not each.group]
    if all(
        each.bits <= MARLIN_BITS and each.outputs % (2 * MARLIN_TILE) == 0 for each in ungrouped
    ):
        return None
    return (
        "vLLM can't load routed experts with `group_size: row`, other than at 4 or 8 bits in a "
        f"model whose width is a multiple of {2 * MARLIN_TILE}. Give them a number as group_size."
    )


def _has_packed_head(plan: Plan, families: tuple[str, ...]) -> bool:
    shape = plan.spec.model.shape
    return shape.text_family in families and bool(quantized_tables(plan.config, shape))


def _sglang_bits(plan: Plan) -> str | None:
    others = sorted({bits for each in _matrices(plan) for bits in each.bits} - MARLIN_BITS)
    if not others:
        return None
    has, remedy = "has", "`quant: {bits: 4}`"
    if plan.config.target_bits or plan.config.target_size:
        has, remedy = "may have", "`probe: {bits: [4, 8]}`"
    return (
        f"SGLang loads only 4 and 8 bits, and this export {has} {', '.join(map(str, others))}. "
        f"Serve it with vLLM, or set {remedy}, and no other bits elsewhere."
    )


def _sglang_shapes(plan: Plan) -> str | None:
    unfit = [each for each in _matrices(plan) if not each.is_routed and not each.fits_marlin]
    if not unfit:
        return None
    names = (each.label.split()[-1].rpartition(".")[2] for each in unfit)
    linears = dict.fromkeys(part for name in names for part in FUSED.get(name, [name]))
    return (
        f"SGLang has no kernel for {unfit[0].label}, which is {unfit[0].outputs:,} by "
        f"{unfit[0].inputs:,}. Serve it with vLLM, or leave these unquantized: "
        f"{', '.join(linears)}."
    )


def _allocates(plan: Plan) -> bool:
    return "allocate" in plan.jobs


def _matrices(plan: Plan) -> Iterator[Matrix]:
    config, shape = plan.config, plan.spec.model.shape

    def stored(scheme: Quant, fixed: Width | None) -> tuple[int, set[int]]:
        is_open = _allocates(plan) and not fixed
        bits = config.probe.bits if is_open else [stored_bits(fixed or scheme.bits)]
        return scheme.group_within(0), set(bits)

    for layer, choice in plan.choices.items():
        sizes = shape.linears(layer)
        for group, names in grouped(choice.linears).items():
            storage = stored(choice.linears[names[0]], fixed_bits(config, layer, names))
            outputs, inputs = sum(sizes[name][0] for name in names), sizes[names[0]][1]
            yield Matrix(f"layer {layer}'s {group}", outputs, inputs, *storage)
        if choice.experts and shape.experts:
            storage = stored(choice.experts, fixed_bits(config, layer, [shape.experts.module]))
            label = f"layer {layer}'s experts' down_proj"
            yield Matrix(label, *shape.expert_linears["down_proj"], *storage, is_routed=True)
    for wanted in quantized_tables(config, shape).values():
        head = config.quant.stored_as(wanted) if wanted else config.quant
        assert head
        storage = stored(head, head.bits if wanted else None)
        yield Matrix("the head", shape.vocabulary, shape.width, *storage)
