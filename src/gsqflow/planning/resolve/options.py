"""Checks of options that exclude each other, or that need an extra."""

from importlib.util import find_spec

from gsqflow.config.recipe import FileInit, Quant
from gsqflow.config.schema import Config
from gsqflow.config.whole_model import WholeModelTraining
from gsqflow.errors import GsqflowError
from gsqflow.export.declarations import GGUF
from gsqflow.formats.widths import nominal_bits
from gsqflow.models.shape import ModelShape
from gsqflow.planning.resolve.choice import choose_layers

FACTOR_KEYS = ("residual", "kv_factor", "sign_gradient")


def check_options(config: Config, shape: ModelShape) -> None:
    for layer, override in config.layers.items():
        if override.init != config.init and FileInit in (type(override.init), type(config.init)):
            raise GsqflowError(
                f"layers.{layer}.init: a GGUF file is the start of all layers or none."
            )
        if override.quant.method != config.quant.method:
            raise GsqflowError(f"layers.{layer}.quant.method: all layers must have the same.")
    if config.quant.is_factored:
        _check_factors(config, shape)
    else:
        _check_codes(config)
    if config.distill.steps:
        warmup = {"warmup": config.distill.warmup_steps}
        check_whole_model_training("distill", config.distill.model_copy(update=warmup), config)
    if (config.eval.server or config.eval.base_server) and not (
        config.eval.tasks or config.eval.answers
    ):
        raise GsqflowError("A server has nothing to do without eval.tasks or eval.answers.")


def _check_codes(config: Config) -> None:
    for quant in (recipe.quant for recipe in config.recipes):
        stated = [key for key in FACTOR_KEYS if getattr(quant, key) != getattr(Quant(), key)]
        if nominal_bits(quant.bits) < 1 or stated:
            key = stated[0] if stated else "bits below 1"
            raise GsqflowError(f"quant.{key} needs `method: littlebit` beside it.")


def _check_factors(config: Config, shape: ModelShape) -> None:
    recipes = config.recipes
    if any(nominal_bits(recipe.quant.bits) > 1 for recipe in recipes):
        raise GsqflowError("With `method: littlebit`, set quant.bits from 0.1 to 1.")
    clashes = {
        "target_bits": config.target_bits,
        "target_size": config.target_size,
        "a quantized embedding or head": config.tables,
        "allocation": config.allocation,
        "bits in a pattern": any(rule.bits for rule in config.include),
        "GGUF": GGUF.name in config.export
        or config.formats
        or any(r.quant.format for r in recipes),
        "init": any(recipe.init != "gptq" for recipe in recipes),
        "staged phases": any(recipe.phases == "staged" for recipe in recipes),
    }
    if found := [name for name, clash in clashes.items() if clash]:
        raise GsqflowError(f"`method: littlebit` can't go with {found[0]}.")
    if any(choice.experts for choice in choose_layers(config, shape).values()):
        raise GsqflowError(
            "`method: littlebit` can't factor routed experts. Add `exclude: experts`."
        )


def check_extras(config: Config) -> None:
    needs = {
        ("eval.tasks", "lm_eval", "eval"): config.eval.tasks,
        ("distill.launcher", "ray", "ray"): config.distill.steps
        and config.distill.launcher == "ray",
        ("train.launcher", "ray", "ray"): config.train and config.train.launcher == "ray",
        ("wandb.project", "wandb", "wandb"): config.wandb.project,
    }
    for (key, package, extra), needed in needs.items():
        if needed and not find_spec(package):
            raise GsqflowError(
                f"{key} needs an extra. In gsqflow's checkout: pip install '.[{extra}]'"
            )


def check_whole_model_training(key: str, settings: WholeModelTraining, config: Config) -> None:
    """`settings` are those of the section `key`, with the warm-up filled in."""
    if settings.batch % (processes := settings.gpus or config.gpus):
        raise GsqflowError(
            f"{key}.batch is {settings.batch}, which {processes} processes can't share evenly."
        )
    if (settings.warmup or 0) >= settings.steps:
        raise GsqflowError(f"{key}.warmup of {settings.warmup} takes all {settings.steps} steps.")
    if settings.ray_address and settings.launcher != "ray":
        raise GsqflowError(f"{key}.ray_address needs `launcher: ray` beside it.")
