"""What all methods share: a layer's packed result, and the chain from one layer to the next."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from gsqflow.config.recipe import Recipe
from gsqflow.config.schema import HEAD, Config
from gsqflow.config.schemes import Patterns
from gsqflow.config.values import Bits
from gsqflow.files import digest_of
from gsqflow.models.shape import ModelShape
from gsqflow.planning.graph.capture import capture_job
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.result_files import PACKED
from gsqflow.planning.graph.settings import Calibration, LayerSettings, SchemeSettings, Settings
from gsqflow.planning.graph.stage import LAYER_FOLDERS, LAYER_INPUTS, Stage, never
from gsqflow.planning.graph.texts import calibration_of
from gsqflow.planning.resolve.choice import LayerChoice, patterns_of
from gsqflow.planning.resolve.spec import Spec


class PackSettings(Settings):
    bits: Bits | None  # the layer's own, where `stored` may be its experts'
    stored: SchemeSettings


PACK = Stage(
    name="pack",
    settings=PackSettings,
    inputs=("linears", "shards"),
    job_names=LAYER_FOLDERS,
    files=(PACKED,),
    uses_gpu=never,
)


class PropagateSettings(LayerSettings):
    streams: int


PROPAGATE = Stage(
    name="propagate",
    settings=PropagateSettings,
    inputs=("activations", "pack"),
    job_names=LAYER_FOLDERS,
    output=LAYER_INPUTS,
)


@dataclass(frozen=True)
class LayerJobs:
    """Where one layer stands in the graph. A method makes the layer's jobs through this."""

    config: Config
    shape: ModelShape
    layer: int
    choice: LayerChoice
    recipe: Recipe
    lineage: str  # stands for the earlier layers in this one's keys
    activations: Job
    preflight: Job
    fisher: Job
    allocate: Job | None
    head: Job | None  # the quantized one, if this layer is the model's last
    calibration: Calibration

    def job(
        self,
        stage: Stage,
        settings: Settings,
        reads: dict[str, Job],
        *,
        part: int | str | None = None,
        lineage: str | None = None,
        needs_bits: bool = False,
    ) -> Job:
        """Make one of the layer's jobs. One that `needs_bits` waits for a target to choose them."""
        after = (self.preflight, *([self.allocate] if self.allocate and needs_bits else []))
        return make_job(
            stage, settings, layer=self.layer, part=part, reads=reads, after=after, lineage=lineage
        )

    @property
    def for_hessians(self) -> dict[str, Job]:
        """What a job reads to weigh the tokens in its Hessians."""
        return {"fisher": self.fisher} if self.recipe.hessian.weighted else {}

    @property
    def for_loss(self) -> dict[str, Job]:
        """What a job reads to weigh the tokens in its loss, if it takes any."""
        gumbel = self.recipe.gumbel
        takes_loss = gumbel.steps or self.config.init_gguf
        return {"fisher": self.fisher} if takes_loss and gumbel.loss != "plain" else {}

    def patterns(self, with_bits: bool = True) -> Patterns:
        return patterns_of(self.config, self.layer, with_bits)


@dataclass(frozen=True, kw_only=True)
class Method:
    """What planning needs to know of a method that quantizes layers."""

    credit: str  # for the model card
    jobs: Callable[[LayerJobs], list[Job]]  # in order; the last is `pack`
    training: Stage  # the one that trains a layer's linears
    stock_loaders_read_it: bool = True


def layer_jobs(
    spec: Spec,
    method: Method,
    choices: Mapping[int, LayerChoice],
    preflight: Job,
    tokens: Mapping[str, Job],
    fisher: Job,
    tables: Mapping[str, Job],
    allocate: Job | None,
) -> list[Job]:
    """Return the jobs from the first layer's inputs to the last quantized layer's `pack`."""
    config, shape, last = spec.config, spec.model.shape, max(choices)
    sequential = config.schedule == "sequential"
    activations = capture_job(spec, tokens, tables)
    jobs, lineage = [activations], activations.key
    packs: dict[int, Job] = {}
    for layer in range(last + 1):
        reads = {"activations": activations}
        if layer in choices:
            place = LayerJobs(
                config=config,
                shape=shape,
                layer=layer,
                choice=choices[layer],
                recipe=config.recipe(layer),
                lineage=lineage,
                activations=activations,
                preflight=preflight,
                fisher=fisher,
                allocate=allocate,
                head=tables.get(HEAD) if layer == shape.layers - 1 else None,
                calibration=calibration_of(tokens),
            )
            jobs += method.jobs(place)
            packs[layer] = jobs[-1]
            if sequential:
                reads["pack"] = packs[layer]
                lineage = _lineage_behind(place, method, packs[layer])
        if layer < last:
            # A new set of activations waits until an old one's last reader has finished.
            oldest = packs.get(layer + 1 - config.max_activation_sets)
            after = (oldest,) if oldest and not sequential else ()
            streams = config.streams if "pack" in reads else 2
            settings = PropagateSettings(layer=layer, streams=streams)
            activations = make_job(PROPAGATE, settings, layer=layer, reads=reads, after=after)
            jobs.append(activations)
    return jobs


def _lineage_behind(place: LayerJobs, method: Method, pack: Job) -> str:
    """With `keep_later`, the later layers are keyed as if this one had no override."""
    config, override = place.config, place.config.layers.get(place.layer)
    if override and override.keep_later:
        usual = config.usual_recipe(config.kind_of(config.quant, place.layer))
        pack = method.jobs(replace(place, recipe=usual))[-1]
    return digest_of(pack.key, config.streams)
