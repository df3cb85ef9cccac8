"""The config keys of whole-model distillation."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from gsqflow.config.recipe import Quant
from gsqflow.config.text import Reading, Sources
from gsqflow.config.values import Count, Index, NotNegative, Positive, Section, Steps
from gsqflow.config.whole_model import WholeModelTraining

USUAL_STEPS, MOST_WARMUP = 300, 10
# Adam's, for scales and norms. Models of 135M weights do best at the first even at 6 bits, and
# others report needing the last at 27B.
TRIAL_RATES = (3e-3, 1e-3, 3e-4, 1e-4)
MOST_TRIAL_STEPS = 8
SIGN_RATE = 3e-4  # for the values behind binary factors
# For the offsets of codes. Divided by the root of the steps, it lets noise alone carry an offset
# equally far in a run of any length.
OFFSET_RATE = 0.25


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
    steps: Steps = Field(0, description="Once any other key here is set, those of `effort` or 300.")
    train: Literal["scales", "codes"] = Field(
        "scales", description="Scales and norm weights, or also the codes."
    )
    losses: Losses = Losses()
    teacher: Literal["live", "cached"] = Field(
        "live", description="cached: an earlier job stores the original's outputs."
    )
    data: DistillData = DistillData()
    rate: Positive | None = Field(None, description="For scales and norms; by default by trial.")
    code_rate: Positive | None = Field(None, description="For codes or signs; by default by steps.")
    warmup: Index | None = Field(None, description="By default a fifth of the steps, up to 10.")

    @model_validator(mode="wrap")
    @classmethod
    def _switch_on(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        """Take `true`, or any key, for the usual steps. Those then don't count as stated."""
        is_on = bool(values) and isinstance(values, Mapping) and "steps" not in values
        if isinstance(values, bool | str):
            with suppress(ValidationError):
                is_on, values = TypeAdapter(bool).validate_python(values), {}
        distill = validate(values)
        if is_on:
            distill.steps = USUAL_STEPS
            distill.model_fields_set.discard("steps")
        return distill

    @property
    def warmup_steps(self) -> int:
        return min(MOST_WARMUP, self.steps // 5) if self.warmup is None else self.warmup

    @property
    def trial_steps(self) -> int:
        """The steps for which each of `TRIAL_RATES` is tried."""
        return 0 if self.rate else min(MOST_TRIAL_STEPS, math.ceil(self.steps / 8))

    def usual_code_rate(self, quant: Quant) -> float:
        return SIGN_RATE if quant.is_factored else round(OFFSET_RATE / math.sqrt(self.steps), 6)

    def for_job(self, quant: Quant) -> Self:
        """Return the settings with all that was left unsaid filled in, except for `rate`."""
        code_rate = self.code_rate if self.train == "codes" else None
        return self.as_keyed(
            data=DistillData(),
            code_rate=code_rate or self.usual_code_rate(quant),
            warmup=self.warmup_steps,
        )
