"""The typed settings that a stage is given. They are parsed from the very values of its key."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gsqflow.config.recipe import Quant
from gsqflow.config.schema import Chosen, Gguf
from gsqflow.config.schemes import Patterns, Schemes
from gsqflow.config.values import Section


class Settings(BaseModel):
    """A job's own keyed values, and what it inherits from the jobs whose keys are part of its key.

    A key's values are flat. A field whose type is a section of the config takes those that the
    section knows, and has the first edition's defaults for the ones that keys leave out.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _into_sections(cls, flat: dict[str, Any]) -> dict[str, Any]:
        values = dict(flat)
        for name, info in cls.model_fields.items():
            section = info.annotation
            if name not in values and isinstance(section, type) and issubclass(section, Section):
                values[name] = {
                    key: values.pop(key) for key in section.model_fields if key in values
                }
        return values


class Calibration(BaseModel):
    """What a job inherits from the calibration windows."""

    seed: int
    sequences: int
    held_out: int
    length: int

    @property
    def held_out_windows(self) -> range:
        return range(self.sequences, self.sequences + self.held_out)


class LayerSettings(Settings):
    layer: int


class SchemeSettings(LayerSettings):
    """Those of a job that knows how its layer is quantized."""

    quant: Quant
    patterns: Patterns

    def schemes(self, chosen: Chosen) -> Schemes:
        """`chosen` holds what a target chose, if anything."""
        return Schemes(self.layer, self.quant, self.patterns).with_allocation(chosen)


class PackedLayers(Settings):
    """Those of a job that reads packed layers."""

    layers: list[SchemeSettings]


class GgufSettings(Gguf):
    name: str = ""  # of the model
    plain: dict[str, str] = Field({})  # the unquantized types that are asked for, by parameter
