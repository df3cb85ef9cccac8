"""Choose each group's bits, for the least sum of the probes' KL within the budget."""

from collections import defaultdict
from typing import Any

from gsqflow.config import allocation_file
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.methods.allocation.choice import Group, GroupName, choose_bits
from gsqflow.pipeline.stages.budget import AllocateSettings


def run(settings: AllocateSettings, io: JobIO) -> Metrics:
    groups = all_groups(settings, io)
    chosen, metrics = choose_bits(groups, settings.target_bits)
    table: dict[int, dict[str, Any]] = defaultdict(dict)
    for (layer, name), bits in chosen.items():
        table[layer][name] = bits
    notes = {place: note(group) for place, group in groups.items()}
    allocation_file.write_allocation(io.folder / allocation_file.NAME, table, notes)
    return metrics


def all_groups(settings: AllocateSettings, io: JobIO) -> dict[GroupName, Group]:
    groups: dict[GroupName, Group] = {}
    for probe in io.several("probes"):
        assert probe.layer is not None
        groups |= {(probe.layer, name): group for name, group in probe.metrics["groups"].items()}
    shape = io.sources.shape
    for layer, bits in settings.expert_bits.items():
        assert shape.experts
        weights = shape.experts.count * shape.expert_weights
        groups[layer, shape.experts.module] = {"weights": weights, "bits": bits, "kl": {}}
    return dict(sorted(groups.items(), key=lambda item: item[0][0]))


def note(group: Group) -> str:
    measured = ", ".join(f"{kl:.3g} at {bits}" for bits, kl in group["kl"].items())
    return f"{group['weights']:,} weights; {measured or 'not measured'}"
