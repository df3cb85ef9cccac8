"""The config keys of the conversations that the model writes for itself."""

from pydantic import Field

from gsqflow.config.evaluation import Server
from gsqflow.config.values import Location, Section


class SelfChat(Section):
    prompts: Location | None = Field(
        None, description="A file of first messages; by default the model writes those too."
    )
    server: Server | None = Field(None, description="Runs the original model, in place of a job.")
