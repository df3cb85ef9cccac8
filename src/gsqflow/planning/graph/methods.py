"""The methods that `quant.method` can name."""

from dataclasses import replace

from gsqflow.config.recipe import LITTLEBIT
from gsqflow.config.schema import Config
from gsqflow.config.schemes import Patterns, Schemes
from gsqflow.planning.graph.experts import EXPERT_GUMBEL, expert_jobs
from gsqflow.planning.graph.factors import FACTOR_TRAIN, factor_jobs
from gsqflow.planning.graph.gsq import GUMBEL, linear_jobs
from gsqflow.planning.graph.job import Job, numbered
from gsqflow.planning.graph.layers import PACK, LayerJobs, Method, PackSettings
from gsqflow.planning.graph.settings import SchemeSettings


def _gsq_jobs(place: LayerJobs) -> list[Job]:
    jobs = linear_jobs(place) if place.choice.linears else []
    reads = {"linears": jobs[-1]} if jobs else {}
    stored = SchemeSettings(layer=place.layer, quant=place.recipe.quant, patterns=place.patterns())
    schemes = replace(Schemes.of_layer(place.config, place.layer), quant=place.recipe.quant)
    experts = place.shape.experts_of(place.layer)
    if experts and (scheme := schemes.of(experts.module)):
        if not jobs:
            stored = SchemeSettings(layer=place.layer, quant=scheme, patterns=Patterns())
        jobs += expert_jobs(place, scheme, reads.get("linears"))
        shards = (job for job in jobs if job.declaration is EXPERT_GUMBEL)
        reads |= numbered("shards", dict(enumerate(shards)))
    packing = PackSettings(bits=place.recipe.quant.bits, stored=stored)
    return [*jobs, place.job(PACK, packing, reads, needs_bits=True)]


METHODS = {
    "gsq": Method(
        credit="Gumbel-Softmax Quantization (arXiv 2604.18556)", jobs=_gsq_jobs, training=GUMBEL
    ),
    LITTLEBIT: Method(
        credit="binary low-rank factors (LittleBit, arXiv 2506.13771)",
        jobs=factor_jobs,
        training=FACTOR_TRAIN,
        stock_loaders_read_it=False,
    ),
}


def method_of(config: Config) -> Method:
    return METHODS[config.quant.method]
