"""Choose bits or types, for the least sum of the measured KL within the target."""

import json
import shutil
from dataclasses import replace
from typing import Any

from gsqflow.config import allocation_file
from gsqflow.config.schema import HEAD, MULTI_TOKEN, Chosen
from gsqflow.config.values import bits_and_groups
from gsqflow.errors import GsqflowError
from gsqflow.formats.table import REPACKED
from gsqflow.formats.widths import budget_bits, stored_bits
from gsqflow.log import logger
from gsqflow.methods.allocation.choice import (
    Item,
    Option,
    Place,
    as_chosen,
    choose_options,
    least_size,
)
from gsqflow.planning.graph.allocation import AllocateSettings
from gsqflow.planning.graph.result_files import COSTS
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.stage_io.size_items import UNROUNDED, BaseSizeItems, CodeBitItems, SizeItems
from gsqflow.store.records import find_damage


def run(settings: AllocateSettings, io: JobIO) -> Metrics:
    costs = json.loads((io.inputs["measure"].folder / COSTS).read_text("utf-8"))
    return for_size(settings, costs, io) if settings.size else for_bits(settings, costs, io)


def for_size(settings: AllocateSettings, costs: dict[str, Any], io: JobIO) -> Metrics:
    assert settings.size
    given = io.model(), settings, costs
    sizes = BaseSizeItems(*given, io.places, io.base_gguf()) if io.places else SizeItems(*given)
    items, others = sizes.items, sizes.other_bytes(io.folder)
    if settings.copies_head:
        items = list(map(with_copied_head, items))
    if kept := keep_earlier_choice(items, settings.size - others, io):
        return size_metrics(sizes.items, kept, others)
    # Only a new choice makes room for the licence and the base model, which are worth no layer.
    others += io.sources.origin.most_bytes if settings.gguf else 0
    if (least := others + least_size(items)) > settings.size:
        raise GsqflowError(
            f"The export may take {settings.size:,} bytes, but with this config it takes at least "
            f"{least:,}."
        )
    taken = choose_options(items, settings.size - others)
    pairs = list(zip(items, taken, strict=True))
    if all(option == item.useful[-1] for item, option in pairs):
        logger.warning("Every tensor takes its largest choice, so the export is under target_size.")
    notes = {place: size_note(item, option) for item, option in pairs for place in item.places}
    chosen = as_chosen(items, taken, "types" if settings.gguf else "bits")
    allocation_file.write_allocation(io.folder / allocation_file.NAME, chosen, notes, for_size=True)
    return size_metrics(sizes.items, taken, others)


def with_copied_head(item: Item) -> Item:
    """Count a tied head twice in the types of which llama.cpp holds it twice."""
    if item.places != [(None, HEAD)]:
        return item
    options = [replace(o, size=2 * o.size) if o.choice in REPACKED else o for o in item.options]
    return Item(item.places, options)


def keep_earlier_choice(items: list[Item], budget: int, io: JobIO) -> list[Option] | None:
    """Stay with a choice that still fits a new base file, as another would retrain the layers."""
    if not io.places or not (earlier := io.earlier_result()):
        return None
    folder, record = earlier
    is_same = record.inputs.get("measure") == io.inputs["measure"].record.digest
    if not is_same or find_damage(folder, record.files, thorough=True):
        return None
    chosen = allocation_file.read_allocation(folder / allocation_file.NAME)
    taken = [
        option
        for item in items
        for option in item.options
        if all(choice_at(place, chosen) == option.choice for place in item.places)
    ]
    if len(taken) < len(items) or sum(option.size for option in taken) > budget:
        return None
    shutil.copyfile(folder / allocation_file.NAME, io.folder / allocation_file.NAME)
    return taken


def choice_at(place: Place, chosen: Chosen) -> str | int | None:
    layer, name = place
    outside = {MULTI_TOKEN: UNROUNDED, **chosen.outside_layers}
    return (outside if layer is None else chosen.types.get(layer, {})).get(name)


def size_metrics(items: list[Item], taken: list[Option], others: int) -> Metrics:
    """`items` have the bytes in the file, without a copy of the head."""
    pairs = list(zip(items, taken, strict=True))
    sizes = (o.size for item, option in pairs for o in item.options if o.choice == option.choice)
    scored = (option for item, option in pairs if (None, MULTI_TOKEN) not in item.places)
    return {"model_bytes": others + sum(sizes), "summed_kl": sum(o.kl or 0 for o in scored)}


def for_bits(settings: AllocateSettings, costs: dict[str, Any], io: JobIO) -> Metrics:
    assert settings.target_bits
    items = CodeBitItems(io.model(), settings, costs).items
    weights = sum(map(weights_of, items))
    budget = budget_bits(settings.target_bits, weights)
    if (least := least_size(items)) > budget:
        raise GsqflowError(
            f"target_bits is {settings.target_bits:g}, but this config needs {least / weights:.4f}."
        )
    taken = choose_options(items, budget, exact=True)
    notes = {place: bits_note(item) for item in items for place in item.places}
    allocation_file.write_allocation(
        io.folder / allocation_file.NAME, as_chosen(items, taken, "bits"), notes, for_size=False
    )
    return {
        "mean_bits": sum(option.size for option in taken) / weights,
        "summed_kl": sum(option.kl or 0 for option in taken),
    }


def weights_of(item: Item) -> int:
    """Count the weights of an item whose sizes are code bits."""
    return item.options[0].size // stored_bits(bits_and_groups(item.options[0].choice)["bits"])


def size_note(item: Item, taken: Option) -> str:
    """Give the bytes and the KL of the option taken, and of the next smaller and larger one."""

    def figures(option: Option) -> str:
        return f"{option.size:,} B, " + (
            "not measured" if option.kl is None else f"{option.kl:.2g}"
        )

    useful = item.useful
    index = useful.index(taken)
    neighbours = useful[:index][-1:] + useful[index + 1 :][:1]
    note = "; ".join([figures(taken), *(f"{n.choice}: {figures(n)}" for n in neighbours)])
    if len(item.places) == 1:
        return note
    layers = {layer for layer, _ in item.places}
    return ("for all layers, " if len(layers) > 1 else "for their one tensor, ") + note


def bits_note(item: Item) -> str:
    kls = [
        f"{option.kl:.3g} at {option.choice}" for option in item.options if option.kl is not None
    ]
    return f"{weights_of(item):,} weights; {', '.join(kls) or 'not measured'}"
