"""A run's config, as the report and the cards state it."""

from collections.abc import Collection
from typing import Any

import yaml

from gsqflow.config.completion import completed
from gsqflow.config.pins import differing
from gsqflow.config.recipe import Recipe
from gsqflow.config.schema import Config, size_name
from gsqflow.config.text import GENERATED, Data, Text
from gsqflow.config.values import merged
from gsqflow.config.whole_model import UNKEYED
from gsqflow.planning.resolve.spec import Spec

OWN_TEXT, OWN_FILE = "the publisher's own text", "the file that was refined"
CONVERTED = "the 16-bit file from llama.cpp's converter"
# The keys that decide which defaults the others take.
DECIDING = {"recipe_name", "quant", "init", "target_bits", "target_size", "probe", "export"}
SHAPING = {
    *(*Recipe.model_fields, "recipe_name", "streams", "seed", "target_bits", "distill", "adapter"),
    *("include", "exclude", "start_layer", "max_layers", "schedule", "probe", "experts"),
    "allocation",
}


def local_sources(spec: Spec) -> set[str]:
    return {source for source, files in spec.text_files.items() if files}


def public_text_name(text: Text, local: Collection[str]) -> str:
    """Name a text, but none of the `local` sources, whose names are the user's own affair."""
    sources = (part.source for part in text.parts)
    names = (OWN_TEXT if name in local else GENERATED.get(name, name) for name in sources)
    return " + ".join(dict.fromkeys(names))


def recipe_values(config: Config, local: Collection[str]) -> dict[str, Any]:
    """Return the settings that shape the weights, without a path or the name of a local file."""
    shaping = SHAPING if config.init_gguf else SHAPING | {"formats"}
    values = config.model_dump(mode="json", include=shaping, exclude_defaults=True)
    values |= {} if config.init_gguf else config.tables
    if config.quant.format and not config.tables and not config.include:
        values["exclude"] = [*config.exclude, "embed_tokens", "lm_head"]
    values |= {"target_size": size_name(config.target_bytes)} if config.target_bytes else {}
    values |= {"export": config.export} if config.target_size else {}
    values = merged(values, _unlike_defaults(config))
    # These are stated even where they are the defaults.
    grid = config.quant.model_dump(include={"bits", "group_size"})
    effort = config.gumbel.model_dump(include={"steps", "batch"})
    values["quant"] = grid | values.get("quant", {})
    values["gumbel"] = values.get("gumbel", {}) | effort
    if config.quant.format or config.quant.is_factored:
        del values["quant"]["group_size"]
    if config.chooses_types or config.init_gguf:
        del values["quant"]
    if config.init_gguf:
        values["init"] = {"gguf": OWN_FILE}
    if config.gguf.from_converter:
        values["gguf"] = {"base": CONVERTED}
    if config.self_chat.prompts:
        values["self_chat"] = {"prompts": OWN_TEXT}
    values.get("distill", {}).pop("ray_address", None)
    if train := config.train:
        values["train"] = train.model_dump(mode="json", exclude=UNKEYED, exclude_defaults=True)
        if text := train.data.text:
            source = public_text_name(text, local)
            values["train"]["data"] = {"source": source, "length": text.length}
    values["data"] = _public_text(config.data, local) | {"length": config.data.length}
    if config.distill_text:
        values["distill"]["data"] = _public_text(config.distill_text, local)
    return values


def _public_text(text: Data, local: Collection[str]) -> dict[str, Any]:
    return {"source": public_text_name(text, local), "sequences": text.sequences}


def _unlike_defaults(config: Config) -> dict[str, Any]:
    """Return the settings of the recipe that a new output wouldn't take by itself."""
    usual = completed(Config.model_validate(config.model_dump(include={"model", *DECIDING})))
    names = {*Recipe.model_fields, "streams"}
    return differing(*(c.model_dump(mode="json", include=names) for c in (config, usual)))


def as_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, default_flow_style=None, allow_unicode=True)
