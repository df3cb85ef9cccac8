"""Choosing how each tensor is stored, for the least sum of measured KL within a budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gsqflow.config.schema import Chosen
from gsqflow.formats.widths import Width

Place = tuple[int | None, str]  # a layer and a name in it; the two tables are in no layer
Options = Sequence[tuple[int, float]]  # each with its size and its cost
SIZE_STEPS = 8192  # partial choices that are closer than this fraction of the budget count as one


@dataclass(frozen=True)
class Option:
    choice: Width  # a GGUF type, or bits
    size: int  # in the budget's unit: bytes for `target_size`, code bits for `target_bits`
    kl: float | None  # unknown for a fixed choice that wasn't measured


@dataclass(frozen=True)
class Item:
    """Tensors that are stored alike."""

    places: list[Place]
    options: list[Option]

    @property
    def useful(self) -> list[Option]:
        """The options that beat every smaller one, from the smallest up."""
        kept: list[Option] = []
        for option in sorted(self.options, key=lambda option: (option.size, option.kl or 0)):
            if not kept or (option.kl or 0) < (kept[-1].kl or 0):
                kept.append(option)
        return kept


def least_size(items: Sequence[Item]) -> int:
    return sum(item.useful[0].size for item in items)


def choose_options(items: Sequence[Item], budget: int, exact: bool = False) -> list[Option]:
    """Pick an option of each item, within a budget of at least `least_size`.

    An exact solution is quick only for sizes with a large common divisor, as code bits have.
    """
    useful = [item.useful for item in items]
    # Counted from each item's smallest, so that no partial choice leaves too little for the rest.
    upgrades = [
        [(option.size - options[0].size, option.kl or 0.0) for option in options]
        for options in useful
    ]
    spare = min(budget - least_size(items), sum(options[-1][0] for options in upgrades))
    choices = cheapest_choice(upgrades, spare, 1 if exact else max(1, spare // SIZE_STEPS))
    return [options[choice] for options, choice in zip(useful, choices, strict=True)]


def cheapest_choice(items: Sequence[Options], budget: int, step: int = 1) -> list[int]:
    """Solve the multiple-choice knapsack problem: pick the cheapest options within `budget`.

    The smallest ones must fit. After each item, only the partial choices that are cheaper than all
    smaller ones are kept, which is exact. A larger `step` keeps one for each such step of sizes.
    """
    sizes, costs = np.zeros(1, np.int64), np.zeros(1)
    trail = []
    for options in items:
        option_sizes, option_costs = map(np.array, zip(*options, strict=True))
        sizes, costs = (
            np.add.outer(sizes, option_sizes).ravel(),
            np.add.outer(costs, option_costs).ravel(),
        )
        order = np.lexsort((costs, sizes))
        order = order[sizes[order] <= budget]
        best_before = np.minimum.accumulate(np.concatenate([[np.inf], costs[order][:-1]]))
        kept = order[costs[order] < best_before]
        is_last = np.diff(sizes[kept] // step, append=np.inf) > 0
        is_last[0] = True  # the smallest may be the only one that still fits later
        kept = kept[is_last]
        sizes, costs = sizes[kept], costs[kept]
        trail.append(kept)

    place, choices = len(sizes) - 1, []
    for options, kept in zip(reversed(items), reversed(trail), strict=True):
        place, choice = divmod(int(kept[place]), len(options))
        choices.append(choice)
    return choices[::-1]


def as_chosen(items: Sequence[Item], taken: Sequence[Option], key: str) -> Chosen:
    """Return the options as an allocation, with the layers' under `key`: `types` or `bits`."""
    values: dict[str, Any] = {key: {}}
    for item, option in zip(items, taken, strict=True):
        for layer, name in item.places:
            (values if layer is None else values[key].setdefault(layer, {}))[name] = option.choice
    return Chosen.model_validate(values)
