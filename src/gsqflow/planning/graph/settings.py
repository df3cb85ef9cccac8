"""The typed settings that a stage is given. A job's key hashes all of them."""

from pydantic import BaseModel, ConfigDict

from gsqflow.config.recipe import Quant
from gsqflow.config.schema import Chosen, Gguf
from gsqflow.config.schemes import Patterns, Schemes
from gsqflow.config.tensor_types import Entry


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Calibration(Settings):
    """What later jobs know of the calibration windows."""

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
    """The settings of a job that knows how its layer is quantized."""

    quant: Quant
    patterns: Patterns

    def schemes(self, chosen: Chosen) -> Schemes:
        """`chosen` holds what a target chose, if anything."""
        return Schemes(self.layer, self.quant, self.patterns).with_allocation(chosen)


class PackedLayers(Settings):
    """The settings of a job that reads packed layers."""

    layers: list[SchemeSettings]


class GgufSettings(Gguf):
    name: str = ""  # of the model
    plain: dict[str, str] = {}  # the unquantized types that are asked for, by parameter
    multi_token: str | None = None  # None leaves the choice to a size, if there is one
    patterns: list[Entry] = []  # those of `formats` that may bear on such blocks
