"""The config keys of whole-model distillation."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from gsqflow.config.editions import Edition
from gsqflow.config.recipe import Quant
from gsqflow.config.text import Reading, Sources
from gsqflow.config.values import Count, Index, NotNegative, Positive, Section, Steps
from gsqflow.config.whole_model import WholeModelTraining

USUAL_STEPS = 300


class Losses(Section):
    kl: NotNegative = Field(1.0, description="The weight of the KL to the original's logits.")
    hidden: NotNegative = Field(0.0, description="That of the error of each layer's output.")
    next_token: NotNegative = Field(0.0, description="That of the plain language-model loss.")

    @model_validator(mode="after")
    def _some(self) -> Self:
        if not (self.needs_teacher or self.next_token):
            raise ValueError("at least one loss needs a weight above 0")
        return self

    @property
    def needs_teacher(self) -> bool:
        return bool(self.kl or self.hidden)


class DistillData(Reading):
    source: Sources | None = Field(None, description="By default that of `data`.")
    sequences: Count | None = Field(None, description="By default enough for one pass.")


class Distill(WholeModelTraining):
    steps: Steps = Field(0, description="Optimizer steps; 300 once any other key here is set.")
    train: Literal["scales", "codes"] = Field(
        "scales", description="Scales and norm weights, or also the codes."
    )
    losses: Losses = Losses()
    teacher: Literal["live", "cached"] = Field(
        "live", description="cached: an earlier job stores the original's outputs."
    )
    data: DistillData = DistillData()
    rate: Positive | None = Field(None, description="For scales and norms; by default by bits.")
    code_rate: Positive = Field(
        3e-4, description="For the values behind codes or signs. In new outputs it goes by steps."
    )
    warmup: Index | None = Field(None, description="By default a fifth of the steps, up to 10.")

    @model_validator(mode="before")
    @classmethod
    def _switch_on(cls, values: Any) -> Any:
        if isinstance(values, bool | str):
            with suppress(ValidationError):
                return {"steps": USUAL_STEPS * TypeAdapter(bool).validate_python(values)}
        return (
            {"steps": USUAL_STEPS, **values} if values and isinstance(values, Mapping) else values
        )

    def warmup_steps(self, edition: Edition) -> int:
        usual = min(edition.most_distill_warmup, self.steps // 5)
        return usual if self.warmup is None else self.warmup

    def trains_offsets(self, edition: Edition, quant: Quant) -> bool:
        trains_codes = bool(self.steps) and self.train == "codes" and not quant.is_factored
        return trains_codes and edition.distills_every_format

    def keyed(self, bits: float, edition: Edition, quant: Quant) -> dict[str, Any]:
        """Return the settings, with what was left unsaid filled in for codes of this width."""
        rate = self.rate or edition.distill_rates[0 if bits < 3 else 1]
        unused = () if self.train == "codes" else ("code_rate",)
        stated = self.keyed_without("data", *unused)
        stated |= {"rate": rate, "warmup": self.warmup_steps(edition)}
        flags = {
            "minimums": edition.distills_every_format,
            "offsets": self.trains_offsets(edition, quant),
        }
        return stated | {name: True for name, holds in flags.items() if holds}
