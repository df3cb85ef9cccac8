"""The stages of a layer's routed experts, which are split into shards."""

from dataclasses import replace

from gsqflow.config.recipe import Hessian
from gsqflow.pipeline.result_files import LOSSES, UNROUNDED, WEIGHTS
from gsqflow.pipeline.settings import LayerSettings
from gsqflow.pipeline.stage import LAYER_FOLDERS, ROUTED_TOKENS, Stage, on_all_gpus
from gsqflow.pipeline.stages.layers import GptqSettings, GumbelSettings, gptq_cost, gumbel_cost
from gsqflow.pipeline.workload import Cost, Workload


def _route_cost(load: Workload) -> Cost:
    return Cost(
        memory=2 * load.block_bytes + load.hidden_bytes,
        operations=2 * load.forward_operations * load.tokens,
        traffic=4 * load.stream_bytes,
    )


ROUTE = Stage(
    name="route",
    version=1,
    settings=LayerSettings,
    inputs=("activations", "gumbel"),
    folders=LAYER_FOLDERS,
    cost=_route_cost,
    output=ROUTED_TOKENS,
    on_experts=True,
)


class ExpertGptqSettings(GptqSettings):
    shard: int
    experts: tuple[int, int]  # the first, and the one after the last
    hessian: Hessian


def _expert_gptq_cost(load: Workload) -> Cost:
    solving = gptq_cost(load)
    return replace(
        solving,
        memory=solving.memory + 4 * load.hessian_entries + load.hidden_bytes,
        operations=solving.operations + 8 * load.forward_operations * load.tokens,
        traffic=2 * load.stream_bytes,
    )


EXPERT_GPTQ = Stage(
    name="expert_gptq",
    version=1,
    settings=ExpertGptqSettings,
    inputs=("routed", "gumbel"),
    folders=LAYER_FOLDERS,
    cost=_expert_gptq_cost,
    files=(WEIGHTS, UNROUNDED),
    on_experts=True,
)


class ExpertGumbelSettings(GumbelSettings):
    experts: tuple[int, int]


EXPERT_GUMBEL = Stage(
    name="expert_gumbel",
    version=1,
    settings=ExpertGumbelSettings,
    inputs=("gptq", "routed", "gumbel"),
    folders=LAYER_FOLDERS,
    cost=gumbel_cost,
    files=(WEIGHTS, LOSSES),
    launch=on_all_gpus,
    trains=True,
    initialized_by="gptq",
    on_experts=True,
)
