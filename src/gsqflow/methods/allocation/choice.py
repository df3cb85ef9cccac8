"""Choosing each group's bits, for the least sum of the probes' KL within the budget."""

from collections.abc import Mapping
from typing import Any

from gsqflow.errors import GsqflowError
from gsqflow.formats.widths import Width, budget_bits, stored_bits
from gsqflow.methods.allocation.knapsack import cheapest_choice

GroupName = tuple[int, str]  # a layer, and the name of a group of its linears
Group = dict[str, Any]  # as a probe measures it: `weights`, any fixed `bits`, and the `kl` by bits


def choose_bits(
    groups: Mapping[GroupName, Group], target: float
) -> tuple[dict[GroupName, Width], dict[str, float]]:
    """Return the bits, and what they come to."""
    # A group whose bits are fixed has one option, which costs nothing.
    costs = [
        {int(bits): kl for bits, kl in group["kl"].items()} or {group["bits"]: 0.0}
        for group in groups.values()
    ]
    items = [
        [(stored_bits(bits) * group["weights"], kl) for bits, kl in own.items()]
        for group, own in zip(groups.values(), costs, strict=True)
    ]
    weights = sum(group["weights"] for group in groups.values())
    choices = cheapest_choice(items, budget_bits(target, weights))
    if choices is None:
        least = sum(min(options)[0] for options in items) / weights
        raise GsqflowError(f"target_bits is {target:g}, but this config needs {least:.4f}.")
    chosen: dict[GroupName, Width] = {
        place: list(own)[choice] for place, own, choice in zip(groups, costs, choices, strict=True)
    }
    sizes, kls = zip(*(options[n] for options, n in zip(items, choices, strict=True)), strict=True)
    return chosen, {"mean_bits": sum(sizes) / weights, "summed_kl": sum(kls)}
