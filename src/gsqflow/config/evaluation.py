"""The config keys that say how the result is judged."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from gsqflow.config.text import Text
from gsqflow.config.values import Count, Index, Location, Section, as_list


class Server(Section):
    """An OpenAI-compatible server."""

    url: str = Field(pattern=r"^https?://[^@\s]+$", description="As in http://localhost:8000/v1.")
    model: str = Field(min_length=1, description="The name under which it serves the model.")


class Eval(Text):
    windows: Count = Field(16, description="Windows to score.")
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
