"""The manifest's formats, each from the one before."""

import math
from datetime import datetime

from pydantic import BaseModel

from gsqflow.config.defaults import Kind
from gsqflow.config.recipe import Recipe
from gsqflow.config.schema import PER_LAYER, CompletedConfig
from gsqflow.config.text import SELF
from gsqflow.models.projection import Values, project_linears
from gsqflow.models.shape import ModelShape
from gsqflow.store.migrations.stated import guess_stated


class Earlier(BaseModel):
    """What a manifest of format 4 says of code that is gone, for its jobs to be found."""

    edition: int
    fitted: dict[str, bool]  # whether GGUF types' scales were, by override and under "" otherwise
    last_read: float  # the model's shards in subfolders, which may have no digests


def upgraded_manifest(values: Values) -> Values:
    for version, migrate in _MANIFESTS.items():
        if values["format"] == version:
            values = migrate(values) | {"format": version + 1}
    return values | {"config": _with_later_keys(values)}


def _with_later_keys(values: Values) -> CompletedConfig:
    """Say what a run did before there were keys for it, so that the output pins that."""
    config = CompletedConfig.model_validate(values["config"])
    for recipe in config.recipes:
        before = {"row_tiles": 1, "column_scales": False}
        lacking = {key: before[key] for key in before.keys() - recipe.gptq.model_fields_set}
        recipe.gptq = recipe.gptq.model_copy(update=lacking)
    if "rewrite" not in config.model_fields_set:
        config.rewrite = False
    if "gguf" in config.export and PER_LAYER not in config.model_fields_set:
        shape = ModelShape.model_validate(values["model"]["shape"])
        config.per_layer_embedding = "bf16" if shape.per_layer_width else None
        config.gguf = config.gguf.model_copy(update={"keep_mxfp4": shape.text_family != "gpt_oss"})
    return config


def _from_format_1(values: Values) -> Values:
    """Each source is one file, and a few widths describe blocks that are all alike."""
    names = {values["config"][key]["source"] for key in ("data", "eval")} - {SELF}
    shape = values["model"]["shape"]
    widths = {
        "hidden_size": shape["width"],
        "intermediate_size": shape["mlp_width"],
        "head_dim": 1,
        "num_attention_heads": shape["query_width"],
        "num_key_value_heads": shape["key_width"],
    }
    shape = shape | {
        "text_family": shape["family"],
        "kinds": [project_linears(widths, "llama", 0, sparse=False)],
        "kind_by_layer": [0] * shape["layers"],
        "experts": None,
    }
    model = values["model"] | {"shape": shape}
    return values | {"text_files": {name: [name] for name in names}, "model": model}


def _from_format_2(values: Values) -> Values:
    """The default recipe is the same at all bits."""
    return values | {"uniform_defaults": True}


def _from_format_3(values: Values) -> Values:
    """A flag stands for the edition, and shards in subfolders have no digests."""
    edition = 1 if values["uniform_defaults"] else 2
    return values | {
        "config": {"cpu_precision": "float32"} | values["config"] | {"edition": edition}
    }


def _from_format_4(values: Values) -> Values:
    """An edition stands for the defaults, and neither the stated keys nor the jobs are listed."""
    old, last = dict(values["config"]), values["attempts"][-1]
    recipes = {"": old, **old.get("layers", {})}
    earlier = Earlier(
        edition=old.pop("edition"),
        fitted={n: r.get("gptq", {}).get("scale_search") == "fitted" for n, r in recipes.items()},
        last_read=datetime.fromisoformat(last["ended"] or last["started"]).timestamp(),
    )
    old["probe"] = {key: value for key, value in old.get("probe", {}).items() if key != "windows"}
    config = CompletedConfig.model_validate(old)
    distill = config.distill
    is_used = distill.steps and distill.train == "codes"
    if not is_used or distill.code_rate == distill.usual_code_rate(config.quant):
        distill.code_rate = None
    # One GGUF type anywhere gave the whole config their defaults.
    if config.uses_gguf_types and config.kind_of(config.quant) != Kind.GGUF_TYPES:
        config.typed_recipe = Recipe(**{n: getattr(config, n) for n in Recipe.model_fields})
    stated = guess_stated(config)
    if (shape := ModelShape.model_validate(values["model"]["shape"])).experts:
        fitting = max(1, (1 << 27) // max(1, shape.expert_weights))
        config.experts.shards = config.experts.shards or math.ceil(shape.experts.count / fitting)
    return values | {"stated": stated, "config": config, "jobs": [], "earlier": earlier}


_MANIFESTS = {1: _from_format_1, 2: _from_format_2, 3: _from_format_3, 4: _from_format_4}
