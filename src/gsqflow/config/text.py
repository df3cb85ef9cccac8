"""The config keys that name text."""

from typing import Annotated

from pydantic import BeforeValidator, Discriminator, Field, Tag

from gsqflow import limits
from gsqflow.config.values import Count, Location, Positive, Section, as_entries

SELF = "self"


class Reading(Section):
    """How a source of text is read."""

    text_field: str | None = Field(None, description="The column with the text; else it is found.")
    subset: str | None = Field(None, description="A data set's configuration, such as `en`.")
    split: str | None = Field(None, description="A data set's split.")
    revision: str | None = Field(None, description="A branch, tag or commit of a hub data set.")


class Source(Reading):
    source: Location = Field(description="A preset, a hub id, a folder, a file or a glob.")
    weight: Positive = Field(1.0, description="Its share of the windows, relative to the others.")


Mixture = Annotated[
    list[Source], Field(min_length=1), BeforeValidator(as_entries("source", "weight"))
]
Sources = Annotated[
    Annotated[Location, Tag("one")] | Annotated[Mixture, Tag("mixture")],
    Discriminator(lambda value: "mixture" if isinstance(value, list | dict) else "one"),
]


class Text(Reading):
    source: Sources = Field(
        SELF, description="`self`, a preset, a hub id, a folder, a file, a glob, or a mixture."
    )
    length: int = Field(512, ge=16, le=limits.COUNT, description="Tokens in a window.")

    @property
    def parts(self) -> list[Source]:
        """Each source, with this section's settings where it has none of its own."""
        shared = self.model_dump(include=set(Reading.model_fields))
        entries = [Source(source=self.source)] if isinstance(self.source, str) else self.source
        return [Source(**shared | entry.model_dump(exclude_none=True)) for entry in entries]


class Data(Text):
    sequences: Count = Field(64, description="Windows to calibrate and train on.")
    held_out: Count = Field(4, description="Further windows that decide if training helped.")
