"""Refusing a stated key that the rest of the config leaves without any effect.

A key may rest while its whole section is switched off, as by `steps: 0`.
"""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatch
from typing import Any

from gsqflow.config.completion import completed
from gsqflow.config.pins import dotted
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.formats.widths import TERNARY, nominal_bits
from gsqflow.store.history import read_history
from gsqflow.store.layout import Layout

Rule = tuple[str, bool, str]  # patterns of keys, whether they have an effect, and what that takes
OF_CODES = "logits shifts ternary kappa tau noise_batch scale_steps state hessian_steps"


def refuse_idle_keys(configs: Iterable[Config], layouts: Collection[Layout]) -> None:
    """One of a sweep's `configs` is enough to give a key its effect.

    An output that has already run with a value goes on with it.
    """
    idle, used = {}, set()
    for config in configs:
        stated = _by_key(config, exclude_unset=True, exclude_defaults=True)
        unmet = [rule for rule in _rules(completed(config)) if not rule[1]]
        for key, value in stated.items():
            name = re.sub(r"^layers\.\d+\.", "", key)
            for patterns, _, needed in unmet:
                if any(fnmatch(name, pattern) for pattern in patterns.split()):
                    idle[key] = value, needed
                    break
            else:
                used.add(key)
    for key in sorted(idle.keys() - used):
        value, needed = idle[key]
        earlier = (run.config for layout in layouts for run in read_history(layout))
        if not any(_by_key(config).get(key) == value for config in earlier):
            raise GsqflowError(f"{key} has no effect without {needed}. Add that, or remove it.")


def _by_key(config: Config, **options: Any) -> dict[str, Any]:
    return dotted(config.model_dump(mode="json", **options))


def _rules(config: Config) -> list[Rule]:
    distill, scoring, has_target = config.distill, config.eval, _has_target(config)
    asks = bool(scoring.tasks or scoring.answers or config.train)
    rules = [
        *_layer_rules(config),
        ("probe.*", has_target, "`target_size` or `target_bits`"),
        ("probe.bits", not config.chooses_types, "an `export` other than gguf"),
        ("eval.few_shot", bool(scoring.tasks), "`eval.tasks`"),
        ("eval.limit eval.answer_tokens eval.chat", asks, "`eval.tasks` or `eval.answers`"),
    ]
    if distill.steps:
        rules.append(("distill.code_rate", distill.train == "codes", "`distill.train: codes`"))
        rules.append(("distill.teacher", distill.losses.needs_teacher, "a `kl` or `hidden` loss"))
    for name, section in (("distill", distill), ("train", config.train)):
        if section and section.steps:
            for key, decay in (("cycles", "cosine_restarts"), ("stable_share", "wsd")):
                rules.append((f"{name}.{key}", section.decay == decay, f"`{name}.decay: {decay}`"))
    if config.train and (curriculum := config.train.curriculum):
        rules.append(("train.curriculum.latents", curriculum.mode == "latent", "`mode: latent`"))
    return rules


def _layer_rules(config: Config) -> list[Rule]:
    recipes = config.recipes
    if config.quant.is_factored:
        patterns = [f"gumbel.{key}" for key in OF_CODES.split()]
        patterns += ["gptq.*", "hessian.sequential", "hessian.limit_outliers"]
        return [(" ".join(patterns), False, "`quant.method: gsq`")]
    # Planning or a job has yet to settle these widths.
    is_open = _has_target(config) or config.uses_gguf_types or bool(config.allocation)
    widths = [recipe.quant.bits for recipe in recipes]
    widths += [rule.bits for rule in config.include if rule.bits]
    solves = is_open or bool(config.tables) or any(recipe.solves for recipe in recipes)
    is_staged = any(recipe.phases == "staged" for recipe in recipes)
    is_wide = max(map(nominal_bits, widths)) >= 3
    of_gptq = "hessian.* gptq.damping gptq.shrinkage gptq.drift_correction gptq.order"
    return [
        ("gumbel.hessian_steps", is_staged, "`phases: staged`"),
        ("gumbel.ternary", is_open or TERNARY in widths, "ternary codes"),
        ("gumbel.shifts", is_open or is_wide, "codes of 3 bits or more"),
        (of_gptq, solves or is_staged, "`init: gptq`"),
    ]


def _has_target(config: Config) -> bool:
    return bool(config.target_bits or config.target_size)
