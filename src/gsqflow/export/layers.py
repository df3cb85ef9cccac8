"""A packed layer, and where its tensors belong among the source's keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gsqflow.config.recipe import Quant
from gsqflow.config.schemes import Schemes
from gsqflow.models.block_model import BlockModel
from gsqflow.models.experts.routed import Experts, expert_name
from gsqflow.models.sources.checkpoint import Checkpoint, Overlay


@dataclass(frozen=True)
class PackedLayer:
    model: BlockModel
    schemes: Schemes
    tensors: Checkpoint  # by name within the block

    @property
    def number(self) -> int:
        return self.schemes.layer

    @cached_property
    def experts(self) -> Experts | None:
        """The layer's routed experts, if they are quantized."""
        experts = self.model.experts(self.number)
        return experts if experts and self.scheme(experts.local_name) else None

    @cached_property
    def expert_keys(self) -> dict[str, str]:
        """The export's key for each expert's linears, by their keys in the packed layer."""
        if not (experts := self.experts):
            return {}
        # A source that stacks its experts has no keys for them, so they go below its block's.
        marker = f".{self.number}."
        block = experts.keys[0].partition(marker)[0] + marker
        names = {
            place: f"{expert_name(experts.local_name, *place)}.weight" for place in experts.places
        }
        return {name: experts.linear_keys.get(place, block + name) for place, name in names.items()}

    @cached_property
    def other_keys(self) -> dict[str, str]:
        """The export's key for each other linear and each norm, by their keys in the layer."""
        names = (name for name in self.tensors.keys if name not in self.expert_keys)
        return {name: self.model.source_key(self.number, name) for name in names}

    @property
    def linears(self) -> list[str]:
        """The quantized linears that are no experts', in the block's order."""
        names = (name for name, _ in self.model.blocks[self.number].named_modules())
        return [name for name in names if f"{name}.weight" in self.tensors.quantized]

    @property
    def replaced(self) -> set[str]:
        """The source's keys that this layer stands in for."""
        return {*self.other_keys.values(), *(self.experts.keys if self.experts else ())}

    def scheme(self, module: str) -> Quant | None:
        return self.schemes.of(module)


def with_layers(base: Checkpoint, layers: Sequence[PackedLayer]) -> Checkpoint:
    """Return what an export of these layers would hold, without writing one."""
    added = {
        key: (layer.tensors, name)
        for layer in layers
        for name, key in (layer.other_keys | layer.expert_keys).items()
    }
    return Overlay(base, set().union(*(layer.replaced for layer in layers)), added)
