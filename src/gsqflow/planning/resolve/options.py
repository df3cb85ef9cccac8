"""Checks of options that exclude each other, or that need an extra."""

from importlib.util import find_spec

from gsqflow.config.recipe import FileInit
from gsqflow.config.schema import Config
from gsqflow.config.whole_model import WholeModelTraining
from gsqflow.errors import GsqflowError
from gsqflow.models.shape import ModelShape
from gsqflow.planning.graph.methods import method_of


def check_options(config: Config, shape: ModelShape) -> None:
    for layer, override in config.layers.items():
        if override.init != config.init and FileInit in (type(override.init), type(config.init)):
            raise GsqflowError(
                f"layers.{layer}.init: a GGUF file is the start of all layers or none."
            )
        if override.quant.method != config.quant.method:
            raise GsqflowError(f"layers.{layer}.quant.method: all layers must have the same.")
    method_of(config).check(config, shape)
    if config.distill.steps:
        warmup = {"warmup": config.distill.warmup_steps(config.defaults)}
        check_whole_model_training("distill", config.distill.model_copy(update=warmup), config)
    if (config.eval.server or config.eval.base_server) and not (
        config.eval.tasks or config.eval.answers
    ):
        raise GsqflowError("A server has nothing to do without eval.tasks or eval.answers.")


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
