"""From what a user stated to a config in which every value is settled."""

import math
from functools import reduce
from typing import Any

from gsqflow.config.distill import Distill
from gsqflow.config.editions import EDITIONS, FIRST_WITH_SIZES, Edition, Values
from gsqflow.config.loading import with_changes
from gsqflow.config.recipe import Keyed, Quant, Recipe
from gsqflow.config.schema import Config, Override
from gsqflow.errors import GsqflowError
from gsqflow.formats.table import UNQUANTIZED
from gsqflow.formats.widths import nominal_bits


def choose_edition(stated: Config, previous: Config | None) -> int:
    """`previous` is the config of the output's last run, if it had one."""
    if stated.edition:
        return stated.edition
    if previous is None or previous.edition is None:
        return max(EDITIONS)
    # A size chooses every type anew, so there is no earlier result to keep.
    if stated.target_size:
        return max(previous.edition, FIRST_WITH_SIZES)
    # Naming a recipe is the documented way for an output of the first edition to the second.
    if previous.edition == 1 and "recipe_name" in stated.model_fields_set:
        return 2
    return previous.edition


def completed(stated: Config, number: int, for_chat: bool = False) -> Config:
    """Fill in an edition's defaults, give each override all else, and turn epochs into steps."""
    if number not in EDITIONS:
        raise GsqflowError(
            f"edition: this gsqflow has the editions 1 to {max(EDITIONS)}, and not {number}."
        )
    edition = EDITIONS[number]
    changes = with_changes(dict(edition.changes), edition.sized if stated.target_size else {})
    if stated.effort:
        effort = dict(edition.efforts[stated.effort])
        distill = effort.pop("distill", None)
        changes = with_changes(changes, effort)
        if for_chat:
            changes = with_changes(changes, edition.chat_effort)
        if distill and _effort_distils(stated, edition):
            stated = stated.model_copy(update={"distill": Distill(**distill)})
    if stated.recipe_name == "paper":
        usual = low_bit = three_bit = _over(stated, changes, edition.paper)
    elif stated.uses_gguf_types and edition.typed is not None:
        usual = low_bit = three_bit = _over(stated, changes, edition.typed)
    else:
        usual = _over(stated, changes)
        low_bit = _over(stated, changes, edition.low_bit)
        three_bit = _over(stated, edition.three_bit, changes)

    def base_for(quant: Quant) -> Config:
        chosen_later = (usual.target_bits or usual.target_size) and quant.bits == usual.quant.bits
        # Whatever the target, so that another one can reuse the probes.
        bits = usual.probe.bits[0] if chosen_later else nominal_bits(quant.bits)
        if quant.is_factored or bits > 3:
            return usual
        return three_bit if bits == 3 else low_bit

    layers = {
        layer: _overridden(base_for(_overridden(usual, override).quant), override)
        for layer, override in stated.layers.items()
    }
    config = base_for(usual.quant).model_copy(update={"layers": layers, "edition": number})
    for recipe in config.recipes:
        recipe.gumbel = recipe.gumbel.in_steps(config.data.sequences)
    if config.uses_gguf_types and "export" not in stated.model_fields_set:
        config.export = ["gguf"]
    distill = config.distill
    if (
        distill.trains_offsets(edition, config.quant)
        and "code_rate" not in distill.model_fields_set
    ):
        # Noise alone then carries an offset equally far, however long the run.
        distill.code_rate = round(edition.offset_rate / math.sqrt(distill.steps), 6)
    return config


def _effort_distils(stated: Config, edition: Edition) -> bool:
    if "distill" in stated.model_fields_set:
        return False
    if edition.distills_every_format:
        return stated.quant.format not in UNQUANTIZED
    return not (stated.tables or stated.target_size or stated.uses_gguf_types)


def _over(stated: Config, *defaults: Values) -> Config:
    own = stated.model_dump(exclude_unset=True)
    values: dict[str, Any] = reduce(with_changes, [*defaults, own], {})
    if "distill" in values:  # or a default in that section would switch distillation on
        values["distill"]["steps"] = stated.distill.steps
    return Config.model_validate(values)


def _overridden(base: Config, override: Override) -> Override:
    stated = override.model_dump(exclude_unset=True)
    if "steps" in stated.get("gumbel", ()):
        stated["gumbel"]["epochs"] = None
    values = {}
    for name in Recipe.model_fields:
        own = getattr(base, name)
        if isinstance(own, Keyed):
            values[name] = own.model_copy(update=stated.get(name))
        elif name not in stated:
            values[name] = own
    return override.model_copy(update=values)
