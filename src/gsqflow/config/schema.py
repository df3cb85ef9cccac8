"""Every config key, with its type and default."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from gsqflow.config.values import (
    Bits,
    Count,
    GroupSize,
    Index,
    Location,
    Pattern,
    Positive,
    Share,
    as_entries,
    as_list,
)

SELF = "self"

# Bits -> steps -> logit rate and relative scale rate. Higher rates ruin short runs.
RATES = {
    2: {40: (1e-4, 2e-3), 100: (2e-4, 2e-3), 640: (1e-4, 1e-3)},
    3: {100: (7e-5, 1e-3), 640: (7e-5, 5e-4)},
    4: {40: (7e-5, 5e-4)},
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _allow_empty(cls, value: Any) -> Any:
        """A section whose keys are all commented out reads as null."""
        return {} if value is None else value


class Reading(Section):
    """How a source of text is read."""

    text_field: str | None = Field(None, description="The column with the text; else it is found.")
    subset: str | None = Field(None, description="A data set's configuration, such as `en`.")
    split: str | None = Field(None, description="A data set's split.")
    revision: str | None = Field(None, description="A branch, tag or commit of a hub data set.")


class Source(Reading):
    source: Location = Field(description="A preset, a hub id, a folder, a file or a glob.")
    weight: Positive = Field(1.0, description="Its share of the windows, relative to the others.")


Mixture = Annotated[
    list[Source], Field(min_length=1), BeforeValidator(as_entries("source", "weight"))
]
Sources = Annotated[
    Annotated[Location, Tag("one")] | Annotated[Mixture, Tag("mixture")],
    Discriminator(lambda value: "mixture" if isinstance(value, list | dict) else "one"),
]


class Text(Reading):
    source: Sources = Field(
        SELF, description="`self`, a preset, a hub id, a folder, a file, a glob, or a mixture."
    )
    length: int = Field(512, ge=16, description="Tokens in a window.")

    @property
    def parts(self) -> list[Source]:
        """Each source, with this section's settings where it has none of its own."""
        shared = self.model_dump(include=set(Reading.model_fields))
        entries = [Source(source=self.source)] if isinstance(self.source, str) else self.source
        return [Source(**shared | entry.model_dump(exclude_none=True)) for entry in entries]


class Data(Text):
    sequences: Count = Field(64, description="Windows to calibrate and train on.")
    held_out: Count = Field(4, description="Further windows that decide if training helped.")


class Eval(Text):
    windows: Count = Field(16, description="Windows to score.")


class Quant(Section):
    bits: Bits = Field(3, description="Bits in a code.")
    group_size: GroupSize = Field(64, description="Inputs of a row that share a scale.")


class Include(Section):
    pattern: Pattern = Field(description="A glob such as `mlp`, or `re:` and a regular expression.")
    bits: Bits | None = Field(None, description="By default the layer's.")
    group_size: GroupSize | None = Field(None, description="By default the layer's.")


class Experts(Section):
    shards: Count | None = Field(None, description="Jobs that a layer's experts are split into.")


class Hessian(Section):
    sequences: Count = Field(128, description="The most windows to take statistics from.")


class Gptq(Section):
    damping: Positive = Field(0.01, description="Added to the diagonal, as a share of its mean.")
    drift_correction: Share = Field(0.5, description="How much of earlier layers' error to undo.")


class Gumbel(Section):
    steps: Index = Field(40, description="Training steps. 0 keeps the GPTQ result.")
    batch: Count = Field(2, description="Windows in a step.")
    logit_rate: Positive | None = Field(None, description="By default set by bits and steps.")
    scale_rate: Positive | None = Field(None, description="Relative; by default as above.")
    kappa: tuple[Positive, Positive] = Field(
        (500.0, 1000.0), description="Logit gain, from and to."
    )
    tau: tuple[Positive, Positive] = Field((4.0, 0.5), description="Temperature, from and to.")
    state: Literal["float32", "bfloat16"] = Field(
        "float32", description="The type of the logits and their momenta."
    )

    def resolved(self, bits: int) -> dict[str, Any]:
        """Return the settings, with missing rates taken from the nearest measured run."""
        nearest = min(RATES[bits], key=lambda steps: abs(math.log(max(1, self.steps) / steps)))
        logit_rate, scale_rate = RATES[bits][nearest]
        # The default state is left out, since released keys were made without it.
        left_out = {"state"} if self.state == "float32" else None
        return self.model_dump(mode="json", exclude=left_out) | {
            "logit_rate": self.logit_rate or logit_rate,
            "scale_rate": self.scale_rate or scale_rate,
        }


class Recipe(Section):
    """The settings that a layer may override."""

    quant: Quant = Quant()
    hessian: Hessian = Hessian()
    gptq: Gptq = Gptq()
    gumbel: Gumbel = Gumbel()


class Override(Recipe):
    keep_later: bool = Field(False, description="Redo this layer alone, not the later ones.")


class Cuda(Section):
    kernels: Literal["auto", "triton", "plain"] = Field(
        "auto", description="auto: Triton if it can run."
    )
    compile: bool | Literal["auto"] = Field("auto", description="auto: for long training.")
    graphs: bool | Literal["auto"] = Field("auto", description="auto: for short steps.")


class Slurm(Section):
    partition: str | None = Field(None, description="For jobs without a GPU.")
    gpu_partition: str | None = Field(None, description="For jobs with one; else `partition`.")
    gpu_model: str | None = Field(None, description="The type of GPU to ask for, such as h100.")
    account: str | None = Field(None, description="The account to charge.")
    memory_factor: Positive = Field(1.0, description="Multiplies each job's memory request.")
    time_factor: Positive = Field(1.0, description="Multiplies each job's time request.")


class Config(Recipe):
    model: Location = Field(description="A hub id or a folder.")
    revision: str | None = Field(None, description="A branch, tag or commit of a hub model.")
    trust_remote_code: bool = Field(False, description="Run the code that ships with the model.")
    output: Location | None = Field(None, description="By default results/<model>-<bits>bit.")
    seed: Index = Field(0, description="Every random stream derives from it.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto: CUDA, else CPU.")
    threads: Count | None = Field(None, description="CPU threads of a job.")
    gpus: Count = Field(1, description="GPUs that train one layer or shard together.")
    cuda: Cuda = Cuda()
    data: Data = Data()
    eval: Eval = Eval()
    export: Annotated[list[Literal["hf", "dense"]], BeforeValidator(as_list)] = Field(
        ["hf"], min_length=1, description="Formats to write."
    )
    layers: Annotated[dict[Index, Override], BeforeValidator(lambda value: value or {})] = Field(
        {}, description="Overrides by layer number, from 0."
    )
    include: Annotated[list[Include], BeforeValidator(as_entries("pattern", "bits"))] = Field(
        [], description="What to quantize; by default all. The last match sets the bits."
    )
    exclude: Annotated[list[Pattern], BeforeValidator(as_list)] = Field(
        [], description="What to leave as it is."
    )
    experts: Experts = Experts()
    start_layer: Index = Field(0, description="The first layer to quantize.")
    max_layers: Count | None = Field(None, description="The most layers to quantize.")
    schedule: Literal["sequential", "parallel"] = Field(
        "sequential", description="parallel: calibrate on the original model's activations."
    )
    max_activation_sets: int = Field(4, ge=2, description="With `parallel`: sets on disk.")
    keep_activations: bool | Literal["all"] | Count = Field(
        False, description="Keep the inputs of all layers, or of every Nth."
    )
    checkpoint_minutes: Positive = Field(10.0, description="Time between training checkpoints.")
    slurm: Slurm = Slurm()

    @model_validator(mode="after")
    def _complete_overrides(self) -> Self:
        for override in self.layers.values():
            for name in Recipe.model_fields:
                changes = getattr(override, name).model_dump(exclude_unset=True)
                setattr(override, name, getattr(self, name).model_copy(update=changes))
        return self

    @property
    def output_folder(self) -> Path:
        model_name = Path(self.model).resolve().name
        return Path(self.output or f"results/{model_name}-{self.quant.bits}bit")

    def recipe(self, layer: int) -> Recipe:
        return self.layers.get(layer, self)

    def keeps_inputs_of(self, layer: int) -> bool:
        every = 1 if self.keep_activations == "all" else int(self.keep_activations)
        return every > 0 and layer % every == 0
