"""The `targets` and `ignore` of an hf export, in terms that serving engines' modules match too.

Each engine prefixes the modules' names in its own way, so the patterns go by suffix. SGLang
refuses a module that is neither targeted nor ignored, so between them they name every matrix.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain

from torch import nn

from gsqflow.config.groups import FUSED, grouped
from gsqflow.config.recipe import Quant
from gsqflow.config.values import ROW
from gsqflow.export.packed import PackedLayer, PackedParts
from gsqflow.formats.widths import stored_bits
from gsqflow.models.block_model import BlockModel

Packing = tuple[int, int | str]  # stored bits, and the group size
Patterns = dict[Packing | None, list[str]]  # None stands for dense
ANY_PREFIX = r"re:(.*\.)?"
# Engines differ in what they call the module around the experts, and the linears of an expert.
EXPERTS = r"(\w+\.)?experts\.\d+\.\w+"
WRAPPERS = ("model", "language_model")  # which an engine may put around any model


def module_patterns(packed: PackedParts) -> tuple[dict[Packing, list[str]], list[str]]:
    """Return the targets of each packing, and what to ignore."""
    patterns = _within_layers(packed.original, packed.layers)
    for head in packed.tables:
        name = head.parameters[0].split(".")[-2]
        patterns[_packing(head.scheme)].append(f"re:.*{name}$")
    targets = {packing: names for packing, names in patterns.items() if packing}
    outside = _outside_layers(packed, list(chain(*targets.values())))
    return targets, outside + patterns[None]


def _packing(scheme: Quant | None) -> Packing | None:
    return (stored_bits(scheme.bits), scheme.group_within(0) or ROW) if scheme else None


def _within_layers(model: BlockModel, layers: Sequence[PackedLayer]) -> Patterns:
    owners: dict[tuple[Packing | None, str], list[str]] = defaultdict(list)
    # Routed experts go first: transformers gives them the first scheme whose targets say "experts".
    for layer in layers:
        if experts := model.experts(layer.number):
            packing = _packing(layer.schemes.of(experts.local_name))
            owners[packing, EXPERTS].append(str(layer.number))
    for layer in layers:
        for packing, pattern in _linear_patterns(layer):
            owners[packing, pattern].append(str(layer.number))
    blocks = re.escape(model.blocks_name.rpartition(".")[2])
    patterns: Patterns = defaultdict(list)
    for (packing, pattern), numbers in owners.items():
        patterns[packing].append(rf"{ANY_PREFIX}{blocks}\.({'|'.join(numbers)})\.{pattern}$")
    return patterns


def _linear_patterns(layer: PackedLayer) -> Iterator[tuple[Packing | None, str]]:
    """Yield a pattern for each linear, or one for those that an engine fuses and are stored alike.

    That names the fused module, since not all of SGLang's models look for the parts. And it names
    parts that the layer lacks, such as Gemma 4's `v_proj`, since engines look for those too.
    """
    packed = layer.linears
    for group, names in grouped(_matrices(layer.model.blocks[layer.number])).items():
        packings = {
            name: _packing(layer.schemes.of(name) if name in packed else None) for name in names
        }
        parent, dot, fused = group.rpartition(".")
        if fused in FUSED and len(set(packings.values())) == 1:
            spellings = "|".join([*FUSED[fused], fused])
            yield packings[names[0]], f"{re.escape(parent + dot)}({spellings})"
        else:
            yield from ((packing, re.escape(name)) for name, packing in packings.items())


def _outside_layers(packed: PackedParts, targets: list[str]) -> list[str]:
    """Return what to ignore of towers, heads and the layers that have nothing packed."""
    model, layers = packed.original, packed.layers
    carried = (key for key in packed.carried_keys() if len(model.checkpoint.shape(key)) > 1)
    names = [*_matrices(model.model), *(key.removesuffix(".weight") for key in carried)]
    packed_keys = [
        *(model.prefix(layer.number) + name for layer in layers for name in layer.tensors.keys),
        *(key for layer in layers for key in layer.keys.values()),
    ]
    inside = tuple({"".join(re.split(r"(\.\d+\.)", key)[:2]) for key in packed_keys})
    heads = [name for head in packed.tables for name in (*head.parameters, *head.replaced)]
    names = [n for n in names if not n.startswith(inside) and f"{n}.weight" not in heads]
    words = {word for key in packed_keys + heads for word in key.split(".") if not word.isdecimal()}
    words |= {*WRAPPERS, *(str(layer.number) for layer in layers)}
    # An engine translates whole names into its own, which keeps a renamed tower from the targets.
    targeted = re.compile("|".join(target.removeprefix("re:") for target in targets))
    return list(
        dict.fromkeys([*(_widest(n, words) for n in names), *filter(targeted.match, names)])
    )


def _widest(name: str, packed_words: Collection[str]) -> str:
    """Match the widest module around a dense one that no packed module's name has in it."""
    words = name.split(".")
    for number, word in enumerate(words):
        if word not in packed_words:
            module = f"{words[number - 1]}.{word}" if word.isdecimal() else word
            return rf"{ANY_PREFIX}{re.escape(module)}(\..+)?$"
    return name


def _matrices(module: nn.Module) -> list[str]:
    weights = ((name, getattr(inner, "weight", None)) for name, inner in module.named_modules())
    return [name for name, weight in weights if getattr(weight, "ndim", 0) > 1]
