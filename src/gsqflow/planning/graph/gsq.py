"""The jobs that quantize a layer with GPTQ and GSQ."""

from dataclasses import replace
from functools import partial
from typing import Any

from gsqflow.config.groups import ATTENTION, MLP, QK, phases_of
from gsqflow.config.recipe import Gumbel, Quant, Recipe
from gsqflow.config.schema import Config
from gsqflow.config.schemes import Schemes
from gsqflow.errors import GsqflowError
from gsqflow.formats.table import TRAINABLE, TYPES
from gsqflow.formats.widths import Width, nominal_bits
from gsqflow.models.shape import ModelShape
from gsqflow.planning.graph.experts import EXPERT_GPTQ, EXPERT_GUMBEL, ROUTE
from gsqflow.planning.graph.job import Job, numbered
from gsqflow.planning.graph.layers import GPTQ, GUMBEL, HESSIAN, WIDTH_SUFFIX
from gsqflow.planning.graph.method import LayerJobs, Method
from gsqflow.planning.graph.stage import KeyedValues
from gsqflow.planning.resolve.choice import expert_shards

FACTOR_KEYS = ("residual", "kv_factor", "sign_gradient")


def _check(config: Config, _: ModelShape) -> None:
    for quant in (recipe.quant for recipe in config.recipes):
        stated = [key for key in FACTOR_KEYS if getattr(quant, key) != getattr(Quant(), key)]
        if nominal_bits(quant.bits) < 1 or stated:
            key = stated[0] if stated else "bits below 1"
            raise GsqflowError(f"quant.{key} needs `method: littlebit` beside it.")


def _jobs(place: LayerJobs, recipe: Recipe) -> list[Job]:
    jobs, reads, stored = [], {}, {}
    if place.choice.linears:
        jobs = _linear_jobs(place, recipe)
        reads, stored = {"linears": jobs[-1]}, recipe.quant.keyed() | place.patterns(with_bits=True)
    schemes = replace(Schemes.of_layer(place.config, place.layer), quant=recipe.quant)
    experts = place.shape.experts_of(place.layer)
    if experts and (scheme := schemes.of(experts.module)):
        jobs += _expert_jobs(place, recipe, scheme, reads.get("linears"))
        shards = (job for job in jobs if job.declaration is EXPERT_GUMBEL)
        reads |= numbered("shards", dict(enumerate(shards)))
        stored = stored or scheme.keyed()
    return [*jobs, place.pack({"bits": recipe.quant.bits}, reads, stored)]


def _linear_jobs(place: LayerJobs, recipe: Recipe) -> list[Job]:
    """Each phase hands on all that is trained so far, so the last one holds the whole layer.

    That one has the names that a joint layer's jobs have.
    """
    phases = phases_of(place.choice.linears) if recipe.phases == "staged" else [None]
    parts = {phase: phase and (MLP if phase == MLP else ATTENTION) for phase in phases}
    jobs: list[Job] = []
    earlier: dict[str, Job] = {}
    for part in dict.fromkeys(parts.values()):
        suffix = None if part == parts[phases[-1]] else part
        initial = _initial_jobs(place, recipe, part, suffix, earlier)
        jobs += initial.values()
        for phase in (phase for phase in phases if parts[phase] == part):
            reads, inherited = {"gptq": initial["gptq"]}, _solved_by(initial["gptq"])
            if phase == QK:
                reads = initial
                inherited |= {"limit_outliers": recipe.hessian.limit_outliers}
            # The head sees the whole block's output, of which routed experts are trained apart.
            if place.head and phase in (None, MLP) and not place.shape.experts_of(place.layer):
                reads = reads | {"tables/head": place.head}
            training = place.job(
                GUMBEL,
                _linear_training(place, recipe, phase),
                reads | {"activations": place.activations} | earlier,
                part=None if phase == phases[-1] else phase,
                needs_bits=True,
                inherited=inherited,
            )
            jobs.append(training)
            earlier = {"earlier": training}
    return jobs


def _initial_jobs(
    place: LayerJobs, recipe: Recipe, part: str | None, suffix: str | None, earlier: dict[str, Job]
) -> dict[str, Job]:
    own = {"phase": part} if part else {}
    lineage = earlier["earlier"].key if earlier else place.lineage
    solving = _solving(recipe, recipe.quant) | place.patterns(with_bits=True) | own
    if not recipe.solves and part != ATTENTION:
        return {"gptq": place.job(GPTQ, solving, {}, part=suffix, lineage=lineage, needs_bits=True)}
    taking = _statistics(place, recipe) | place.patterns(with_bits=False) | own
    if sequential := recipe.hessian.sequential and recipe.solves:
        taking |= solving | {"sequential": True}  # it solves as it goes
    reads = {"activations": place.activations} | earlier
    hessian = place.job(HESSIAN, taking, reads, part=suffix, lineage=lineage, needs_bits=sequential)
    gptq = place.job(GPTQ, solving, {"hessian": hessian}, part=suffix, needs_bits=True)
    return {"hessian": hessian, "gptq": gptq}


def _linear_training(place: LayerJobs, recipe: Recipe, phase: str | None) -> KeyedValues:
    bits, edition = recipe.quant.bits, place.config.defaults
    gumbel = recipe.gumbel.on_hessian() if phase == QK else recipe.gumbel
    # Default rates differ by bits, so those of the layer's other widths are settings too.
    patterns = place.patterns(with_bits=True)
    widths = {rule["bits"] for rule in patterns.get("include", ())}
    widths |= {*patterns.get("allocation", {}).values()}
    types = patterns.get("formats", {}).values()
    widths |= {TYPES[name].bits for name in types if name in TYPES}
    settings = _rates(place, gumbel, bits, widths | _choosable_widths(place))
    settings |= {"explained": True} if edition.explains_layers else {}
    return settings | ({"phase": phase} if phase else {})


def _choosable_widths(place: LayerJobs) -> set[Any]:
    if place.config.chooses_types:
        return {TYPES[name].bits for name in TRAINABLE}
    return {*place.config.probe.bits} if place.allocate else set()


def _rates(place: LayerJobs, gumbel: Gumbel, bits: Width, widths: set[Any]) -> KeyedValues:
    edition, others = place.config.defaults, sorted(widths - {None, bits}, key=str)
    typed = place.config.uses_gguf_types
    settings = {"bits": bits} | gumbel.resolved(bits, edition, typed)
    return settings | {f"{w}{WIDTH_SUFFIX}": gumbel.resolved(w, edition, typed) for w in others}


def _expert_jobs(place: LayerJobs, recipe: Recipe, scheme: Quant, linears: Job | None) -> list[Job]:
    trained = {"gumbel": linears} if linears else {}
    route = place.job(ROUTE, {}, {"activations": place.activations} | trained)
    # A shard reads `gumbel` only through its tokens, but is stale once that changes.
    reads, lineage = {"routed": route} | trained, linears.key if linears else place.lineage
    solving = _statistics(place, recipe) | _solving(recipe, scheme)
    # `target_bits` settles the experts' bits while planning, and `target_size` in its job.
    waits = bool(place.config.target_size)
    training = _rates(
        place, recipe.gumbel, scheme.bits, _choosable_widths(place) if waits else set()
    )
    inherited = {"solving": _solving(recipe, scheme) | {"layer": place.layer}}
    initial, results = [], []
    for shard, experts in enumerate(expert_shards(place.config, place.shape)):
        own = {"experts": [experts.start, experts.stop]}
        job = partial(place.job, part=shard, needs_bits=waits)
        initial.append(job(EXPERT_GPTQ, own | solving, reads, lineage=lineage))
        inputs = {"gptq": initial[-1]} | reads
        results.append(job(EXPERT_GUMBEL, own | training, inputs, inherited=inherited))
    return [route, *initial, *results]


def _statistics(place: LayerJobs, recipe: Recipe) -> KeyedValues:
    sequences = min(recipe.hessian.sequences, place.config.data.sequences)
    return recipe.hessian.model_copy(update={"sequential": False, "sequences": sequences}).keyed()


def _solving(recipe: Recipe, scheme: Quant) -> KeyedValues:
    init = {} if recipe.solves else {"init": recipe.init}
    return scheme.keyed() | recipe.gptq.keyed() | init


def _solved_by(gptq: Job) -> KeyedValues:
    return {"solving": gptq.settings | {"layer": gptq.layer}}


METHOD = Method(
    name="gsq",
    credit="Gumbel-Softmax Quantization (arXiv 2604.18556)",
    jobs=_jobs,
    training=GUMBEL,
    check=_check,
)
