"""A 4-bit copy of a model's blocks, to write text with where the model doesn't fit the GPU.

Every token needs every block. The copy takes under a third of their room, and whatever of it still
doesn't fit is uploaded from the host's memory, and not read from the model's files.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor, nn

from gsqflow.device import free_bytes
from gsqflow.models.block_model import BlockModel
from gsqflow.models.experts.routing import Stacks
from gsqflow.models.patching import forwarding

GROUP, HIGHEST = 32, 15


class Rounded:
    """A matrix or a stack, in groups that have 16 levels from their least to their greatest."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, reserve: int) -> None:
        """It stays on the GPU if that leaves `reserve` bytes free there."""
        self._shape, self._device = weight.shape, weight.device
        groups = nn.functional.pad(weight.flatten(), (0, -weight.numel() % GROUP)).view(-1, GROUP)
        lows = groups.amin(1, keepdim=True).to(dtype)
        steps = ((groups.amax(1, keepdim=True) - lows) / HIGHEST).clamp_min(1e-12).to(dtype)
        codes = groups.sub_(lows).div_(steps).round_().clamp_(0, HIGHEST).to(torch.uint8)
        del groups
        first, second = codes.chunk(2, 1)
        parts = first | (second << 4), steps, lows
        self._parts = [part if free_bytes(self._device) > reserve else part.cpu() for part in parts]

    def values(self) -> Tensor:
        packed, steps, lows = (part.to(self._device) for part in self._parts)
        codes = torch.cat([packed & HIGHEST, packed >> 4], 1)
        return torch.addcmul(lows, codes, steps).flatten()[: self._shape.numel()].view(self._shape)


@contextmanager
def rounded_blocks(model: BlockModel, dtype: torch.dtype, reserve: int) -> Iterator[None]:
    """Hold all blocks, with their linears and experts rounded, and `reserve` bytes left free."""
    zero = torch.zeros((), dtype=dtype, device=model.device)
    with ExitStack() as stack:
        for layer in range(len(model.blocks)):
            block = stack.enter_context(model.block(layer))
            for linear in block.linears.values():
                rounded = Rounded(linear.weight, dtype, reserve)
                linear.weight.data = zero.expand(linear.weight.shape)
                stack.enter_context(forwarding(linear, partial(_linear, linear, rounded)))
            if experts := block.experts:
                by_slice = {
                    numbers: {
                        n: Rounded(w, dtype, reserve) for n, w in experts.read(numbers).items()
                    }
                    for numbers in experts.slices
                }
                stack.enter_context(patch.object(experts, "read", partial(_stacks, by_slice)))
        yield


def _linear(linear: nn.Linear, weight: Rounded, inputs: Tensor) -> Tensor:
    return nn.functional.linear(inputs, weight.values(), linear.bias)


def _stacks(by_slice: dict[range, dict[str, Rounded]], numbers: range) -> Stacks:
    return {name: stack.values() for name, stack in by_slice[numbers].items()}
