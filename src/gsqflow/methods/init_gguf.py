"""The quantized GGUF file that a run refines."""

from collections.abc import Iterable
from dataclasses import dataclass

from gsqflow.formats.weight import QuantizedWeight
from gsqflow.gguf.checkpoint import GgufCheckpoint
from gsqflow.models.block import Block, Parameters


@dataclass(frozen=True)
class InitGguf:
    """The weights of the file. Without a file, there are none."""

    file: GgufCheckpoint | None

    def weights(self, layer: int, linears: Iterable[str]) -> dict[str, QuantizedWeight]:
        """Return the file's own codes and scales."""
        if not self.file:
            return {}
        prefix, device = self.file.original.prefix(layer), self.file.original.device
        return {n: self.file.read_quantized(f"{prefix}{n}.weight", device) for n in linears}

    def fixed(self, block: Block, refined: Iterable[str]) -> Parameters:
        """Return the block's parameters that stay as the file has them."""
        if not self.file:
            return {}
        prefix, device = self.file.original.prefix(block.layer), self.file.original.device
        trained = {f"{name}.weight" for name in refined}
        names = (name for name, _ in block.module.named_parameters() if name not in trained)
        return {name: self.file.read(prefix + name, device=device) for name in names}
