"""The config keys that `train` and `distill` share: schedules, validation and launchers."""

from typing import Any, Literal, Self

from pydantic import Field

from gsqflow.config.values import Batch, Count, Index, Positive, Processes, Section, Share

# These decide where the work is done and how it is split, and so only the rounding.
UNKEYED = {"micro_batch", "activation_checkpointing", "gpus", "launcher", "ray_address"}


class WholeModelTraining(Section):
    steps: int
    batch: Batch = Field(8, description="Windows or examples in a step.")
    micro_batch: Count | None = Field(None, description="Those in a pass of one process.")
    decay: Literal["linear", "cosine", "cosine_restarts", "constant", "wsd"] = Field(
        "linear", description="How the rates fall to zero after the warm-up."
    )
    warmup: Index | None = None
    cycles: Count = Field(2, description="With cosine_restarts: how often the rates fall.")
    stable_share: Share = Field(0.8, lt=1, description="With wsd: the steps at the full rates.")
    clip: Positive | None = Field(1.0, description="The largest norm of a step's gradient.")
    validation_steps: Count = Field(25, description="Steps between held-out losses.")
    activation_checkpointing: bool = Field(True, description="Run each layer again for gradients.")
    gpus: Processes | None = Field(None, description="Processes that share the model; else `gpus`.")
    launcher: Literal["torchrun", "ray"] = Field("torchrun", description="ray: across machines.")
    ray_address: str | None = Field(None, description="A Ray cluster; by default a private one.")

    def as_keyed(self, **changes: Any) -> Self:
        """Return a copy with `changes`, and with the defaults for all that shapes no result."""
        used = {"cycles": self.decay == "cosine_restarts", "stable_share": self.decay == "wsd"}
        unused = UNKEYED | {name for name, is_used in used.items() if not is_used}
        usual = {name: type(self).model_fields[name].default for name in unused}
        return self.model_copy(update=usual | changes)
