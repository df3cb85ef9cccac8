"""The stages that take a layer's linears from their inputs to packed codes."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import model_validator

from gsqflow.config.recipe import Gptq, Gumbel, Hessian
from gsqflow.config.values import Bits
from gsqflow.formats.widths import Width
from gsqflow.pipeline.result_files import LOSSES, PACKED, STATISTICS, UNROUNDED, WEIGHTS
from gsqflow.pipeline.settings import Calibration, LayerSettings, SchemeSettings, Settings
from gsqflow.pipeline.stage import LAYER_FOLDERS, LAYER_INPUTS, Stage, never, on_all_gpus
from gsqflow.pipeline.workload import GIB, Cost, Workload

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
    weights = load.solving_bytes if sequential else load.block_bytes
    return Cost(
        memory=weights + 16 * load.hessian_entries + load.hidden_bytes,
        operations=4 * load.forward_operations * load.tokens + load.solving_operations * sequential,
        traffic=3 * load.stream_bytes * (3 if sequential else 1),
        result_bytes=8 * load.hessian_entries + 4 * width * (width + load.widest) * sequential,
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
        operations=load.solving_operations,
        traffic=8 * load.hessian_entries,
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


def gumbel_cost(load: Workload) -> Cost:
    # A fifth candidate, and the sums of several draws' gradients.
    further = 12 * (load.settings.get("shifts") == 2) + 20 * ("noise_batch" in load.settings)
    cost = load.training(84 + further, load.quantized + load.sizes.scale_bytes(load.parts))
    if not load.job.inputs("tables"):
        return cost
    tokens = load.settings["steps"] * load.settings["batch"] * load.config.data.length
    return replace(
        cost,
        memory=cost.memory + 2 * load.table_bytes + GIB,
        operations=cost.operations + 6 * load.sizes.table_weights * tokens,
    )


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
)


class PackSettings(Settings):
    bits: Bits | None = None  # the layer's own, where `stored` may be its experts'
    names_types: bool = False  # whether its metrics do, in place of bits and groups
    stored: SchemeSettings


def _pack_cost(load: Workload) -> Cost:
    assert load.job.layer is not None
    sizes, parts = load.sizes, load.sizes.whole_layer(load.job.layer)
    largest = max(Workload(job, sizes).quantized for job in load.job.reads.values())
    return Cost(
        memory=load.block_bytes + 4 * largest,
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
    uses_gpu=never,
)


class PropagateSettings(LayerSettings):
    streams: int = 2


def _propagate_cost(load: Workload) -> Cost:
    routed = load.sizes.routed_weights(load.job.layer or 0)  # from disk once, then from the cache
    return Cost(
        memory=2 * load.block_bytes + load.hidden_bytes,
        operations=4 * load.forward_operations * load.tokens,
        traffic=4 * load.stream_bytes + routed * (8 + load.tokens / 1e6),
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
