"""Finding the values that an output keeps when the defaults change."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from gsqflow.config.completion import Pins, completed, stated_values
from gsqflow.config.defaults import Kind, Values
from gsqflow.config.recipe import Recipe
from gsqflow.config.schema import ALL_TABLES, MULTI_TOKEN, CompletedConfig, Config

# The keys that shape results and have a default. Any other says where or how a run works.
RECIPE_KEYS = {"init", "phases", "hessian", "gptq", "gumbel"}
RUN_KEYS = {
    *("quant", "seed", "streams", "schedule", "experts", "probe", "export", "gguf"),
    *(*ALL_TABLES, MULTI_TOKEN, "rewrite"),
    *("data", "eval", "train", "distill", "activation_type", "cpu_precision"),
}
MOST_DESCRIBED = 8


def pins_of(stated: Config, resolved: CompletedConfig, implied: Values) -> Pins:
    """Return what an earlier run made of `stated`, where today's code would make other values."""
    # In any other run, planning fills `formats` in from what is stated.
    keys = RUN_KEYS | {"formats"} if resolved.init_gguf else RUN_KEYS
    run = differing(_values(resolved, keys), _values(completed(stated, implied), keys))
    run = _without(run, stated_values(stated))
    if not resolved.distill.steps and "distill" in run:  # its other keys have shaped nothing
        run["distill"] = {"steps": 0}
    today = completed(stated, implied, Pins(run))
    recipes = {
        place: differing(_values(recipe, RECIPE_KEYS), _values(usual, RECIPE_KEYS))
        for place, recipe, usual in _paired_recipes(resolved, today)
    }
    return Pins(run, recipes)


def differing(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Values:
    """Return our values that aren't theirs, looking into the sections that both have."""
    values = {}
    for key, value in ours.items():
        if isinstance(value, dict) and isinstance(theirs.get(key), dict):
            if inner := differing(value, theirs[key]):
                values[key] = inner
        elif value != theirs.get(key):
            values[key] = value
    return values


def dotted(values: Mapping[str, Any]) -> Values:
    """Flatten sections, into keys such as `gumbel.steps`."""
    flat: Values = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat |= {f"{key}.{name}": leaf for name, leaf in dotted(value).items()}
        else:
            flat[key] = value
    return flat


def describe(values: Mapping[str, Any]) -> str:
    """List the first few values, as in `gumbel.steps: 10, seed: 1`."""
    pairs = [f"{key}: {json.dumps(value)}" for key, value in dotted(values).items()]
    more = [f"and {len(pairs) - MOST_DESCRIBED} more"] if len(pairs) > MOST_DESCRIBED else []
    return ", ".join(pairs[:MOST_DESCRIBED] + more)


def _paired_recipes(
    resolved: CompletedConfig, today: CompletedConfig
) -> Iterator[tuple[tuple[int | None, Kind], Recipe, Recipe]]:
    yield (None, today.kind_of(today.quant)), resolved, today
    if resolved.typed_recipe and today.typed_recipe:
        yield (None, Kind.GGUF_TYPES), resolved.typed_recipe, today.typed_recipe
    for layer, override in today.layers.items():
        yield (layer, today.kind_of(override.quant, layer)), resolved.recipe(layer), override


def _values(recipe: Recipe, keys: set[str]) -> Values:
    # Unless the user names a converter, planning decides by the model whether one is needed.
    return recipe.model_dump(mode="json", include=keys, exclude={"gguf": {"converter"}})


def _without(values: Values, stated: Mapping[str, Any]) -> Values:
    """Leave out what was stated. Planning rewrites some of that, as it does a mix's name."""
    left = {}
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(stated.get(key), dict):
            if inner := _without(value, stated[key]):
                left[key] = inner
        elif key not in stated or isinstance(value, dict):
            left[key] = value
    return left
