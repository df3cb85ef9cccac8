"""The multiple-choice knapsack problem."""

from collections.abc import Sequence

import numpy as np

Options = Sequence[tuple[int, float]]  # each with its size and its cost


def cheapest_choice(items: Sequence[Options], budget: int, step: int = 1) -> list[int] | None:
    """Pick an option of each item, for the least cost within `budget`. None if nothing fits.

    After each item, only the partial choices that are cheaper than all smaller ones are kept. That
    is exact. With a larger `step`, only the cheapest stays of those within one step of sizes.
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
        if not len(order):
            return None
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
