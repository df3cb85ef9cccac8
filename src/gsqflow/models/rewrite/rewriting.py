"""The rewrite of one model: new channels for each space, and so each tensor's new values."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gsqflow.models.block_model import BlockModel
from gsqflow.models.rewrite.channels import Channels, Usage
from gsqflow.models.rewrite.families import Width, family_of
from gsqflow.models.rewrite.roles import (
    FINAL,
    KEPT_EXPERTS,
    RESIDUAL,
    Space,
    end_roles,
    find_roles,
)
from gsqflow.models.rewrite.statistics import Place, input_squares
from gsqflow.models.rewrite.widths import odd_widths
from gsqflow.models.shape import read_model_config
from gsqflow.models.sources.dequantize import MXFP4_CODES, MXFP4_SCALES

TABLE_ROWS = 4096  # which are rewritten at a time
MXFP4_BLOCK, MXFP4_ONE = 32, 127  # its weights in a block, and the exponent of a scale of one


class Rewrite:
    def __init__(self, model: BlockModel, widths: Collection[Width], windows: Tensor) -> None:
        """Choose the new channels. `widths` are those of `odd_widths` that are to be padded."""
        config = read_model_config(model.folder)
        self._model, self._checkpoint, self.family = model, model.checkpoint, family_of(config)
        odd = odd_widths(config)
        self._widths: dict[str, tuple[int, int]] = {name: odd[name] for name in widths}
        if "shared_experts" not in self.family.width_keys and "experts" in widths:
            self._widths["shared_experts"] = odd["experts"]
        self.roles = find_roles(model, self.family)
        readers = self._readers()
        usages = self._usages(readers, input_squares(model, windows))

        self._channels = self._stream_channels(usages)
        for space, places in readers.items():
            width = self._checkpoint.shape(places[0][0])[-1]
            self._channels |= self._block_channels(space, width, usages.get(space))
        if "hidden" in widths:
            self.roles |= end_roles(model)

    def shape(self, key: str) -> list[int]:
        """Return the new shape of a tensor that has a role."""
        shape, role, expert = [*self._checkpoint.shape(key)], self.roles[key], self._experts(key)[0]
        if role.writes:
            rows = len(self._channels[role.writes.of_expert(expert)].sources)
            shape[0 if expert is None else 1] = len(role.powers) * rows
        if role.reads:
            shape[-1] = len(self._channels[role.reads.of_expert(expert)].sources)
        return shape

    def read(self, key: str) -> Iterator[Tensor]:
        """Yield the new values of a tensor that has a role, in parts along its first dimension."""
        role = self.roles[key]
        if role.reads == FINAL:
            rows = range(self._checkpoint.shape(key)[0])
            for start in rows[::TABLE_ROWS]:
                table = self._model.read_rows(key, rows[start : start + TABLE_ROWS])
                yield self._channels[FINAL].columns(table.cpu())
        elif role.is_gain and role.writes:
            yield self._new_gains(key, self._channels[role.writes])
        else:
            for expert in self._experts(key):
                values = self._read((key, expert))
                if role.reads:
                    values = self._channels[role.reads.of_expert(expert)].columns(values)
                if role.writes:
                    channels = self._channels[role.writes.of_expert(expert)]
                    parts = values.chunk(len(role.powers))
                    values = torch.cat([*map(channels.rows, parts, role.powers)])
                yield values

    def kept_shape(self, key: str) -> list[int]:
        """Return the new shape of something that is stored for gpt-oss's experts."""
        match = KEPT_EXPERTS.fullmatch(key)
        assert match
        count, first, *rest = self._checkpoint.stored[key].shape
        outputs, inputs = ("hidden", "experts")[:: 1 if match["stack"] == "down" else -1]
        if match["part"] is None:
            return [count, self._grown(inputs, first), self._grown(outputs, rest[0])]
        if match["part"] in (MXFP4_CODES, MXFP4_SCALES):
            rest[0] = self._grown(inputs, rest[0] * MXFP4_BLOCK) // MXFP4_BLOCK
        return [count, self._grown(outputs, first), *rest]

    def read_kept(self, key: str) -> Iterator[Tensor]:
        """Yield what is stored for each expert, with zeros added. Gates and ups alternate there."""
        count, *shape = self.kept_shape(key)
        for expert in range(count):
            (stored,) = self._checkpoint.read_stored(key, range(expert, expert + 1))
            # The smallest scale would be a subnormal number, which some CPUs multiply slowly.
            padded = stored.new_full(shape, MXFP4_ONE if key.endswith(MXFP4_SCALES) else 0)
            padded[*map(slice, stored.shape)] = stored
            yield padded

    def _readers(self) -> dict[Space, list[Place]]:
        readers = defaultdict(list)
        for key, role in self.roles.items():
            if role.reads:
                for expert in self._experts(key):
                    readers[role.reads.of_expert(expert)].append((key, expert))
        return readers

    def _usages(
        self, readers: dict[Space, list[Place]], squares: dict[Place, Tensor]
    ) -> dict[Space, Usage]:
        """Return how each space is used, unless it was never run, or is read by kept experts."""
        usages = {}
        for space, places in readers.items():
            # This leaves out routers, which aren't quantized.
            if measured := [place for place in places if place in squares]:
                columns = torch.stack([self._column_squares(place) for place in measured]).sum(0)
                usages[space] = Usage(squares[measured[0]], columns)
        return usages

    def _column_squares(self, place: Place) -> Tensor:
        """Return each column's sum of squares, over rows of one size: each has its own scales."""
        return torch.nn.functional.normalize(self._read(place), dim=1).square().sum(0)

    def _stream_channels(self, usages: dict[Space, Usage]) -> dict[Space, Channels]:
        """Return the channels of the residual stream, which all layers share, and of the tables.

        A wider stream is also made larger, which keeps its mean square. So the norms' epsilon
        stays right, for the norms within attention too. Kept experts rule out that and splitting.
        """
        width = self._model.width
        padded = self._grown("hidden", width)
        costs, growth = None, 1.0
        if not self.family.keeps_experts:
            normed = [usage.costs for space, usage in usages.items() if space.kind == "normed"]
            costs, growth = torch.stack(normed).sum(0), (padded / width) ** 0.5
        channels = Channels.padded(width, padded, costs)
        tables = channels.scaled(1.0 if self.family.embeds_times_root else growth)
        return {RESIDUAL: channels.scaled(1 / growth), FINAL: tables}

    def _block_channels(
        self, space: Space, width: int, usage: Usage | None
    ) -> dict[Space, Channels]:
        """Return the channels of a space within a block, and of any that must match it."""
        scales = usage.scales if usage else torch.ones(width)
        if space.kind == "normed":
            channels = self._channels[RESIDUAL].scaled(scales)
            return {space: self._fitted(f"{space.owner}.weight", channels) if usage else channels}
        if space.kind == "heads":
            config = self._model.config
            heads, sets = config.num_attention_heads, config.num_key_value_heads
            # The heads that share their values must share their scales.
            shared = scales.view(sets, heads // sets, -1).log().mean(1, keepdim=True).exp()
            return {
                replace(space, kind="values"): Channels.unpadded(shared.flatten()),
                space: Channels.unpadded(shared.repeat(1, heads // sets, 1).flatten()),
            }
        costs = usage.costs if usage else None
        return {space: Channels.padded(width, self._grown(space.kind, width), costs).scaled(scales)}

    def _fitted(self, key: str, channels: Channels) -> Channels:
        """Adjust the scales, so that the columns make up for the rounding of a norm's gains."""
        offset = self.family.gain_offset
        exact = self._new_gains(key, channels)
        rounded = exact.to(self._checkpoint.dtype(key)).float()
        errors = ((exact + offset) / (rounded + offset)).nan_to_num(1, 1, 1)
        return replace(channels, scales=channels.scales * errors)

    def _new_gains(self, key: str, channels: Channels) -> Tensor:
        offset = self.family.gain_offset
        return channels.gains(self._read((key, None)) + offset) - offset

    def _grown(self, kind: str, size: int) -> int:
        """Return what becomes of a multiple of a width, such as Gemma 4's doubled MLP."""
        width, padded = self._widths.get(kind, (1, 1))
        return size // width * padded

    def _experts(self, key: str) -> list[int | None]:
        """Return the experts of a stack, and for any other tensor just None."""
        shape = self._checkpoint.shape(key)
        return [*range(shape[0])] if len(shape) == 3 else [None]

    def _read(self, place: Place) -> Tensor:
        key, expert = place
        if expert is None:
            return self._checkpoint.read(key).float()
        return self._checkpoint.read(key, range(expert, expert + 1))[0].float()
