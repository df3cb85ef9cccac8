"""The stages that choose the bits for `target_bits`."""

from gsqflow.config import allocation_file
from gsqflow.config.groups import grouped
from gsqflow.config.recipe import Gptq, Hessian
from gsqflow.config.values import Bits
from gsqflow.pipeline.settings import Calibration, SchemeSettings, Settings
from gsqflow.pipeline.stage import LAYER_FOLDERS, Stage, never
from gsqflow.pipeline.workload import Cost, Workload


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
    solving = load.solving_bytes + load.hidden_bytes + 12 * load.quantized
    return Cost(
        memory=solving + 2 * load.table_bytes + 4 * load.shape.width * tokens,
        operations=3 * (load.solving_operations + load.sizes.model_weights * tokens),
        traffic=4 * load.sizes.base_model_bytes,
    )


PROBE = Stage(
    name="probe",
    version=1,
    settings=ProbeSettings,
    inputs=("tokens",),
    folders=LAYER_FOLDERS,
    cost=_probe_cost,
)


class AllocateSettings(Settings):
    target_bits: float
    expert_bits: dict[int, Bits]  # by layer


ALLOCATE = Stage(
    name="allocate",
    version=1,
    settings=AllocateSettings,
    inputs=("probes",),
    folders="allocate",
    cost=lambda _: Cost(),
    files=(allocation_file.NAME,),
    published=(allocation_file.NAME,),
    uses_gpu=never,
)
