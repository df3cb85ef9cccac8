"""Choose bits or types, for the least sum of the measured KL within the target."""

import json
import logging
from collections import defaultdict
from typing import Any

from gsqflow.config import allocation_file
from gsqflow.config.schema import Chosen
from gsqflow.errors import GsqflowError
from gsqflow.methods.allocation.by_size import Place, as_chosen, choose_options, least_size
from gsqflow.methods.allocation.choice import Group, GroupName, choose_bits
from gsqflow.planning.graph.allocation import AllocateSettings, SizeTarget
from gsqflow.planning.graph.result_files import COSTS
from gsqflow.planning.resolve.size_target import too_small
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.stage_io.size_items import BaseSizeItems, SizeItems

logger = logging.getLogger("gsqflow.allocate")


def run(settings: AllocateSettings, io: JobIO) -> Metrics:
    return for_size(settings.size, io) if settings.size else for_bits(settings, io)


def for_size(target: SizeTarget, io: JobIO) -> Metrics:
    costs = json.loads((io.inputs["measure"].folder / COSTS).read_text("utf-8"))
    given = io.model(), target, costs
    sizes = BaseSizeItems(*given, io.places) if io.places else SizeItems(*given)
    items, others = sizes.items, sizes.other_bytes(io.folder)
    if (least := others + least_size(items)) > target.size:
        raise GsqflowError(too_small(target.size, least, "whole export takes"))
    taken = choose_options(items, target.size - others)
    if all(option == item.useful[-1] for item, option in zip(items, taken, strict=True)):
        logger.warning("Every tensor takes its largest choice, so the export is under target_size.")
    pairs = list(zip(items, taken, strict=True))
    notes = {place: item.note(option) for item, option in pairs for place in item.places}
    chosen = as_chosen(items, taken, "types" if target.gguf else "bits")
    allocation_file.write_allocation(io.folder / allocation_file.NAME, chosen, notes, True)
    return {
        "model_bytes": others + sum(option.size for option in taken),
        "summed_kl": sum(option.kl or 0 for option in taken),
    }


def for_bits(settings: AllocateSettings, io: JobIO) -> Metrics:
    assert settings.target_bits
    groups = all_groups(settings, io)
    chosen, metrics = choose_bits(groups, settings.target_bits)
    table: dict[int, dict[str, Any]] = defaultdict(dict)
    for (layer, name), bits in chosen.items():
        table[layer][name] = bits
    notes: dict[Place, str] = {place: note(group) for place, group in groups.items()}
    allocation_file.write_allocation(
        io.folder / allocation_file.NAME, Chosen(bits=table), notes, False
    )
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
