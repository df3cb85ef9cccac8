"""The stages that take a layer's linears from their inputs to packed codes."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import model_validator

from gsqflow.config.recipe import Gptq, Gumbel, Hessian, Quant
from gsqflow.config.values import Bits
from gsqflow.formats.widths import NEAREST, TERNARY, Width
from gsqflow.planning.cost.training_cost import training_cost
from gsqflow.planning.cost.workload import GIB, Cost, Workload
from gsqflow.planning.graph.result_files import LOSSES, PACKED, STATISTICS, UNROUNDED, WEIGHTS
from gsqflow.planning.graph.settings import Calibration, LayerSettings, SchemeSettings, Settings
from gsqflow.planning.graph.stage import LAYER_FOLDERS, LAYER_INPUTS, Stage, never, on_all_gpus

WIDTH_SUFFIX = "_bit"


class SolvingSettings(SchemeSettings):
    gptq: Gptq
    init: Literal["gptq", "rtn", "random"] = "gptq"  # also under the scales of a file
    phase: str | None = None


class HessianSettings(SolvingSettings):
    """Only a sequential pass solves. The key of any other has no bits and no `gptq` settings."""

    hessian: Hessian
    calibration: Calibration


def _hessian_cost(load: Workload) -> Cost:
    sequential, width = "sequential" in load.settings, load.shape.width
    tokens, entries = load.settings["sequences"] * load.config.data.length, load.hessian_entries
    passing = load.pass_tokens() * (20 * load.widest + 24 * width)
    taking = (7 if sequential else 4) * load.held + 8 * entries + passing
    # A sequential pass goes a part of the way for each input. Any other also makes the targets.
    passes = 4 * tokens if sequential else tokens + load.tokens
    streams = 8 * tokens / load.tokens if sequential else 2 + tokens / load.tokens
    solving = load.solving_operations(load.held - load.largest) / 2 * sequential
    return Cost(
        memory=max(taking, 4 * load.held + 16 * entries),
        host_memory=8 * entries,
        operations=load.forward_operations * passes + load.statistics_operations(tokens) + solving,
        traffic=streams * load.stream_bytes + 2 * load.held,
        result_bytes=8 * entries + 4 * width * (width + load.widest) * sequential,
    )


HESSIAN = Stage(
    name="hessian",
    version=1,
    settings=HessianSettings,
    inputs=("activations", "earlier"),
    folders=LAYER_FOLDERS,
    cost=_hessian_cost,
    files=(STATISTICS,),
)


class GptqSettings(SolvingSettings):
    calibration: Calibration


def gptq_cost(load: Workload) -> Cost:
    return Cost(
        memory=load.solving_bytes,
        host_memory=max(4 * load.widest**2, 3 * load.quantized),
        operations=load.solving_operations(load.quantized),
        traffic=16 * load.hessian_entries + 2 * load.held,
        result_bytes=3 * load.quantized + load.sizes.scale_bytes(load.parts),
    )


GPTQ = Stage(
    name="gptq",
    version=1,
    settings=GptqSettings,
    inputs=("hessian",),
    folders=LAYER_FOLDERS,
    cost=gptq_cost,
    files=(WEIGHTS, UNROUNDED),
)


class GumbelSettings(LayerSettings):
    bits: Bits
    gumbel: Gumbel  # with the rates for `bits`
    other_widths: dict[str, Gumbel]  # the same for other bits that the layer may have
    phase: str | None = None
    solving: SolvingSettings
    explained: bool = False  # whether it also reports the losses that it starts among
    limit_outliers: bool = True  # of the Hessians, in the phase that trains on them
    calibration: Calibration

    @model_validator(mode="before")
    @classmethod
    def _gather_widths(cls, flat: dict[str, Any]) -> dict[str, Any]:
        widths = {key: value for key, value in flat.items() if key.endswith(WIDTH_SUFFIX)}
        return {key: flat[key] for key in flat if key not in widths} | {"other_widths": widths}

    def rates(self, bits: Width) -> tuple[float, float]:
        """Return those of the logits and of the scales."""
        gumbel = self.gumbel if bits == self.bits else self.other_widths[f"{bits}{WIDTH_SUFFIX}"]
        assert gumbel.logit_rate and gumbel.scale_rate
        return gumbel.logit_rate, gumbel.scale_rate


def _logits_per_weight(load: Workload, scheme: Quant) -> float:
    shifts = load.settings.get("shifts", 1)
    shifted = 2 if shifts == NEAREST else 1 + 2 * shifts
    if load.config.chooses_types or (load.job.allocation and not scheme.format):
        return max(4, shifted)  # the most of any choice
    if scheme.format and scheme.format.startswith("iq") and scheme.bits != 4:
        return 1.5  # a codebook's few for each vector, with the candidates themselves
    return {1: 2, 2: 4, TERNARY: 3}.get(scheme.bits, shifted)


def gumbel_cost(load: Workload) -> Cost:
    logits = int(sum(part.weights * _logits_per_weight(load, part.scheme) for part in load.parts))
    state = logits * (4 if load.settings.get("state") == "bfloat16" else 8)  # with their momenta
    is_plain = not load.on_gpu or load.config.cuda.kernels == "plain"
    # The plain path keeps a draw's derivatives, and several draws' gradients are summed.
    working = 4 * logits * (is_plain + ("noise_batch" in load.settings))
    result = load.quantized + load.sizes.scale_bytes(load.parts)
    heads = (4 if load.on_gpu else 8) * load.head_weights + GIB * load.on_gpu
    cost = training_cost(load, state, working, result, heads * bool(load.job.inputs("tables")))
    if load.job.inputs("tables"):
        tokens = load.settings["steps"] * load.settings["batch"] * load.config.data.length
        cost = replace(cost, operations=cost.operations + 6 * load.head_weights * tokens)
    hessian = load.job.reads["gptq"].reads.get("hessian")
    if load.job.shard is not None or (hessian and "sequential" not in hessian.settings):
        return cost
    # This job makes the targets.
    operations = cost.operations + load.forward_operations * load.tokens
    return replace(cost, operations=operations, traffic=cost.traffic + 2 * load.stream_bytes)


GUMBEL = Stage(
    name="gumbel",
    version=1,
    settings=GumbelSettings,
    inputs=("hessian", "gptq", "activations", "earlier", "tables"),
    folders=LAYER_FOLDERS,
    cost=gumbel_cost,
    files=(WEIGHTS, LOSSES),
    launch=on_all_gpus,
    trains=True,
    initialized_by="gptq",
    to_save_memory="A lower `data.length` or more `gpus` would help.",
)


class PackSettings(Settings):
    bits: Bits | None = None  # the layer's own, where `stored` may be its experts'
    names_types: bool = False  # whether its metrics do, in place of bits and groups
    stored: SchemeSettings


def _pack_cost(load: Workload) -> Cost:
    assert load.job.layer is not None
    sizes, parts = load.sizes, load.sizes.whole_layer(load.job.layer)
    largest = max(Workload(job, sizes, load.machine).quantized for job in load.job.reads.values())
    return Cost(
        memory=3 * largest + 8 * load.largest,
        traffic=2 * sum(part.weights for part in parts),
        result_bytes=sizes.packed_bytes(parts),
    )


PACK = Stage(
    name="pack",
    version=1,
    settings=PackSettings,
    inputs=("linears", "shards"),
    folders=LAYER_FOLDERS,
    cost=_pack_cost,
    files=(PACKED,),
    drops=HESSIAN.name,
    uses_gpu=never,
)


class PropagateSettings(LayerSettings):
    streams: int = 2


def _propagate_cost(load: Workload) -> Cost:
    # Behind routed experts, no earlier job has made the original's outputs.
    streams, experts = 2 if load.routed_bytes else 1, load.kept_experts_bytes
    held = load.round_bytes(3 * load.tokens) if load.routed_bytes else 0
    rounds = -(-12 * load.tokens * load.shape.width // load.portions.round)
    again = (rounds - 1) * (load.routed_bytes - experts) * load.on_gpu
    return Cost(
        memory=8 * load.held + load.pass_bytes() + experts + held,
        operations=streams * load.forward_operations * load.tokens,
        traffic=streams * (2 * load.stream_bytes + load.routed_bytes + again) + 3 * load.held,
    )


PROPAGATE = Stage(
    name="propagate",
    version=1,
    settings=PropagateSettings,
    inputs=("activations", "pack"),
    folders=LAYER_FOLDERS,
    cost=_propagate_cost,
    output=LAYER_INPUTS,
)
