"""A run's config, as the report and the cards state it."""

from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

import yaml

from gsqflow.config.completion import completed
from gsqflow.config.defaults import Kind
from gsqflow.config.distill import DistillData
from gsqflow.config.loading import validated
from gsqflow.config.pins import differing
from gsqflow.config.recipe import Recipe
from gsqflow.config.schema import Config, SelfChat, size_name
from gsqflow.config.text import GENERATED, SELF, SELF_CHAT, Data, Reading, Source, Text
from gsqflow.config.values import merged
from gsqflow.config.whole_model import UNKEYED
from gsqflow.gguf.pinned_converter import PINNED
from gsqflow.planning.resolve.spec import Spec
from gsqflow.text.sources import PRESETS

PRIVATE, HASH_DIGITS = "(a local name)", 12
TO_REFINE, TO_TRAIN_ON = "quantized.gguf", "training.jsonl"  # in place of the user's own names
# The keys that decide which defaults the others take.
DECIDING = {"recipe_name", "quant", "init", "target_bits", "target_size", "probe", "export"}
SHAPING = {
    *(*Recipe.model_fields, "recipe_name", "streams", "seed", "target_bits", "adapter"),
    *("include", "exclude", "start_layer", "max_layers", "schedule", "probe", "experts"),
    *("allocation", "activation_type", "multi_token"),
}


def hub_sources(spec: Spec) -> set[str]:
    return {source for source, files in spec.text_files.items() if not files}


def public_text_name(text: Text, spec: Spec) -> str:
    return " + ".join(dict.fromkeys(_public_name(part.source, spec) for part in text.parts))


def _public_name(source: str, spec: Spec) -> str:
    """A file's own name may be private, so unless `card.texts` has another, it goes by its hash."""
    if name := spec.config.card.texts.get(source) or GENERATED.get(source):
        return name
    if preset := PRESETS.get(source):
        return f"{preset.dataset} ({preset.subset})"
    if len(files := spec.text_files[source]) == 1:
        return f"a text file (SHA-256 {spec.digest_of_file(files[0])[:HASH_DIGITS]}…)"
    return f"{len(files)} text files" if files else source


def runnable_recipe(spec: Spec) -> tuple[dict[str, Any], list[str]]:
    """Return a config that a card's reader can run, and how it departs from the run's own."""
    config, hub = spec.config, hub_sources(spec)
    public = {*hub, *PRESETS, *GENERATED}
    stated = validated(spec.stated, "The run's config")
    changes = {
        "data": _with_public_parts(config.data, public, SELF),
        "eval": _with_public_parts(config.eval, public, SELF),
        "self_chat": SelfChat(),
        "gguf": config.gguf.model_copy(update={"base": None, "converter": None}),
        # Planning has spelled out any mix, and will again.
        "quant": config.quant.model_copy(update={"format": stated.quant.format}),
        "formats": stated.formats,
    }
    notes, shared = [], config.model_copy(update=changes)
    if config.distill.data.source and (text := config.distill_text):
        parts = _with_public_parts(text, public, None).model_dump(include={*Source.model_fields})
        data = DistillData(**parts, sequences=config.distill.data.sequences)
        shared.distill = config.distill.model_copy(update={"data": data})
    if config.self_chat.prompts or not _is_public(config, public):
        notes.append("It leaves out the run's own text files, so its results will differ a little.")
    if config.gguf.base or config.gguf.converter not in (None, PINNED):
        notes.append("The run had a converter, or a converted file, of its own.")

    values = _model_settings(spec) | recipe_values(shared, hub)
    more = {"layers": spec.stated["layers"]} if stated.layers else {}
    if not spec.rewriting and (stated.rewrite is False or "rewrite" in spec.pins):
        more["rewrite"] = False
    more["eval"] = _text_settings(shared.eval, "windows")
    values |= _censored(more, _public_words(shared, hub))
    if values["model"] == spec.model_name and not spec.model.revision:
        notes.append(f"It needs the model in a folder {spec.model_name}.")
    if config.init_gguf:
        values["init"] = {"gguf": TO_REFINE}
        notes.append(f"It needs the file that was refined, as {TO_REFINE}.")
    if (taught := config.texts.get("train.data")) and {p.source for p in taught.parts} - public:
        data_values = {k: v for k, v in values["train"]["data"].items() if v != PRIVATE}
        values["train"]["data"] = data_values | {"source": TO_TRAIN_ON}
        notes.append(f"It needs the data to train on, as {TO_TRAIN_ON}.")
    return values, notes


def _is_public(config: Config, public: Collection[str]) -> bool:
    texts = [config.data, config.eval, *filter(None, [config.distill_text])]
    return all(part.source in public for text in texts for part in text.parts)


def _with_public_parts(text: Text, public: Collection[str], otherwise: str | None) -> Text:
    if (parts := [part for part in text.parts if part.source in public]) == text.parts:
        return text
    changes = dict.fromkeys(Reading.model_fields) | {"source": parts or otherwise}
    return text.model_copy(update=changes)


def _model_settings(spec: Spec) -> dict[str, Any]:
    config, commit = spec.config, spec.model.revision
    values = {"model": config.model if commit else config.card.base_model or spec.model_name}
    more = {"revision": commit, "trust_remote_code": config.trust_remote_code}
    return values | {key: value for key, value in more.items() if value}


def recipe_values(config: Config, hub: Collection[str]) -> dict[str, Any]:
    """Return the settings that shape the weights, with no text but what is known to be public."""
    values = _layer_settings(config) | _whole_model_settings(config)
    values["data"] = _text_settings(config.data, "sequences")
    if config.self_chat.prompts and any(text.share_of(SELF_CHAT) for text in config.texts.values()):
        values["self_chat"] = {"prompts": config.self_chat.prompts}
    if gguf := config.gguf.model_dump(
        include={"types", "avoid", "keep_mxfp4", "base", "converter"}, exclude_defaults=True
    ):
        values["gguf"] = gguf
    return _censored(values, _public_words(config, hub))


def _public_words(config: Config, hub: Collection[str]) -> set[str]:
    return {*_config_words(), *GENERATED, *PRESETS, PINNED, *hub, *_own_words(config, hub)}


def _layer_settings(config: Config) -> dict[str, Any]:
    shaping = SHAPING if config.init_gguf else SHAPING | {"formats"}
    values = config.model_dump(mode="json", include=shaping, exclude_defaults=True)
    values = _without_defaults_by_kind(values, config)
    if config.tensor_types:  # the entries of `formats` that are patterns
        values["formats"] = values.get("formats", {}) | config.tensor_types
    if isinstance(config.rewrite, list):
        values["rewrite"] = config.rewrite
    values |= {} if config.init_gguf else config.tables
    if config.quant.format and not config.tables and not config.include:
        values["exclude"] = list(dict.fromkeys([*config.exclude, "embed_tokens", "lm_head"]))
    if config.fit:  # from which planning works the size out again
        values["fit"] = {"memory": size_name(config.fit.memory), "context": config.fit.context}
    elif config.target_bytes:
        values["target_size"] = size_name(config.target_bytes)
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


def _without_defaults_by_kind(values: dict[str, Any], config: Config) -> dict[str, Any]:
    """Leave out what the layers in GGUF types don't share. Stated, it would reach them too."""
    typed = config.usual_recipe(Kind.GGUF_TYPES)
    dumped = (
        each.model_dump(mode="json", include={*Recipe.model_fields}) for each in (config, typed)
    )
    return differing(values, differing(*dumped))


def _whole_model_settings(config: Config) -> dict[str, Any]:
    values = {}
    if train := config.train:
        values["train"] = train.model_dump(mode="json", exclude=UNKEYED, exclude_defaults=True)
    if (distill := config.distill).steps:
        values["distill"] = distill.model_dump(mode="json", exclude=UNKEYED, exclude_defaults=True)
    return values


def _text_settings(text: Text, count: str) -> dict[str, Any]:
    """Return how a text is read and cut. `count` is the key for its number of windows."""
    stated = text.model_dump(mode="json", include={"source", count, "length"})
    keys = {*Data.model_fields, count, "precision"}
    return stated | text.model_dump(mode="json", include=keys, exclude_defaults=True)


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
    words.update(*config.formats.values(), *config.allocated.values(), config.tensor_types)
    sizes = (config.target_bytes, config.fit.memory if config.fit else None)
    words.update(size_name(size) for size in sizes if size)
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
