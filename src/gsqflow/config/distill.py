"""The config keys of whole-model distillation."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from gsqflow.config.editions import Edition
from gsqflow.config.recipe import Quant
from gsqflow.config.text import Reading, Sources
from gsqflow.config.values import (
    Batch,
    Count,
    Index,
    NotNegative,
    Positive,
    Processes,
    Section,
    Share,
    Steps,
)

USUAL_STEPS = 300
# These decide where the work is done and how it is split, and so only the rounding.
UNKEYED = {"data", "micro_batch", "activation_checkpointing", "gpus", "launcher", "ray_address"}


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


class Distill(Section):
    steps: Steps = Field(0, description="Optimizer steps; 300 once any other key here is set.")
    batch: Batch = Field(8, description="Windows in a step.")
    micro_batch: Count | None = Field(None, description="Windows in a pass of one process.")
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
    decay: Literal["linear", "cosine", "cosine_restarts", "constant", "wsd"] = Field(
        "linear", description="How the rates fall to zero after the warm-up."
    )
    warmup: Index | None = Field(None, description="By default a fifth of the steps, up to 10.")
    cycles: Count = Field(2, description="With cosine_restarts: how often the rates fall.")
    stable_share: Share = Field(0.8, lt=1, description="With wsd: the steps at the full rates.")
    clip: Positive | None = Field(1.0, description="The largest norm of a step's gradient.")
    validation_steps: Count = Field(25, description="Steps between held-out losses.")
    activation_checkpointing: bool = Field(True, description="Run each layer again for gradients.")
    gpus: Processes | None = Field(None, description="Processes that share the model; else `gpus`.")
    launcher: Literal["torchrun", "ray"] = Field("torchrun", description="ray: across machines.")
    ray_address: str | None = Field(None, description="A Ray cluster; by default a private one.")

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
        used = {
            "cycles": self.decay == "cosine_restarts",
            "stable_share": self.decay == "wsd",
            "code_rate": self.train == "codes",
        }
        stated = self.model_dump(mode="json", exclude=UNKEYED | {k for k in used if not used[k]})
        stated |= {"rate": rate, "warmup": self.warmup_steps(edition)}
        flags = {
            "minimums": edition.distills_every_format,
            "offsets": self.trains_offsets(edition, quant),
        }
        return stated | {name: True for name, holds in flags.items() if holds}
