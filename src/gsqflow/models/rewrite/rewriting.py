"""The rewrite of one model: new channels for each space, and so each tensor's new values."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cache

import torch
from torch import Tensor

from gsqflow.models.block_model import BlockModel
from gsqflow.models.column_scales import by_mean, expected_squares
from gsqflow.models.rewrite.channels import Channels
from gsqflow.models.rewrite.families import Width, family_of
from gsqflow.models.rewrite.roles import FINAL, KEPT_EXPERTS, RESIDUAL, Space, end_roles, find_roles
from gsqflow.models.rewrite.statistics import Place, input_squares
from gsqflow.models.rewrite.widths import odd_widths
from gsqflow.models.shape import read_model_config
from gsqflow.models.sources.dequantize import MXFP4_CODES, MXFP4_SCALES

MXFP4_BLOCK, MXFP4_ONE = 32, 127  # its weights in a block, and the exponent of a scale of one
Splits = Mapping[str, Tensor]  # the channels that get a twin, by the name of their space


class Rewrite:
    def __init__(self, model: BlockModel, widths: Collection[Width], splits: Splits) -> None:
        """`widths` are those of `odd_widths` that are to be padded."""
        config = read_model_config(model.folder)
        self._model, self.checkpoint, self.family = model, model.checkpoint, family_of(config)
        odd = odd_widths(config)
        self._widths: dict[str, tuple[int, int]] = {name: odd[name] for name in widths}
        if "shared_experts" not in self.family.width_keys and "experts" in widths:
            self._widths["shared_experts"] = odd["experts"]
        roles = find_roles(model, self.family) | end_roles(model)
        self.roles = {
            key: role
            for key, role in roles.items()
            if any(space.width in self._widths for space in (role.reads, role.writes) if space)
        }
        self._splits, self._channels = splits, cache(self._new_channels)

    def costliest_channels(self, windows: Tensor) -> dict[str, Tensor]:
        """Return the `Splits` that fill the new widths, going by these tokens."""
        squares, readers = input_squares(self._model, windows), defaultdict(list)
        for key, role in self.roles.items():
            for expert in self._experts(key):
                # This leaves out routers, which aren't quantized, and what was never run.
                if role.reads and (key, expert) in squares:
                    readers[role.reads.of_expert(expert)].append((key, expert))
        costs: dict[Space, Tensor] = {}
        for space, places in readers.items():
            columns = torch.stack([self._column_squares(place) for place in places]).sum(0)
            own = by_mean(expected_squares(squares[places[0]]) * columns)
            # The residual stream has the same channels in all layers.
            space = RESIDUAL if space.width == "hidden" else space
            costs[space] = costs.get(space, 0) + own
        if self.family.keeps_experts:
            return {}
        return {
            space.name: each.argsort(descending=True, stable=True)[:added].int()
            for space, each in costs.items()
            if (added := self._grown(space.width, len(each)) - len(each))
        }

    def shape(self, key: str) -> list[int]:
        """Return the new shape of a tensor that has a role."""
        shape, role = [*self.checkpoint.shape(key)], self.roles[key]
        if role.writes:
            side = 1 if len(shape) == 3 else 0
            shape[side] = self._grown(role.writes.width, shape[side])
        if role.reads:
            shape[-1] = self._grown(role.reads.width, shape[-1])
        return shape

    def read(self, key: str, rows: range | None) -> Tensor:
        """Return the new values of a tensor that has a role, or some of its `rows`."""
        role, experts = self.roles[key], self._experts(key)
        wanted = slice(rows.start, rows.stop) if rows else slice(None)
        if role.reads == FINAL:
            table = self.checkpoint.read(key, rows).float()
            return self._channels(FINAL, table.shape[1]).columns(table)
        if role.is_gain and role.writes:
            gains = self._read((key, None)) + self.family.gain_offset
            return self._channels(role.writes, len(gains)).gains(gains) - self.family.gain_offset
        if experts == [None]:
            return self._new_values(key, None)[wanted]
        return torch.stack([self._new_values(key, expert) for expert in experts[wanted]])

    def kept_shape(self, key: str) -> list[int]:
        """Return the new shape of something that is stored for gpt-oss's experts."""
        match = KEPT_EXPERTS.fullmatch(key)
        assert match
        count, first, *rest = self.checkpoint.stored[key].shape
        outputs, inputs = ("hidden", "experts")[:: 1 if match["stack"] == "down" else -1]
        if match["part"] is None:
            return [count, self._grown(inputs, first), self._grown(outputs, rest[0])]
        if match["part"] in (MXFP4_CODES, MXFP4_SCALES):
            rest[0] = self._grown(inputs, rest[0] * MXFP4_BLOCK) // MXFP4_BLOCK
        return [count, self._grown(outputs, first), *rest]

    def read_kept(self, key: str, rows: range | None) -> Tensor:
        """Return what is stored for some experts, with zeros added. Gates and ups alternate."""
        stored = self.checkpoint.read_stored(key, rows)
        # The smallest scale would be a subnormal number, which some CPUs multiply slowly.
        filling = MXFP4_ONE if key.endswith(MXFP4_SCALES) else 0
        padded = stored.new_full([len(stored), *self.kept_shape(key)[1:]], filling)
        padded[*map(slice, stored.shape)] = stored
        return padded

    def _new_values(self, key: str, expert: int | None) -> Tensor:
        role, values = self.roles[key], self._read((key, expert))
        if role.reads:
            values = self._channels(role.reads.of_expert(expert), values.shape[1]).columns(values)
        if role.writes:
            parts = values.chunk(len(role.powers))
            channels = self._channels(role.writes.of_expert(expert), len(parts[0]))
            values = torch.cat([*map(channels.rows, parts, role.powers)])
        return values

    def _new_channels(self, space: Space, width: int) -> Channels:
        """A wider stream is also made larger, which keeps its mean square.

        So the norms' epsilon stays right, for the norms within attention too. Kept experts rule
        that out.
        """
        padded = self._grown(space.width, width)
        if space.width != "hidden":
            return Channels.padded(width, padded, self._splits.get(space.name))
        growth = 1.0 if self.family.keeps_experts else (padded / width) ** 0.5
        scales = {RESIDUAL: 1 / growth, FINAL: 1.0 if self.family.embeds_times_root else growth}
        return Channels.padded(width, padded, self._splits.get(RESIDUAL.name), scales.get(space, 1))

    def _column_squares(self, place: Place) -> Tensor:
        """Return each column's sum of squares, over rows of one size: each has its own scales."""
        return torch.nn.functional.normalize(self._read(place), dim=1).square().sum(0)

    def _grown(self, kind: str, size: int) -> int:
        """Return what becomes of a multiple of a width, such as Gemma 4's doubled MLP."""
        width, padded = self._widths.get(kind, (1, 1))
        return size // width * padded

    def _experts(self, key: str) -> list[int | None]:
        """Return the experts of a stack, and for any other tensor just None."""
        shape = self.checkpoint.shape(key)
        return [*range(shape[0])] if len(shape) == 3 else [None]

    def _read(self, place: Place) -> Tensor:
        key, expert = place
        if expert is None:
            return self.checkpoint.read(key).float()
        return self.checkpoint.read(key, range(expert, expert + 1))[0].float()
