"""The config keys that tell the model card what only its publisher knows."""

from typing import Annotated

from pydantic import Field

from gsqflow.config.values import Location, Section

HUB_ID = r"^\w[\w.-]*/\w[\w.-]*$"
HubId = Annotated[str, Field(pattern=HUB_ID, max_length=200)]


class Card(Section):
    repo: HubId | None = Field(None, description="Where you will upload the release: USER/REPO.")
    base_model: HubId | None = Field(None, description="The hub's id of a model in a folder.")
    texts: dict[Location, Annotated[str, Field(min_length=1)]] = Field(
        {}, description="Public names for texts, each under its `source`."
    )
