"""The stages that choose bits or types, for `target_bits` and `target_size`."""

from pydantic import BaseModel

from gsqflow.config import allocation_file
from gsqflow.config.groups import grouped
from gsqflow.config.recipe import Gptq, Hessian, Quant
from gsqflow.config.values import Bits, TypeOrBits
from gsqflow.planning.cost.workload import Cost, Workload
from gsqflow.planning.graph.result_files import COSTS
from gsqflow.planning.graph.settings import Calibration, GgufSettings, SchemeSettings, Settings
from gsqflow.planning.graph.stage import LAYER_FOLDERS, Stage, never

COSTS_FORMAT = 1


class ProbeSettings(SchemeSettings):
    candidates: list[int]
    windows: int
    fixed: Bits | None  # the bits that an override sets for the whole layer
    hessian: Hessian
    gptq: Gptq
    calibration: Calibration


def _probe_cost(load: Workload) -> Cost:
    assert load.job.layer is not None
    values, groups = load.settings, grouped(load.sizes.choices[load.job.layer].linears)
    trials = 1 + len(groups) * len(values["candidates"])
    tokens = (values["sequences"] + trials * values["windows"]) * load.config.data.length
    solving = load.solving_bytes + 8 * load.hessian_entries + 12 * load.quantized
    return Cost(
        memory=max(solving, load.table_bytes) + 4 * load.shape.width * tokens,
        host_memory=2 * load.sizes.table_weights,
        operations=len(values["candidates"]) * load.solving_operations()
        + load.model_operations * tokens,
        traffic=2 * load.sizes.base_model_bytes,
    )


PROBE = Stage(
    name="probe",
    version=1,
    settings=ProbeSettings,
    inputs=("tokens",),
    folders=LAYER_FOLDERS,
    cost=_probe_cost,
)


class MeasureSettings(Settings):
    widths: list[int]  # none where GGUF's types are measured
    tied: bool
    quant: Quant
    hessian: Hessian
    gptq: Gptq
    calibration: Calibration


def _measure_cost(load: Workload) -> Cost:
    tokens, shape = load.settings["sequences"] * load.config.data.length, load.shape
    inputs = shape.layers * tokens * shape.width * shape.bytes_per_weight
    solving = 4 * load.held + 8 * load.hessian_entries + 20 * load.widest**2
    backward = 6 * load.held + 6 * load.hessian_entries + 3 * load.pass_bytes()
    statistics = load.statistics_operations(tokens) + load.solving_operations(0)
    return Cost(
        memory=max(solving, backward, load.table_bytes) + 8 * tokens * shape.width,
        host_memory=2 * load.sizes.table_weights,
        operations=6 * load.model_operations * tokens + 2 * shape.layers * statistics,
        traffic=2 * load.sizes.base_model_bytes + 2 * inputs,
        cache_bytes=inputs,
    )


MEASURE = Stage(
    name="measure",
    version=1,
    settings=MeasureSettings,
    inputs=("tokens",),
    folders="measure",
    cost=_measure_cost,
    files=(COSTS,),
    to_save_memory="Lower `probe.sequences` or `data.length`.",
)


class SizeTarget(BaseModel):
    size: int
    layers: list[SchemeSettings]
    fixed_layers: list[int]  # whose bits an override sets
    tables: dict[str, TypeOrBits | None]
    tied: bool
    quant: Quant  # of the tables
    gguf: GgufSettings | None  # without it, the size is that of the hf export
    extras: str | None  # the digest of files that the header quotes, if we write it


class AllocateSettings(Settings):
    target_bits: float | None = None
    expert_bits: dict[int, Bits] = {}  # by layer
    size: SizeTarget | None = None


ALLOCATE = Stage(
    name="allocate",
    version=1,
    settings=AllocateSettings,
    inputs=("probes", "measure", "match"),
    folders="allocate",
    cost=lambda _: Cost(),
    files=(allocation_file.NAME,),
    published=(allocation_file.NAME,),
    uses_gpu=never,
)
