"""What planning needs to know of a method that quantizes layers."""

from collections.abc import Callable
from dataclasses import dataclass

from gsqflow.config.recipe import Recipe
from gsqflow.config.schema import Config
from gsqflow.models.shape import ModelShape
from gsqflow.planning.cost.sizes import Sizes
from gsqflow.planning.graph.job import Job, make_job
from gsqflow.planning.graph.layers import PACK
from gsqflow.planning.graph.stage import KeyedValues, Stage
from gsqflow.planning.resolve.choice import LayerChoice, pattern_settings


@dataclass(frozen=True)
class LayerJobs:
    """Where one layer stands in the graph. A method makes the layer's jobs through this."""

    config: Config
    shape: ModelShape
    layer: int
    choice: LayerChoice
    lineage: str  # stands for the earlier layers in this one's keys
    activations: Job
    preflight: Job
    allocate: Job | None
    head: Job | None  # the quantized one, if this layer is the model's last
    calibration: KeyedValues

    def job(
        self,
        stage: Stage,
        settings: KeyedValues,
        reads: dict[str, Job],
        *,
        part: int | str | None = None,
        lineage: str | None = None,
        needs_bits: bool = False,
        inherited: KeyedValues | None = None,
    ) -> Job:
        """A job that `needs_bits` waits for a target to choose them."""
        allocate = (self.allocate,) if self.allocate and needs_bits else ()
        wanted = "calibration" in stage.settings.model_fields
        return make_job(
            stage,
            settings,
            layer=self.layer,
            part=part,
            reads=reads,
            after=(self.preflight, *allocate),
            inherited=(inherited or {}) | ({"calibration": self.calibration} if wanted else {}),
            lineage=lineage,
        )

    def pack(self, settings: KeyedValues, reads: dict[str, Job], stored: KeyedValues) -> Job:
        """`stored` holds the keyed values that say how the layer is quantized."""
        inherited = {"stored": stored | {"layer": self.layer}}
        if self.config.uses_gguf_types and self.config.defaults.explains_layers:
            settings = settings | {"names_types": True}
        return self.job(PACK, settings, reads, needs_bits=True, inherited=inherited)

    def patterns(self, with_bits: bool) -> KeyedValues:
        return pattern_settings(self.config, self.layer, with_bits)


@dataclass(frozen=True, kw_only=True)
class Method:
    name: str  # as `quant.method` gives it
    credit: str  # for the model card
    jobs: Callable[[LayerJobs, Recipe], list[Job]]  # in order; the last is `pack`
    training: Stage  # the one that trains a layer's linears
    check: Callable[[Config, ModelShape], None]  # refuses what the method can't do
    notices: Callable[[Sizes], list[str]] = lambda _: []
    stock_loaders_read_it: bool = True
