"""What a target has to choose among, with the size and the measured KL of each choice."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gsqflow.config.groups import EXPERTS_DOWN, down_of
from gsqflow.config.recipe import Quant
from gsqflow.config.schema import MULTI_TOKEN, Chosen
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import EXPORTS, MLX
from gsqflow.export.gguf_file import gguf_bytes_besides
from gsqflow.export.hf import hf_bytes_besides
from gsqflow.export.hf_sizes import packed_entry_bytes
from gsqflow.export.mlx_layout import unheld_keys
from gsqflow.export.packed import table_keys
from gsqflow.formats.table import MXFP4, MXFP4_BITS, ROUNDED_TYPES, TYPES, allowed_types
from gsqflow.formats.widths import Width, stored_bits
from gsqflow.gguf.assembly import padded
from gsqflow.gguf.header import TensorPlace, read_header
from gsqflow.gguf.multi_token import multi_token_matrices, multi_token_types
from gsqflow.gguf.places import Placed, Places
from gsqflow.methods.allocation.choice import Item, Option, Place
from gsqflow.models.block import find_linears
from gsqflow.models.block_model import BlockModel
from gsqflow.planning.graph.allocation import AllocateSettings

UNROUNDED = "bf16"  # which leaves a base file's tensors as they are
# Where large blocks fit, `measure` leaves these types out. Each then costs a multiple of a measured
# one: the mean ratio of their squared errors on four matrices of granite-4.0-350m.
STAND_INS = {
    "iq4_nl": ("iq4_xs", 0.98),
    "q4_0": ("iq4_xs", 1.2),
    "q4_1": ("q4_k", 0.99),
    "q5_0": ("q5_k", 1.33),
    "q5_1": ("q5_k", 0.95),
}


@dataclass(frozen=True)
class _Tensors:
    """One module's matrices."""

    keys: list[str]  # in the source
    shapes: list[Sequence[int]]  # in the export
    scheme: Quant
    costs: dict[str, float]  # as measured, by the name of a type or by bits


def _with_stand_ins(measured: dict[str, float]) -> dict[str, float]:
    guessed = {
        n: ratio * measured[like] for n, (like, ratio) in STAND_INS.items() if like in measured
    }
    return guessed | measured


def _limited(tensors: _Tensors, listed: Sequence[str]) -> _Tensors:
    """Return the module with the costs of just the types that `gguf.types` allows it."""
    costs = _with_stand_ins(tensors.costs)
    allowed = allowed_types(math.gcd(*(width for _, width in tensors.shapes)), listed)
    if missing := [name for name in allowed if name not in costs]:
        raise GsqflowError(
            f"gguf.types: the stored measurement lacks {missing[0]} for {tensors.keys[0]}. Make it "
            "again with `gsqflow rerun CONFIG --stage measure`."
        )
    return replace(tensors, costs={name: costs[name] for name in allowed})


class SizeItems:
    """The items of `target_size`, whose sizes are the bytes that they take in the export."""

    def __init__(self, model: BlockModel, target: AllocateSettings, costs: dict[str, Any]) -> None:
        self._model, self._target, self._costs = model, target, costs
        self._export = EXPORTS[target.export]
        self._keys: set[str] = set()
        self._fixed: set[Place] = set()  # where the config leaves no choice
        self.items = [*self._tables(), *self._layers()]

    def other_bytes(self, scratch: Path) -> int:
        """Count the rest of the export: exactly for GGUF, and at most for a folder."""
        if gguf := self._target.gguf:
            return gguf_bytes_besides(self._model, self._keys, gguf.plain, gguf.name, scratch)
        left_out = unheld_keys(self._model) if self._export is MLX else set()
        return hf_bytes_besides(self._model, self._keys | left_out)

    def _tables(self) -> Iterator[Item]:
        model, target = self._model, self._target
        for name, fixed in target.tables.items():
            keys = table_keys(model, name, target.tied)
            shape, costs = model.checkpoint.shape(keys[0]), self._costs["tables"][name]
            yield self._item([(None, name)], [_Tensors(keys, [shape], target.quant, costs)], fixed)

    def _layers(self) -> Iterator[Item]:
        routed: dict[Place, _Tensors] = {}
        for settings in self._target.layers:
            layer, schemes = settings.layer, settings.schemes(Chosen())
            experts = self._model.experts(layer)
            names = [
                *find_linears(self._model.blocks[layer]),
                *([experts.local_name] if experts else []),
            ]
            chosen = schemes.chosen(names)
            groups = self._export.stored_alike(chosen)
            for group, modules in groups.items():
                tensors = [self._tensors(layer, name, chosen[name]) for name in modules]
                whole_layer = layer in self._target.fixed_layers
                fixed = chosen[modules[0]].format or schemes.fixed_bits(modules, whole_layer)
                is_routed = experts and group == experts.local_name
                if is_routed and not fixed and self._export.has_one_width_for_experts:
                    routed[layer, group] = tensors[0]
                else:
                    yield self._item([(layer, group)], tensors, fixed)
        if routed:
            yield self._item(list(routed), list(routed.values()), None)

    def _tensors(self, layer: int, name: str, scheme: Quant) -> _Tensors:
        model, costs = self._model, self._costs["layers"][str(layer)][name]
        if (experts := model.experts(layer)) and name == experts.local_name:
            down = self._down_costs(layer, name)
            costs = {choice: kl + down.get(choice, 0) for choice, kl in costs.items()}
            return _Tensors(experts.keys, [*experts.linear_shapes.values()], scheme, costs)
        key = model.source_key(layer, f"{name}.weight")
        return _Tensors([key], [model.checkpoint.shape(key)], scheme, costs)

    def _down_costs(self, layer: int | None, experts: str) -> dict[str, float]:
        """Return nothing for other modules, or if the measurement has all projections in one."""
        return self._costs["layers"].get(str(layer), {}).get(down_of(experts), {})

    def _item(self, places: list[Place], tensors: list[_Tensors], fixed: Width | None) -> Item:
        self._keys |= {key for module in tensors for key in module.keys}
        self._fixed.update(places if fixed else ())
        if not fixed and self._target.gguf and (listed := self._target.gguf.types):
            tensors = [_limited(module, listed) for module in tensors]
        measured = [name for name in tensors[0].costs if all(name in t.costs for t in tensors)]
        choices = [fixed] if fixed else [int(n) if n.isdecimal() else n for n in measured]
        return Item(
            places,
            [
                Option(
                    choice,
                    sum(self._size(module, choice) for module in tensors),
                    sum(t.costs[str(choice)] for t in tensors) if str(choice) in measured else None,
                )
                for choice in choices
            ],
        )

    def _size(self, tensors: _Tensors, choice: Width) -> int:
        if choice in TYPES:
            return sum(padded(TYPES[str(choice)].bytes_for(math.prod(s))) for s in tensors.shapes)
        scheme, key = tensors.scheme.with_bits(choice), max(tensors.keys, key=len)
        scale_bytes = self._model.checkpoint.dtype(key).itemsize
        return sum(
            scheme.packed_bytes(rows, width, scale_bytes) + packed_entry_bytes(key)
            for rows, width in tensors.shapes
        )


class CodeBitItems(SizeItems):
    """The items of `target_bits`, which counts the layers' stored codes alone, in bits."""

    def _size(self, tensors: _Tensors, choice: Width) -> int:
        return stored_bits(tensors.scheme.with_bits(choice).bits) * sum(
            map(math.prod, tensors.shapes)
        )


class BaseSizeItems(SizeItems):
    """The items of `target_size` for a converter's file, whose tensors decide the bytes."""

    def __init__(
        self,
        model: BlockModel,
        target: AllocateSettings,
        costs: dict[str, Any],
        places: Places,
        base: Path,
    ) -> None:
        super().__init__(model, target, costs)
        assert target.gguf
        singles = {item.places[0]: item for item in self.items}
        self._other_bytes, self.items = places.file_bytes, []
        for modules, tensors in places.joined():
            if modules[0] not in singles:
                continue
            costs_by_module = [{o.choice: o.kl for o in singles[name].options} for name in modules]
            options = []
            for choice in costs_by_module[0]:
                kind = TYPES[str(choice)]
                if any(choice not in by_choice for by_choice in costs_by_module) or any(
                    tensor.run % kind.block for tensor in tensors
                ):
                    continue
                size = sum(padded(kind.bytes_for(tensor.weights)) for tensor in tensors)
                kls = [kl for by_choice in costs_by_module if (kl := by_choice[choice]) is not None]
                options.append(Option(choice, size, sum(kls) if kls else None))
            stored = sum(padded(tensor.size) for tensor in tensors)
            is_mxfp4 = all(8 * tensor.size == MXFP4_BITS * tensor.weights for tensor in tensors)
            if is_mxfp4 and target.gguf.keep_mxfp4 and modules[0] not in self._fixed:
                self.items.append(Item([*modules], [*options, Option(MXFP4, stored, 0.0)]))
            else:
                self.items += self._with_down_apart(Item([*modules], options), tensors)
            self._other_bytes -= stored
        if matrices := multi_token_matrices(read_header(base).tensors, len(model.blocks)):
            self.items.append(self._multi_token(matrices))
            self._other_bytes -= sum(padded(place.size) for place in matrices.values())

    def other_bytes(self, scratch: Path) -> int:
        return self._other_bytes

    def _with_down_apart(self, item: Item, tensors: list[Placed]) -> list[Item]:
        """Give routed experts' down projections, which are a tensor, a choice of their own."""
        layer, name = place = item.places[0]
        if place in self._fixed or not (costs := _with_stand_ins(self._down_costs(layer, name))):
            return [item]
        down = [t for t in tensors if t.pieces[0].weight.endswith(f".{EXPERTS_DOWN}.weight")]
        others, own = [], []
        for option in item.options:
            kind, kl = TYPES[str(option.choice)], costs[str(option.choice)]
            size = sum(padded(kind.bytes_for(tensor.weights)) for tensor in down)
            own.append(Option(option.choice, size, kl))
            others.append(Option(option.choice, option.size - size, (option.kl or 0) - kl))
        return [Item([place], others), Item([(layer, down_of(name))], own)]

    def _multi_token(self, matrices: Mapping[str, TensorPlace]) -> Item:
        """These blocks change no logits, and can't be measured. They count as a mean layer."""
        gguf = self._target.gguf
        assert gguf

        def size(choice: str) -> int:
            types = multi_token_types(matrices, choice, gguf.patterns)
            sizes = {name: place.size for name, place in matrices.items()}
            sizes |= {n: TYPES[types[n]].bytes_for(math.prod(matrices[n].shape)) for n in types}
            return sum(map(padded, sizes.values()))

        if fixed := gguf.multi_token:
            return Item([(None, MULTI_TOKEN)], [Option(fixed, size(fixed), None)])
        options = [Option(n, size(n), self._mean_layer_kl(n)) for n in gguf.types or ROUNDED_TYPES]
        # No size chooses this one, but an earlier allocation may have it.
        options.append(Option(UNROUNDED, size(UNROUNDED), options[-1].kl))
        return Item([(None, MULTI_TOKEN)], options)

    def _mean_layer_kl(self, choice: str) -> float:
        layers, total = self._costs["layers"].values(), 0.0
        for costs in (_with_stand_ins(costs) for layer in layers for costs in layer.values()):
            name = choice
            while name in TYPES and name not in costs:
                name = TYPES[name].fallback
            total += costs.get(name, 0)
        return total / len(layers)
