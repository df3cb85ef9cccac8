"""The stages that quantize the embedding and the head."""

from dataclasses import replace

from gsqflow.config.recipe import Gptq, Hessian, Quant
from gsqflow.config.values import TypeOrBits
from gsqflow.planning.cost.workload import Cost, Workload
from gsqflow.planning.graph.result_files import PACKED, STATISTICS
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import Stage
from gsqflow.portions import PROFILES


class HeadHessianSettings(Settings):
    hessian: Hessian


def _head_hessian_cost(load: Workload) -> Cost:
    tokens = load.settings["sequences"] * load.config.data.length
    return Cost(
        memory=load.whole_model_bytes(tokens),
        host_memory=2 * load.sizes.table_weights,
        operations=load.model_operations * tokens,
        traffic=load.model_traffic(tokens),
        result_bytes=4 * load.shape.width**2,
    )


HEAD_HESSIAN = Stage(
    name="head_hessian",
    version=1,
    settings=HeadHessianSettings,
    inputs=("tokens",),
    folders="head_hessian",
    cost=_head_hessian_cost,
    files=(STATISTICS,),
)


class TableSettings(Settings):
    choice: TypeOrBits | None  # None: the one that `target_size` chose
    tied: bool
    quant: Quant  # for the groups and scales of a table that is given bits
    gptq: Gptq


def _table_cost(load: Workload) -> Cost:
    weights, width = load.shape.vocabulary * load.shape.width, load.shape.width
    packing = 4 * weights  # on the host
    return Cost(
        memory=20 * width**2
        + 28 * min(weights, PROFILES[load.device].table_weights)
        + packing * (not load.on_gpu),
        host_memory=packing,
        operations=weights * (load.slowness.float32 * width + load.slowness.fitting),
        traffic=2 * weights,
        result_bytes=weights * 9 // 8,
    )


EMBEDDING = Stage(
    name="embedding",
    version=1,
    settings=TableSettings,
    inputs=(),
    folders="embedding",
    cost=_table_cost,
    files=(PACKED,),
)
HEAD = replace(EMBEDDING, name="head", inputs=("hessian",), folders="head")
