"""From what a user stated to a config in which every value is settled.

From the weakest to the strongest, a value comes from the defaults, from what the model implies,
from the output's pins, and from the user.
"""

from dataclasses import dataclass, field
from functools import reduce

from gsqflow.config.defaults import BY_KIND, EFFORTS, PAPER, TARGET_SIZE, Kind, Values
from gsqflow.config.loading import with_changes
from gsqflow.config.recipe import Recipe
from gsqflow.config.schema import ALL_TABLES, MULTI_TOKEN, CompletedConfig, Config, Override
from gsqflow.config.values import Section, merged
from gsqflow.formats.table import TRAINABLE, UNQUANTIZED


@dataclass(frozen=True)
class Pins:
    """The values that an output began with, where today's defaults would give others."""

    run: Values = field(default_factory=dict)
    # Those of recipes, by an override's layer or by None. They hold only for their kind of layer.
    recipes: dict[tuple[int | None, Kind], Values] = field(default_factory=dict)

    def of_recipe(self, layer: int | None, kind: Kind) -> Values:
        return with_changes(self.recipes.get((None, kind), {}), self.recipes.get((layer, kind), {}))

    def over(self, other: "Pins") -> "Pins":
        """Return the pins of both, with these winning."""
        places = {*self.recipes, *other.recipes}
        recipes = {p: merged(other.recipes.get(p, {}), self.recipes.get(p, {})) for p in places}
        return Pins(merged(other.run, self.run), recipes)


def stated_values(stated: Config) -> Values:
    """Return the keys that the user stated, as a config file would have them."""
    values = stated.model_dump(mode="json", exclude_unset=True)
    if stated.distill.steps and not values["distill"]:
        values["distill"] = True
    return _without_open_tables(values)


def completed(
    stated: Config, implied: Values | None = None, pins: Pins | None = None
) -> CompletedConfig:
    """Fill in all defaults, give each override all else, and turn epochs into steps.

    `implied` are the defaults that follow from the model.
    """
    pins = pins or Pins()
    presets = [
        TARGET_SIZE if stated.is_sized else {},
        EFFORTS[stated.effort] if stated.effort else {},
        implied or {},
        PAPER if stated.recipe_name == "paper" else {},
    ]
    stated_keys = _without_open_tables(stated.model_dump(exclude_unset=True))
    steps = _distill_steps(stated, [*presets, pins.run])

    def with_defaults(kind: Kind, layer: int | None = None) -> CompletedConfig:
        sources = [BY_KIND[kind], *presets, pins.run, pins.of_recipe(layer, kind), stated_keys]
        values: Values = reduce(with_changes, [*sources, {"distill": {"steps": steps}}], {})
        return CompletedConfig.model_validate(values)

    plain = with_defaults(Kind.OTHER)  # enough to tell each layer's kind
    config = with_defaults(plain.kind_of(plain.quant))
    if config.uses_gguf_types and "export" not in config.model_fields_set:
        config.export = ["gguf"]
    for layer, override in stated.layers.items():
        kind = plain.kind_of(_overridden(plain, override).quant, layer)
        config.layers[layer] = _overridden(with_defaults(kind, layer), override)
    if _has_types_in_parts(plain):
        typed = with_defaults(Kind.GGUF_TYPES)
        config.typed_recipe = Recipe(**{name: getattr(typed, name) for name in Recipe.model_fields})
    for recipe in config.recipes:
        recipe.gumbel = recipe.gumbel.in_steps(config.data.sequences)
    return config


def _without_open_tables(values: Values) -> Values:
    """`embedding: null` says nothing, and so leaves the table to the defaults."""
    choices = (*ALL_TABLES, MULTI_TOKEN)
    return {key: value for key, value in values.items() if value or key not in choices}


def _distill_steps(stated: Config, defaults: list[Values]) -> int:
    """Stating `distill` switches it on or off, and without `steps` leaves those to the defaults."""
    steps = [row["distill"]["steps"] for row in defaults if "steps" in row.get("distill", {})]
    if "distill" not in stated.model_fields_set:
        return steps[-1] if steps and stated.quant.format not in UNQUANTIZED else 0
    if not stated.distill.steps or "steps" in stated.distill.model_fields_set:
        return stated.distill.steps
    return next((count for count in reversed(steps) if count), stated.distill.steps)


def _has_types_in_parts(config: Config) -> bool:
    """Whether some linears or tables have GGUF types, though the config as a whole has none."""
    types = [name for layer in config.formats.values() for name in layer.values()]
    is_typed = config.kind_of(config.quant) == Kind.GGUF_TYPES
    return not is_typed and any(name in TRAINABLE for name in (*types, *config.tables.values()))


def _overridden(base: Config, override: Override) -> Override:
    stated = override.model_dump(exclude_unset=True)
    if "steps" in stated.get("gumbel", ()):
        stated["gumbel"]["epochs"] = None
    values = {}
    for name in Recipe.model_fields:
        usual = getattr(base, name)
        if isinstance(usual, Section) and name != "init":
            values[name] = usual.model_copy(update=stated.get(name))
        elif name not in stated:
            values[name] = usual
    return override.model_copy(update=values)
