"""The config keys of training the model before it is quantized."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from gsqflow import limits
from gsqflow.config.text import GENERATED, Reading, Sources, Text
from gsqflow.config.values import Count, Index, Length, NotNegative, Positive, Section, Steps
from gsqflow.config.whole_model import WholeModelTraining

RATES = {"pretrained": 2e-5, "random": 1e-3}
MOST_WARMUP = 100
GRAPH_WORDS = 20


def _as_switch(value: Any) -> Any:
    """`true` stands for a section with its defaults, and `false` for none."""
    try:
        return {} if TypeAdapter(bool).validate_python(value) else None
    except ValidationError:
        return value


class Graphs(Section):
    hops: Count = Field(3, ge=2, description="The most steps that an answer needs; 2 at least.")
    chains: Count = Field(3, ge=2, description="Those in a graph, of which one has the answer.")

    @model_validator(mode="after")
    def _enough_words(self) -> Self:
        if self.chains * (self.hops + 1) > GRAPH_WORDS:
            raise ValueError(f"chains times (hops + 1) may be {GRAPH_WORDS} at most")
        return self


class TrainData(Reading):
    source: Sources | None = Field(None, description="Text, conversations, or files of examples.")
    graphs: Annotated[Graphs | None, BeforeValidator(_as_switch)] = Field(
        None, description="Generate multi-hop questions instead."
    )
    length: Length = Field(512, description="The most tokens in a row of a batch.")
    sequences: Count | None = Field(
        None,
        description="The most rows to train on; by default the most steps times batch.",
    )
    held_out: Count = Field(32, description="Further ones that decide which step is kept.")
    test: Count = Field(256, description="Further examples, on which both models are scored.")

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, values: Any) -> Any:
        return {"source": values} if isinstance(values, str | list) else values

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.source) == bool(self.graphs):
            raise ValueError("give either a `source` or `graphs`")
        if self.text and any(part.source in GENERATED for part in self.text.parts):
            raise ValueError("a model can't be trained on text that it has yet to write")
        return self

    @property
    def text(self) -> Text | None:
        return Text(**self.model_dump(include=set(Text.model_fields))) if self.source else None


class Curriculum(Section):
    mode: Literal["latent", "no_latents", "chain_of_thought", "no_steps"] = Field(
        "latent", description="What takes the place of written steps; the others are baselines."
    )
    stages: Count = Field(3, le=999, description="Those after stage 0. Each drops one more step.")
    steps: Steps | None = Field(None, ge=1, description="Of each of these; else `train.steps`.")
    latents: Count = Field(1, le=64, description="Latent thoughts for each dropped step.")

    def dropped_in(self, stage: int) -> int | None:
        """Return how many of an example's first steps aren't written, or None for all."""
        if self.mode == "chain_of_thought":
            return 0
        return None if self.mode == "no_steps" or stage == self.stages else stage

    def latents_in(self, stage: int) -> int:
        return stage * self.latents if self.mode == "latent" else 0


class Optimizing(WholeModelTraining):
    """What one stage of training goes by."""

    steps: Steps = Field(1000, ge=1, description="Optimizer steps; in a curriculum, of stage 0.")
    rate: Positive | None = Field(None, description="By default 2e-5, or 1e-3 from random weights.")
    weight_decay: NotNegative = Field(0.01, description="AdamW's, for the matrices.")
    warmup: Index | None = Field(None, description="By default a tenth of the steps, up to 100.")
    validation_steps: Count = Field(100, description="Steps between held-out losses.")


class Train(Optimizing):
    init: Literal["pretrained", "random"] = Field(
        "pretrained", description="random: the model's folder needs no weights."
    )
    data: TrainData = Field(description="What to train on.")
    curriculum: Annotated[Curriculum | None, BeforeValidator(_as_switch)] = Field(
        None, description="Latent thoughts, stage by stage."
    )

    @property
    def stages(self) -> range:
        return range(1 + self.curriculum.stages if self.curriculum else 1)

    @property
    def latents(self) -> int:
        """Those with which the trained model thinks."""
        return self.curriculum.latents_in(self.stages[-1]) if self.curriculum else 0

    @property
    def sequences(self) -> int:
        longest = max(map(self.steps_in, self.stages))
        return self.data.sequences or min(longest * self.batch, limits.COUNT)

    def steps_in(self, stage: int) -> int:
        return (self.curriculum.steps if stage and self.curriculum else None) or self.steps

    def optimizing(self, stage: int) -> Optimizing:
        """Return what a stage goes by, with all that was left unsaid filled in."""
        steps = self.steps_in(stage)
        warmup = min(MOST_WARMUP, steps // 10) if self.warmup is None else self.warmup
        filled = {"steps": steps, "rate": self.rate or RATES[self.init], "warmup": warmup}
        return Optimizing(**self.model_dump(include=set(Optimizing.model_fields)) | filled)
