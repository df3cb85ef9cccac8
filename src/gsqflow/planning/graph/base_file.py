"""The stages that get a converter's GGUF file of the model, and find the weights in it."""

from gsqflow.planning.cost.workload import Cost, Workload
from gsqflow.planning.graph.result_files import BASE_GGUF, PLACES
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import Stage, never


class ConvertSettings(Settings):
    model: list[str]  # digests, of its weights and of its other files
    converter: str  # the digest of its script
    name: str
    trust_remote_code: bool
    projector: bool  # whether to convert the vision tower too


def _convert_cost(load: Workload) -> Cost:
    size = 2 * load.sizes.model_weights
    largest = max(load.head_weights, load.sizes.routed_weights(load.sizes.largest_layer) // 3)
    return Cost(memory=14 * largest, traffic=2 * size, result_bytes=size)


CONVERT = Stage(
    name="convert",
    version=1,
    settings=ConvertSettings,
    inputs=(),
    folders="convert",
    cost=_convert_cost,
    files=(BASE_GGUF,),
    uses_gpu=never,
)


class MatchSettings(Settings):
    model: str
    base: list[str] = []  # the digests of its parts, unless a job makes it


def _match_cost(load: Workload) -> Cost:
    memory = 10 * load.sizes.block_weights(load.sizes.largest_layer)
    return Cost(memory=memory, traffic=2 * load.sizes.base_model_bytes)


MATCH = Stage(
    name="match",
    version=1,
    settings=MatchSettings,
    inputs=("convert",),
    folders="match",
    cost=_match_cost,
    files=(PLACES,),
    uses_gpu=never,
)
