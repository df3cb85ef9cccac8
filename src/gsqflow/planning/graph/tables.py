"""The stages that quantize the embedding, the head and any embedding by layer."""

from collections.abc import Mapping
from dataclasses import replace

from gsqflow.config import schema
from gsqflow.config.defaults import Kind
from gsqflow.config.recipe import Gptq, Quant
from gsqflow.config.values import TypeOrBits
from gsqflow.formats.table import TYPES
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.result_files import PACKED
from gsqflow.planning.graph.settings import Settings
from gsqflow.planning.graph.stage import Stage
from gsqflow.planning.resolve.spec import Spec
from gsqflow.planning.resolve.table_choices import quantized_tables


class TableSettings(Settings):
    choice: TypeOrBits | None  # None: the one that `target_size` chose
    tied: bool
    quant: Quant  # for the groups and scales of a table that is given bits
    gptq: Gptq


EMBEDDING = Stage(name="embedding", settings=TableSettings, files=(PACKED,))
HEAD = replace(EMBEDDING, name="head", inputs=("fisher",))
PER_LAYER = replace(EMBEDDING, name=schema.PER_LAYER)


def table_jobs(
    spec: Spec, tokens: Mapping[str, Job], fisher: Job, allocate: Job | None
) -> list[Job]:
    config, shape, jobs = spec.config, spec.model.shape, []
    for name, choice in quantized_tables(config, shape).items():
        recipe = config.usual_recipe(Kind.GGUF_TYPES) if choice in TYPES else config
        stage = PER_LAYER if name == schema.PER_LAYER else EMBEDDING
        reads, lineage = {}, spec.model.digest
        if name == schema.HEAD:
            stage, reads, lineage = HEAD, {"fisher": fisher}, fisher.key
        after = (tokens["evaluation"], *([allocate] if allocate and not choice else []))
        settings = TableSettings(
            choice=choice, tied=shape.tied, quant=config.quant.grouping, gptq=recipe.gptq
        )
        jobs.append(make_job(stage, settings, reads=reads, after=after, lineage=lineage))
    return jobs
