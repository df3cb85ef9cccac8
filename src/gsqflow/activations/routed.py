"""The inputs of a layer's routed experts on disk, from which each shard reads its own tokens."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from gsqflow.activations.arrays import ORIGINAL, QUANTIZED
from gsqflow.activations.power import channel_power, token_power
from gsqflow.activations.sets import StateStream
from gsqflow.activations.shares import BLOCK_OUTPUT, Shares, shares_at
from gsqflow.models.block import Routing
from gsqflow.models.experts.routing import Dispatch

CHOSEN, GATES, POWER, CHANNELS, SUMS = "chosen", "gates", "token_power", "channel_power", "row_sums"


@dataclass(frozen=True)
class ShardBatch:
    """The tokens of some sequences that are routed to a shard."""

    sequences: Sequence[int]
    dispatch: Dispatch
    quantized: Tensor  # the inputs of the dispatch's tokens
    original: Tensor | None
    power: Tensor  # of those tokens in the residual stream, to which the experts add
    shares: Tensor  # theirs, of what the layer's output does to the model
    chosen: Tensor  # and the router's choices for them
    gates: Tensor


class RoutedTokens:
    """Both streams' inputs, routed as on the quantized one, as the finished model will do."""

    def __init__(self, streams: list[StateStream], shares: Shares) -> None:
        """The original stream comes first, and has the routing. Equal streams are stored once."""
        self._streams, self._original = streams, streams[0]
        self.streams_differ = len(streams) > 1
        self.sequences, self.length = self._original.shape[:2]
        self.dtype, self._shares = self._original.dtype, shares

    @property
    def choices(self) -> int:
        """The number of experts that each token goes to."""
        return self._original.side[CHOSEN].shape[-1]

    @classmethod
    def open(cls, folder: Path, device: torch.device, streams_differ: bool, shares: Shares) -> Self:
        return cls([StateStream(path, device) for path in _paths(folder, streams_differ)], shares)

    @classmethod
    def create(cls, folder: Path, like: StateStream, width: int, streams_differ: bool) -> Self:
        return cls([like.create_alike(path, width) for path in _paths(folder, streams_differ)], {})

    @contextmanager
    def writing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for stream in self._streams:
                stack.enter_context(stream.writing())
            yield

    def write(
        self,
        sequences: Sequence[int],
        residual: Tensor,
        original: Routing,
        quantized: Routing,
        name: str,
    ) -> None:
        def by_sequence(values: Tensor) -> Tensor:
            return values.reshape(len(sequences), self.length, -1)

        for stream, routing in zip(self._streams, (original, quantized), strict=False):
            stream.write(sequences, inputs := by_sequence(routing.inputs), name)
            stream.write_side(sequences, {SUMS: stream.row_sums(inputs)}, name, exact=True)
        # Experts that are narrower than the stream don't put out its channels, so all count alike.
        channels, width = channel_power(residual), original.inputs.shape[-1]
        if channels.shape[1] != width:
            channels = channels.new_ones(len(sequences), width)
        side = {
            CHOSEN: by_sequence(quantized.chosen),
            GATES: by_sequence(quantized.gates),
            POWER: token_power(residual),
            CHANNELS: channels,
        }
        self._original.write_side(sequences, side, name, exact=True)

    def channel_powers(self, sequences: Sequence[int]) -> Tensor:
        return self._original.side[CHANNELS].read(sequences)

    def batches(
        self, sequences: Sequence[int], experts: range, with_original: bool = True
    ) -> Iterator[ShardBatch]:
        """Yield the experts' tokens a pass at a time, leaving out passes that have none."""
        streams = self._streams if with_original else self._streams[-1:]
        for taken in self._original.passes(sequences):
            chosen, gates, power = (
                self._original.side[name].read(taken).flatten(0, 1)
                for name in (CHOSEN, GATES, POWER)
            )
            shares = shares_at(self._shares, BLOCK_OUTPUT, taken)
            shares = torch.ones_like(power) if shares is None else shares
            dispatch = Dispatch.of(chosen.long(), gates, experts)
            if len(tokens := dispatch.tokens):
                inputs = [self._rows(stream, taken, tokens) for stream in streams]
                yield ShardBatch(
                    taken,
                    dispatch,
                    quantized=inputs[-1],
                    original=inputs[0] if with_original else None,
                    power=power[tokens],
                    shares=shares.flatten()[tokens],
                    chosen=chosen[tokens].long(),
                    gates=gates[tokens],
                )

    def _rows(self, stream: StateStream, sequences: Sequence[int], tokens: Tensor) -> Tensor:
        parts = []
        for index, sums in enumerate(stream.side[SUMS].read(sequences)):
            if len(rows := tokens[tokens // self.length == index] % self.length):
                parts.append(stream.read_rows(sequences[index], rows, sums[rows]))
        return torch.cat(parts)


def _paths(folder: Path, streams_differ: bool) -> list[Path]:
    return [folder / ORIGINAL, folder / QUANTIZED] if streams_differ else [folder / ORIGINAL]
