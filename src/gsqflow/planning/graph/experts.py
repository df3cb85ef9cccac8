"""The stages of a layer's routed experts, which are split into shards."""

from dataclasses import replace

from gsqflow.config.recipe import Hessian
from gsqflow.planning.cost.workload import Cost, Workload
from gsqflow.planning.graph.layers import GptqSettings, GumbelSettings, gptq_cost, gumbel_cost
from gsqflow.planning.graph.result_files import LOSSES, UNROUNDED, WEIGHTS
from gsqflow.planning.graph.settings import LayerSettings
from gsqflow.planning.graph.stage import LAYER_FOLDERS, ROUTED_TOKENS, Stage, on_all_gpus


def _route_cost(load: Workload) -> Cost:
    linears = load.sizes.linear_weights(load.job.layer or 0)
    routed = load.slowness.block * 2 * (load.per_token - linears)
    return Cost(
        memory=8 * linears + 2 * load.pass_bytes(),
        operations=2 * (load.forward_operations - routed) * load.tokens,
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
    tokens, experts = load.settings["sequences"] * load.config.data.length, len(load.job.experts)
    pairs = tokens * load.per_token * experts // load.quantized
    taking = 2 * load.forward_operations * tokens + load.statistics_operations(pairs) / experts
    solving = gptq_cost(load)
    return replace(
        solving,
        memory=12 * load.quantized + 14 * load.hessian_entries + 2 * load.pass_bytes(),
        operations=solving.operations + taking,
        traffic=2 * load.met_share * load.stream_bytes * tokens / load.tokens + 2 * load.held,
    )


EXPERT_GPTQ = Stage(
    name="expert_gptq",
    version=1,
    settings=ExpertGptqSettings,
    inputs=("routed", "gumbel"),
    folders=LAYER_FOLDERS,
    cost=_expert_gptq_cost,
    files=(WEIGHTS, UNROUNDED),
    to_save_memory="Raise `experts.shards`.",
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
    to_save_memory="Raise `experts.shards`.",
    on_experts=True,
)
