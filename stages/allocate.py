"""Choose each group's bits, for the least sum of the probes' KL within the budget."""

from collections import defaultdict
from typing import Any

from gsqflow.config import allocation_file
from gsqflow.errors import GsqflowError
from gsqflow.formats.widths import stored_bits
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.methods.allocation.knapsack import cheapest_choice
from gsqflow.pipeline.budget import budget_bits


def run(job: JobIO) -> Metrics:
    groups, target = all_groups(job), job.settings["target_bits"]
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

    table: dict[int, dict[str, Any]] = defaultdict(dict)
    for (layer, name), own, choice in zip(groups, costs, choices, strict=True):
        table[layer][name] = list(own)[choice]
    notes = {place: note(group) for place, group in groups.items()}
    allocation_file.write_allocation(job.folder / allocation_file.NAME, table, notes)
    sizes, kls = zip(*(options[n] for options, n in zip(items, choices, strict=True)), strict=True)
    return {"mean_bits": sum(sizes) / weights, "summed_kl": sum(kls)}


def all_groups(job: JobIO) -> dict[tuple[int, str], dict[str, Any]]:
    groups = {
        (int(layer), name): group
        for layer in job.job.reads
        for name, group in job.record(layer).metrics["groups"].items()
    }
    shape = job.spec.model.shape
    for layer, bits in job.settings["expert_bits"].items():
        assert shape.experts
        weights = shape.experts.count * shape.expert_weights
        groups[int(layer), shape.experts.module] = {"weights": weights, "bits": bits, "kl": {}}
    return dict(sorted(groups.items(), key=lambda item: item[0][0]))


def note(group: dict[str, Any]) -> str:
    measured = ", ".join(f"{kl:.3g} at {bits}" for bits, kl in group["kl"].items())
    return f"{group['weights']:,} weights; {measured or 'not measured'}"
