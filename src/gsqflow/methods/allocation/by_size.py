"""Choosing how each tensor is stored, for the least sum of measured KL within some bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gsqflow.config.schema import Chosen
from gsqflow.formats.widths import Width
from gsqflow.methods.allocation.knapsack import cheapest_choice

Place = tuple[int | None, str]  # a layer and a name in it; the two tables are in no layer
SIZE_STEPS = 8192  # partial choices that are closer than this share of the budget count as one


@dataclass(frozen=True)
class Option:
    choice: Width  # a GGUF type, or bits
    size: int
    kl: float | None  # unknown for a fixed choice that wasn't measured


@dataclass(frozen=True)
class Item:
    """Tensors that are stored alike."""

    places: list[Place]
    options: list[Option]

    @property
    def useful(self) -> list[Option]:
        """Those that beat every smaller one, from the smallest up."""
        kept: list[Option] = []
        for option in sorted(self.options, key=lambda each: (each.size, each.kl or 0)):
            if not kept or (option.kl or 0) < (kept[-1].kl or 0):
                kept.append(option)
        return kept

    def note(self, taken: Option) -> str:
        useful = self.useful
        number, notes = useful.index(taken), []
        for each in (taken, *useful[max(0, number - 1) : number], *useful[number + 1 :][:1]):
            kl = "not measured" if each.kl is None else f"{each.kl:.2g}"
            notes.append(("" if each is taken else f"{each.choice}: ") + f"{each.size:,} B, {kl}")
        layers = {layer for layer, _ in self.places}
        shared = "for all layers, " if len(layers) > 1 else "for their one tensor, "
        return (shared if len(self.places) > 1 else "") + "; ".join(notes)


def least_size(items: Sequence[Item]) -> int:
    return sum(item.useful[0].size for item in items)


def choose_options(items: Sequence[Item], budget: int) -> list[Option]:
    """The budget is at least `least_size`."""
    useful = [item.useful for item in items]
    # Counted from each item's smallest, so that no partial choice leaves too little for the rest.
    beyond = [[(each.size - own[0].size, each.kl or 0.0) for each in own] for own in useful]
    spare = min(budget - least_size(items), sum(options[-1][0] for options in beyond))
    choices = cheapest_choice(beyond, spare, max(1, spare // SIZE_STEPS))
    assert choices is not None
    return [own[choice] for own, choice in zip(useful, choices, strict=True)]


def as_chosen(items: Sequence[Item], taken: Sequence[Option], key: str) -> Chosen:
    """`key` is `types` or `bits`."""
    values: dict[str, Any] = {key: {}}
    for item, option in zip(items, taken, strict=True):
        for layer, name in item.places:
            (values if layer is None else values[key].setdefault(layer, {}))[name] = option.choice
    return Chosen.model_validate(values)
