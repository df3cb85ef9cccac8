"""A run's config, as the report and the cards state it."""

from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

import yaml

from gsqflow.config.completion import completed
from gsqflow.config.pins import differing
from gsqflow.config.recipe import Recipe
from gsqflow.config.schema import Config, size_name
from gsqflow.config.text import GENERATED, SELF_CHAT, Data, Text
from gsqflow.config.values import merged
from gsqflow.config.whole_model import UNKEYED
from gsqflow.planning.resolve.spec import Spec
from gsqflow.text.sources import PRESETS

PRIVATE, LOCAL_TEXT = "(a local name)", "a local text"
# The keys that decide which defaults the others take.
DECIDING = {"recipe_name", "quant", "init", "target_bits", "target_size", "probe", "export"}
SHAPING = {
    *(*Recipe.model_fields, "recipe_name", "streams", "seed", "target_bits", "adapter"),
    *("include", "exclude", "start_layer", "max_layers", "schedule", "probe", "experts"),
    *("allocation", "activation_type"),
}


def hub_sources(spec: Spec) -> set[str]:
    return {source for source, files in spec.text_files.items() if not files}


def public_text_name(text: Text, hub: Collection[str]) -> str:
    """Name a text by its presets and its `hub` data sets. Other names are the user's own affair."""
    sources = (part.source for part in text.parts)
    names = (s if s in hub or s in PRESETS else GENERATED.get(s, LOCAL_TEXT) for s in sources)
    return " + ".join(dict.fromkeys(names))


def recipe_values(config: Config, hub: Collection[str]) -> dict[str, Any]:
    """Return the settings that shape the weights, with no text but what is known to be public."""
    values = _layer_settings(config) | _whole_model_settings(config)
    values["data"] = _text_settings(config.data)
    if config.self_chat.prompts and any(text.share_of(SELF_CHAT) for text in config.texts.values()):
        values["self_chat"] = {"prompts": config.self_chat.prompts}
    if gguf := config.gguf.model_dump(
        include={"avoid", "base", "converter"}, exclude_defaults=True
    ):
        values["gguf"] = gguf
    public = {*_config_words(), *GENERATED, *PRESETS, *hub, *_own_words(config, hub)}
    return _censored(values, public)


def _layer_settings(config: Config) -> dict[str, Any]:
    shaping = SHAPING if config.init_gguf else SHAPING | {"formats"}
    values = config.model_dump(mode="json", include=shaping, exclude_defaults=True)
    values |= {} if config.init_gguf else config.tables
    if config.quant.format and not config.tables and not config.include:
        values["exclude"] = list(dict.fromkeys([*config.exclude, "embed_tokens", "lm_head"]))
    values |= {"target_size": size_name(config.target_bytes)} if config.target_bytes else {}
    values = merged(values, _unlike_defaults(config))
    # These are stated even where they are the defaults.
    grid = config.quant.model_dump(include={"bits", "group_size"})
    budget = "epochs" if config.gumbel.epochs else "steps"
    values["quant"] = grid | values.get("quant", {})
    values["gumbel"] = values.get("gumbel", {}) | config.gumbel.model_dump(
        include={budget, "batch"}
    )
    values["export"] = config.export
    if config.quant.format or config.quant.is_factored:
        del values["quant"]["group_size"]
    if config.chooses_types or config.init_gguf:
        del values["quant"]
    return values


def _whole_model_settings(config: Config) -> dict[str, Any]:
    values = {}
    if train := config.train:
        values["train"] = train.model_dump(mode="json", exclude=UNKEYED, exclude_defaults=True)
    if (distill := config.distill).steps:
        values["distill"] = distill.model_dump(mode="json", exclude=UNKEYED, exclude_defaults=True)
    return values


def _text_settings(text: Data) -> dict[str, Any]:
    stated = text.model_dump(mode="json", include={"source", "sequences", "length"})
    return stated | text.model_dump(mode="json", exclude_defaults=True)


def _unlike_defaults(config: Config) -> dict[str, Any]:
    """Return the settings of the recipe that a new output wouldn't take by itself."""
    usual = completed(Config.model_validate(config.model_dump(include={"model", *DECIDING})))
    names = {*Recipe.model_fields, "streams"}
    return differing(*(c.model_dump(mode="json", include=names) for c in (config, usual)))


@cache
def _config_words() -> set[str]:
    """Return the config's keys, and the values of those that offer a fixed choice."""

    def words(node: Any) -> Iterator[Any]:
        if isinstance(node, dict):
            yield from [*node.get("properties", ()), *node.get("enum", ()), node.get("const")]
            node = list(node.values())
        for inner in node if isinstance(node, list) else ():
            yield from words(inner)

    return {word for word in words(Config.model_json_schema()) if isinstance(word, str)}


def _own_words(config: Config, hub: Collection[str]) -> set[str]:
    """Return those that name parts of the model or of a public data set, or the size."""
    words = {"embed_tokens", "lm_head", *config.exclude, *(e.pattern for e in config.include)}
    words.update(*config.formats.values(), *config.allocated.values())
    words |= {size_name(config.target_bytes)} if config.target_bytes else set()
    for part in (part for text in config.texts.values() for part in text.parts):
        if part.source in hub:
            words.update(filter(None, [part.subset, part.split, part.revision, part.text_field]))
    return {word for word in words if "/" not in word}


def _censored(value: Any, public: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {_censored(key, public): _censored(own, public) for key, own in value.items()}
    if isinstance(value, list):
        return [_censored(each, public) for each in value]
    is_number = not isinstance(value, str) or value.isdecimal()  # a layer's is text in JSON
    return value if is_number or value in public else PRIVATE


def as_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, default_flow_style=None, allow_unicode=True)
