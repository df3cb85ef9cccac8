"""What the user had stated, for a manifest of format 4, which holds only the completed config.

A value that may have been a default counts as one, so that the output keeps it as a pin.
"""

from collections.abc import Collection
from typing import Any

from gsqflow.config.defaults import Values
from gsqflow.config.pins import RECIPE_KEYS, RUN_KEYS, differing
from gsqflow.config.schema import Config
from gsqflow.config.values import Section

# The defaults that format 4 may hold, for the keys where a wrong guess would matter most.
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "export": (["hf"],),
    "quant.bits": (3,),
    "quant.group_size": (64,),
    **{f"{text}.source": ("self",) for text in ("data", "eval")},
    **{f"{text}.length": (512,) for text in ("data", "eval")},
    **{f"{text}.text_field": (None, "text") for text in ("data", "eval")},
    "data.sequences": (64,),
    "data.held_out": (4,),
    "eval.windows": (16,),
    "hessian.sequences": (64, 128),
    "hessian.sequential": (False, True),
    "gptq.shrinkage": (0, 0.3, 0.4),
    "gumbel.steps": (10, 40),
    "gumbel.batch": (2,),
    "distill.code_rate": (None, 3e-4),
}
# Of those keys and the usually empty ones, these may have had their values from a preset.
_EFFORT_KEYS = {
    *("data.source", "data.sequences", "data.held_out", "data.length", "hessian.sequences"),
    *("eval.source", "eval.windows", "eval.length", "eval.replies", "distill.steps"),
    *("gumbel.steps", "gumbel.batch", "gumbel.pool"),
}
_PAPER_KEYS = {
    *("hessian.sequences", "hessian.sequential", "gptq.shrinkage"),
    *("gumbel.hessian_steps", "gumbel.noise_batch", "gumbel.logit_rate"),
}


def guess_stated(config: Config) -> Values:
    preset_keys = _EFFORT_KEYS if config.effort else set()
    if config.recipe_name == "paper":
        preset_keys = preset_keys | _PAPER_KEYS
    shaping = RECIPE_KEYS | RUN_KEYS
    stated = config.model_dump(mode="json", exclude=shaping, exclude_defaults=True)
    stated.pop("typed_recipe", None)
    guessed = _stated_in(config, "", preset_keys)
    stated |= {key: value for key, value in guessed.items() if key in shaping}
    if config.target_size:  # which `export` gives its meaning
        stated["export"] = config.export
    if config.init_gguf:  # these came from the file
        stated = {key: stated[key] for key in stated.keys() - {"formats", "embedding", "head"}}
    usual = config.quant.model_dump(mode="json")
    stated["layers"] = {
        layer: {"quant": differing(override.quant.model_dump(mode="json"), usual)}
        for layer, override in config.layers.items()
    }
    return stated


def _stated_in(section: Section, prefix: str, preset_keys: Collection[str]) -> Values:
    values, stated = section.model_dump(mode="json"), {}
    for name, field in type(section).model_fields.items():
        key, value = prefix + name, getattr(section, name)
        is_usually_empty = field.is_required() or not field.default
        if isinstance(value, Section):
            inner = _stated_in(value, f"{key}.", preset_keys)
            if inner or is_usually_empty:
                stated[name] = inner
        elif key in preset_keys:
            continue
        elif value not in _DEFAULTS[key] if key in _DEFAULTS else value and is_usually_empty:
            stated[name] = values[name]
    return stated
