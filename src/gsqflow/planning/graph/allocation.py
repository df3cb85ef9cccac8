"""The stages that choose bits or types, for `target_bits` and `target_size`."""

from collections.abc import Mapping

from gsqflow.config import allocation_file
from gsqflow.config.groups import grouped
from gsqflow.config.recipe import Gptq, Hessian, Quant
from gsqflow.config.schema import PER_LAYER
from gsqflow.config.values import TypeOrBits
from gsqflow.export.declarations import exports_of
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.result_files import COSTS
from gsqflow.planning.graph.settings import Calibration, GgufSettings, SchemeSettings, Settings
from gsqflow.planning.graph.stage import Stage, never
from gsqflow.planning.graph.texts import calibration_of
from gsqflow.planning.resolve.budget import fixed_bits, layer_bits
from gsqflow.planning.resolve.choice import LayerChoice, patterns_of
from gsqflow.planning.resolve.gguf_plan import gguf_settings
from gsqflow.planning.resolve.spec import Spec
from gsqflow.planning.resolve.table_choices import quantized_tables

COSTS_FORMAT = 2  # in 1, the experts' costs include those of their down projections


class MeasureSettings(Settings):
    widths: list[int | str]  # none where GGUF's types are measured
    tied: bool
    per_layer: bool  # whether Gemma 4's embedding by layer is measured
    quant: Quant
    hessian: Hessian
    gptq: Gptq
    calibration: Calibration


MEASURE = Stage(
    name="measure",
    settings=MeasureSettings,
    inputs=("tokens", "fisher"),
    files=(COSTS,),
)


class AllocateSettings(Settings):
    target_bits: float | None
    size: int | None  # in its place
    layers: list[SchemeSettings]
    fixed_layers: list[int]  # whose bits an override sets
    tables: dict[str, TypeOrBits | None]
    tied: bool
    quant: Quant  # of the tables
    export: str  # whose size it is
    gguf: GgufSettings | None
    copies_head: bool  # whether the size must also hold llama.cpp's repacked copy of a tied head
    extras: str | None  # the digest of files that the header quotes, if we write it


ALLOCATE = Stage(
    name="allocate",
    settings=AllocateSettings,
    inputs=("measure", "convert", "match"),
    files=(allocation_file.NAME,),
    published=(allocation_file.NAME,),
    uses_gpu=never,
)


def allocation_jobs(
    spec: Spec,
    choices: Mapping[int, LayerChoice],
    tokens: Mapping[str, Job],
    fisher: Job,
    base: dict[str, Job],
) -> list[Job]:
    """Return the job that measures and the one that chooses, if a target leaves a choice."""
    config, shape, by_size = spec.config, spec.model.shape, bool(spec.config.target_size)
    groups = ((n, group) for n in choices for group in grouped(choices[n].linears).values())
    are_free = (fixed_bits(config, layer, group) is None for layer, group in groups)
    if not by_size and not (config.target_bits and any(are_free)):
        return []
    measure = _measure_job(spec, tokens, fisher)
    choosing = config.gguf.model_dump(include={"types", "keep_mxfp4"})
    gguf = GgufSettings(**gguf_settings(config, shape), **choosing)
    settings = AllocateSettings(
        target_bits=config.target_bits,
        size=config.target_bytes,
        layers=[
            SchemeSettings(layer=n, quant=config.recipe(n).quant, patterns=patterns_of(config, n))
            for n in choices
        ],
        fixed_layers=[layer for layer in choices if layer_bits(config, layer)],
        tables=quantized_tables(config, shape) if by_size else {},
        tied=shape.tied,
        quant=config.quant.grouping,
        export=exports_of(config.export)[0].name,
        gguf=gguf if config.chooses_types else None,
        copies_head=bool(config.fit) and shape.tied and config.chooses_types,
        extras=spec.model.extras_digest if by_size and not base else None,
    )
    reads = {"measure": measure} | (base if by_size else {})
    # Another base file has the choice made again, and the layers redone only if that differs.
    return [measure, make_job(ALLOCATE, settings, reads=reads, lineage=measure.key)]


def _measure_job(spec: Spec, tokens: Mapping[str, Job], fisher: Job) -> Job:
    """All matrices are measured whatever the config chooses, so that other targets share that."""
    config = spec.config
    sequences = min(config.probe.sequences, config.data.sequences)
    settings = MeasureSettings(
        widths=[] if config.chooses_types else config.probe.choices(),
        tied=spec.model.shape.tied,
        per_layer=PER_LAYER in quantized_tables(config, spec.model.shape),
        quant=config.quant.grouping,
        hessian=Hessian(sequences=sequences, weighted=config.hessian.weighted),
        gptq=config.gptq,
        calibration=calibration_of(tokens),
    )
    reads = {"tokens": tokens["calibration"]}
    if config.hessian.weighted or config.gptq.row_tiles > 1:
        reads["fisher"] = fisher
    return make_job(MEASURE, settings, reads=reads, after=(tokens["evaluation"],))
