"""The stages that quantize a layer's linears: Hessians, GPTQ and Gumbel training."""

from typing import Literal

from gsqflow.config.defaults import Kind
from gsqflow.config.groups import ATTENTION, MLP, QK, phases_of
from gsqflow.config.recipe import Gptq, Gumbel, Hessian, Quant
from gsqflow.config.schema import Config
from gsqflow.config.schemes import Patterns
from gsqflow.formats.table import TRAINABLE, TYPES
from gsqflow.formats.widths import Width
from gsqflow.planning.graph.job import Job
from gsqflow.planning.graph.layers import LayerJobs
from gsqflow.planning.graph.result_files import LOSSES, STATISTICS, UNROUNDED, WEIGHTS
from gsqflow.planning.graph.settings import Calibration, LayerSettings, SchemeSettings
from gsqflow.planning.graph.stage import LAYER_FOLDERS, Launch, Stage


class GptqSettings(SchemeSettings):
    gptq: Gptq
    init: Literal["gptq", "rtn", "random"]  # gptq also for a file that is refined
    phase: str | None
    calibration: Calibration


class HessianSettings(GptqSettings):
    """Only a sequential pass solves. Any other has the default `quant` and `gptq`, unused."""

    hessian: Hessian


class GumbelSettings(LayerSettings):
    gumbel: Gumbel  # with the rates of the layer's own width, at which its norms are trained
    learning_rates: dict[str, tuple[float, float]]  # by each width that the job may meet
    phase: str | None
    solving: GptqSettings
    weighted: bool  # of the Hessians, in the phase that trains on them
    calibration: Calibration

    def rates(self, bits: Width) -> tuple[float, float]:
        """Return the learning rates of the logits and of the scales."""
        return self.learning_rates[str(bits)]


def on_all_gpus(settings: GumbelSettings, config: Config) -> Launch:
    """A layer's training shares out its windows, if it takes steps on any."""
    return Launch(config.gpus if settings.gumbel.steps and settings.phase != QK else 1)


HESSIAN = Stage(
    name="hessian",
    settings=HessianSettings,
    inputs=("activations", "earlier", "fisher"),
    job_names=LAYER_FOLDERS,
    files=(STATISTICS,),
    consumer="pack",
)
GPTQ = Stage(
    name="gptq",
    settings=GptqSettings,
    inputs=("hessian", "fisher"),
    job_names=LAYER_FOLDERS,
    files=(WEIGHTS, UNROUNDED),
    consumer="pack",
)
GUMBEL = Stage(
    name="gumbel",
    settings=GumbelSettings,
    inputs=("hessian", "gptq", "activations", "earlier", "tables", "fisher"),
    job_names=LAYER_FOLDERS,
    files=(WEIGHTS, LOSSES),
    consumer="pack",
    launch=on_all_gpus,
    trains=True,
    initialized_by="gptq",
)


def linear_jobs(place: LayerJobs) -> list[Job]:
    """Return the jobs of a layer's linears. The last one holds all their weights.

    A joint layer has one part and one phase. A staged one solves the attention and then the MLP,
    and trains each in its phases. Its last part and last phase are named as a joint layer's are.
    """
    phases = phases_of(place.choice.linears) if place.recipe.phases == "staged" else [None]
    jobs: list[Job] = []
    earlier: dict[str, Job] = {}
    initial: dict[str, Job] = {}
    for phase in phases:
        part = _part_of(phase)
        if not initial or initial["gptq"].phase != part:
            suffix = None if part == _part_of(phases[-1]) else part
            initial = _initial_jobs(place, part, suffix, earlier)
            jobs += initial.values()
        suffix = None if phase == phases[-1] else phase
        jobs.append(_training_job(place, phase, suffix, initial, earlier))
        earlier = {"earlier": jobs[-1]}
    return jobs


def _part_of(phase: str | None) -> str | None:
    return phase if phase in (None, MLP) else ATTENTION


def _initial_jobs(
    place: LayerJobs, part: str | None, suffix: str | None, earlier: dict[str, Job]
) -> dict[str, Job]:
    recipe, lineage = place.recipe, earlier["earlier"].key if earlier else place.lineage
    solving = solving_settings(place, recipe.quant, place.patterns(), part)
    if not recipe.solves and part != ATTENTION:  # whose q and k train on Hessians
        return {"gptq": place.job(GPTQ, solving, {}, part=suffix, lineage=lineage, needs_bits=True)}
    sequential = recipe.hessian.sequential and recipe.solves
    values = dict(solving, hessian=recipe.hessian.for_job(place.calibration.sequences, sequential))
    if not sequential:  # so that other bits and other GPTQ settings share the Hessians
        patterns = place.patterns(with_bits=False)
        values |= {"quant": Quant(), "patterns": patterns, "gptq": Gptq(), "init": "gptq"}
    reads = {"activations": place.activations} | earlier | place.for_hessians
    is_informed = recipe.scales_columns or (recipe.solves and recipe.gptq.row_tiles > 1)
    for_solving = {"fisher": place.fisher} if is_informed else {}
    reads |= for_solving if sequential else {}
    settings = HessianSettings(**values)
    hessian = place.job(
        HESSIAN, settings, reads, part=suffix, lineage=lineage, needs_bits=sequential
    )
    gptq = place.job(
        GPTQ,
        solving,
        {"hessian": hessian} | ({} if sequential else for_solving),
        part=suffix,
        needs_bits=True,
    )
    return {"hessian": hessian, "gptq": gptq}


def _training_job(
    place: LayerJobs,
    phase: str | None,
    suffix: str | None,
    initial: dict[str, Job],
    earlier: dict[str, Job],
) -> Job:
    reads = (
        initial | place.for_hessians if phase == QK else {"gptq": initial["gptq"]} | place.for_loss
    )
    if place.recipe.scales_columns and place.recipe.gumbel.steps:
        reads["fisher"] = place.fisher
    # The head sees the whole block's output, of which routed experts are trained apart.
    if place.head and phase in (None, MLP) and not place.shape.experts_of(place.layer):
        reads["tables/head"] = place.head
    reads |= {"activations": place.activations} | earlier

    patterns = place.patterns()
    widths = {place.recipe.quant.bits, *choosable_widths(place)}
    widths |= {place.recipe.quant.with_bits(bits).bits for bits in patterns.allocation.values()}
    widths |= {rule.bits for rule in patterns.include if rule.bits}
    widths |= {TYPES[name].bits for name in patterns.formats.values() if name in TYPES}
    settings = training_settings(place, phase, initial["gptq"].settings, widths)
    return place.job(GUMBEL, settings, reads, part=suffix, needs_bits=True)


def solving_settings(
    place: LayerJobs, quant: Quant, patterns: Patterns, phase: str | None
) -> GptqSettings:
    return GptqSettings(
        layer=place.layer,
        quant=quant,
        patterns=patterns,
        gptq=place.recipe.gptq.model_copy(update={"column_scales": place.recipe.scales_columns}),
        init="gptq" if place.recipe.solves else place.recipe.init,
        phase=phase,
        calibration=place.calibration,
    )


def training_settings(
    place: LayerJobs, phase: str | None, solving: GptqSettings, widths: set[Width]
) -> GumbelSettings:
    recipe = place.recipe
    gumbel = recipe.gumbel.on_hessian() if phase == QK else recipe.gumbel
    is_typed = place.config.kind_of(recipe.quant, place.layer) == Kind.GGUF_TYPES
    rates = {str(bits): gumbel.learning_rates(bits, is_typed) for bits in sorted(widths, key=str)}
    logit_rate, scale_rate = rates[str(solving.quant.bits)]
    filled = {"logit_rate": logit_rate, "scale_rate": scale_rate, "hessian_steps": None}
    return GumbelSettings(
        layer=place.layer,
        gumbel=gumbel.model_copy(update=filled),
        learning_rates=rates,
        phase=phase,
        solving=solving,
        weighted=recipe.hessian.weighted or phase != QK,
        calibration=place.calibration,
    )


def choosable_widths(place: LayerJobs) -> set[Width]:
    if place.config.chooses_types:
        return {TYPES[name].bits for name in TRAINABLE}
    return {*place.config.probe.bits} if place.allocate else set()
