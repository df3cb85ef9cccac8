"""The stages of a layer's routed experts, which are split into shards."""

from functools import partial

from gsqflow.config.groups import down_of
from gsqflow.config.recipe import Hessian, Quant
from gsqflow.config.schemes import Patterns
from gsqflow.formats.table import TYPES
from gsqflow.planning.graph import gsq
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.layers import PACK, LayerJobs
from gsqflow.planning.graph.result_files import LOSSES, UNROUNDED, WEIGHTS
from gsqflow.planning.graph.settings import LayerSettings
from gsqflow.planning.graph.stage import LAYER_FOLDERS, ROUTED_TOKENS, Stage
from gsqflow.planning.resolve.choice import expert_shards

ROUTE = Stage(
    name="route",
    settings=LayerSettings,
    inputs=("activations", "gumbel"),
    job_names=LAYER_FOLDERS,
    output=ROUTED_TOKENS,
    on_experts=True,
)


class ExpertGptqSettings(gsq.GptqSettings):
    shard: int
    experts: tuple[int, int]  # the first, and the one after the last
    hessian: Hessian


EXPERT_GPTQ = Stage(
    name="expert_gptq",
    settings=ExpertGptqSettings,
    inputs=("routed", "gumbel", "fisher"),
    job_names=LAYER_FOLDERS,
    files=(WEIGHTS, UNROUNDED),
    consumer=PACK.name,
    on_experts=True,
)


class ExpertGumbelSettings(gsq.GumbelSettings):
    experts: tuple[int, int]


EXPERT_GUMBEL = Stage(
    name="expert_gumbel",
    settings=ExpertGumbelSettings,
    inputs=("gptq", "routed", "gumbel", "fisher"),
    job_names=LAYER_FOLDERS,
    files=(WEIGHTS, LOSSES),
    consumer=PACK.name,
    launch=gsq.on_all_gpus,
    trains=True,
    initialized_by="gptq",
    on_experts=True,
)


def expert_jobs(place: LayerJobs, scheme: Quant, linears: Job | None) -> list[Job]:
    """`linears` is the job that has trained the rest of the block, if any of that is quantized."""
    trained = {"gumbel": linears} if linears else {}
    inputs = {"activations": place.activations} | trained
    route = place.job(ROUTE, LayerSettings(layer=place.layer), inputs)
    # A shard reads `gumbel` only through its tokens, but is stale once that changes.
    reads, lineage = {"routed": route} | trained, linears.key if linears else place.lineage
    # `target_bits` settles the experts' bits while planning, and `target_size` in its job.
    waits = bool(place.config.target_size)
    down_type = _down_type(place)
    widths = {scheme.bits, *(TYPES[name].bits for name in down_type.values())}
    widths |= gsq.choosable_widths(place) if waits else set()
    hessian = place.recipe.hessian.for_job(place.calibration.sequences, sequential=False)
    solving = gsq.solving_settings(place, scheme, Patterns(formats={**down_type}), None)
    training = gsq.training_settings(place, None, solving, widths)
    jobs = [route]
    for shard, experts in enumerate(expert_shards(place.config, place.shape)):
        job, span = partial(place.job, part=shard, needs_bits=waits), (experts.start, experts.stop)
        first = ExpertGptqSettings(**dict(solving), shard=shard, experts=span, hessian=hessian)
        initial = job(EXPERT_GPTQ, first, reads | place.for_hessians, lineage=lineage)
        second = ExpertGumbelSettings(**dict(training), experts=span)
        jobs += [initial, job(EXPERT_GUMBEL, second, {"gptq": initial} | reads | place.for_loss)]
    return jobs


def _down_type(place: LayerJobs) -> dict[str, str]:
    """Return the entry of `formats` for the experts' down projections, if they have one."""
    assert place.shape.experts
    down = down_of(place.shape.experts.module)
    name = place.config.formats.get(place.layer, {}).get(down)
    return {down: name} if name else {}
