"""How a model that was trained on examples reasons, as its config.json states it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from gsqflow.errors import GsqflowError
from gsqflow.json_values import read_json_object
from gsqflow.models.sources.model_files import CONFIG

KEY, FORMAT = "gsqflow_reasoning", 1
LATENT_TOKENS = ("<|start-latent|>", "<|latent|>", "<|end-latent|>")


class Reasoning(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    dropped_steps: int | None = 0  # the first so many aren't written; None stands for all
    latents: int = 0
    tokens: tuple[int, int, int] | None = None  # the numbers of LATENT_TOKENS, if it has latents

    @property
    def latent_token(self) -> int | None:
        return self.tokens[1] if self.tokens else None

    @property
    def thoughts(self) -> list[int]:
        """The tokens that follow a question."""
        if not self.tokens:
            return []
        start, latent, end = self.tokens
        return [start, *[latent] * self.latents, end]


def reasoning_in(values: dict[str, Any]) -> Reasoning | None:
    """Return the reasoning that the `values` of a config.json state, if any."""
    if KEY not in values:
        return None
    try:
        reasoning = Reasoning.model_validate(values[KEY])
    except ValidationError as error:
        raise GsqflowError(f"The model's {CONFIG} has a damaged `{KEY}`.") from error
    if reasoning.format > FORMAT:
        raise GsqflowError(
            f"The model's `{KEY}` has format {reasoning.format}, and this gsqflow reads up to "
            f"{FORMAT}. Upgrade gsqflow."
        )
    return reasoning


def read_reasoning(folder: Path) -> Reasoning | None:
    return reasoning_in(read_json_object(folder / CONFIG))
