"""The config keys that say how the result is judged."""

import re
from ipaddress import ip_address
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gsqflow.config.text import Reading, Sources, Text
from gsqflow.config.values import Count, Index, Length, Location, Section, as_list

CALIBRATION = "calibration"  # among the scores, the name of its held-out windows
MOST_REPLIES, REPLY_TOKENS = 128, 512


class Server(Section):
    """An OpenAI-compatible server."""

    url: str = Field(pattern=r"^https?://[^@\s]+$", description="As in http://localhost:8000/v1.")
    model: str = Field(min_length=1, description="The name under which it serves the model.")
    api_key_env: str | None = Field(
        None, description="The environment variable that holds its API key; else none is sent."
    )

    @property
    def is_loopback(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        try:
            return ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    @model_validator(mode="after")
    def _keeps_its_key_secret(self) -> Self:
        if self.api_key_env is None:
            return self
        # Only capitals, so that a pasted key is refused before any file holds it.
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise ValueError(
                "api_key_env is the name of an environment variable, in capitals, and not the key"
            )
        if self.url.startswith("http:") and not self.is_loopback:
            raise ValueError(
                "plain HTTP would show the key to the network. Use https://, or a tunnel to "
                "localhost"
            )
        return self


class ScoredText(Text):
    windows: Count = Field(16, description="Windows to score.")


class NamedText(Reading):
    source: Sources = Field(description="As `eval.source`.")
    windows: Count | None = Field(None, description="By default `eval.windows`.")
    length: Length | None = Field(None, description="By default `eval.length`.")

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, values: Any) -> Any:
        is_mixture = isinstance(values, dict) and not values.keys() & cls.model_fields.keys()
        return {"source": values} if is_mixture or isinstance(values, str | list) else values


def _text_name(name: str) -> str:
    if name == CALIBRATION or not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
        raise ValueError(
            f"a text's name has up to 40 small letters, digits, - and _, and isn't `{CALIBRATION}`"
        )
    return name


class Eval(ScoredText):
    texts: dict[Annotated[str, AfterValidator(_text_name)], NamedText] = Field(
        {}, description="Further texts to score, by name."
    )
    replies: int = Field(
        0, ge=0, le=MOST_REPLIES, description="Answers in which to count loops, of a chat model."
    )
    precision: Literal["float32", "auto"] = Field(
        "float32", description="Of the scores. `auto` is that of the layers, which may be quicker."
    )
    every: Count | None = Field(None, description="Also score after every Nth quantized layer.")
    samples: bool = Field(True, description="Let both models go on from a few prompts.")
    prompts: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)] = Field(
        [], description="For the report's samples; by default three of our own."
    )
    tasks: Annotated[list[Location], BeforeValidator(as_list)] = Field(
        [], description="lm-eval tasks: names, YAML files, or the preset `standard`."
    )
    few_shot: Index | None = Field(None, description="Examples in a prompt; by default the task's.")
    answers: Location | None = Field(None, description="A file of questions and their answers.")
    answer_tokens: Count = Field(64, description="The most tokens in a generated answer.")
    chat: bool = Field(True, description="Ask these through the chat template, if there is one.")
    limit: Count | None = Field(None, description="The most questions of each task or file.")
    server: Server | None = Field(None, description="Runs the export's tasks and answers.")
    base_server: Server | None = Field(None, description="Runs those of the original model.")

    @property
    def named(self) -> dict[str, ScoredText]:
        usual = {"windows": self.windows, "length": self.length}
        own = {name: text.model_dump(exclude_none=True) for name, text in self.texts.items()}
        return {name: ScoredText(**usual | values) for name, values in own.items()}
