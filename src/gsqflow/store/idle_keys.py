"""Refusing a key that would be ignored, since its switch is off.

Whoever states one expects another model than they would get. Elsewhere an unused key is
harmless, as `hessian` is beside `init: rtn`, and lets one config serve several trials.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from gsqflow.config.completion import completed
from gsqflow.config.pins import dotted
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.store.history import read_history
from gsqflow.store.layout import Layout


def refuse_idle_keys(configs: Iterable[Config], layouts: Collection[Layout]) -> None:
    """One of a sweep's `configs` is enough to give a key its effect.

    An output that has already run with a value goes on with it.
    """
    idle, used = {}, set()
    for config in configs:
        stated = _by_key(config, exclude_unset=True, exclude_defaults=True)
        for key, has_effect, needed in _switches(completed(config)):
            if has_effect:
                used.add(key)
            elif key in stated:
                idle[key] = stated[key], needed
    for key in sorted(idle.keys() - used):
        value, needed = idle[key]
        earlier = (run.config for layout in layouts for run in read_history(layout))
        if not any(_by_key(config).get(key) == value for config in earlier):
            raise GsqflowError(f"{key} has no effect without `{needed}`. Add that, or remove it.")


def _by_key(config: Config, **options: Any) -> dict[str, Any]:
    return dotted(config.model_dump(mode="json", **options))


def _switches(config: Config) -> Iterator[tuple[str, bool, str]]:
    """Yield each such key, whether it has an effect, and what that takes."""
    yield "gguf.types", config.chooses_types, "target_size"
    sources = {part.source for text in config.texts.values() for part in text.parts}
    for source in config.card.texts:
        yield f"card.texts.{source}", source in sources, f"source: {source}"
    if config.distill.steps:
        yield "distill.code_rate", config.distill.train == "codes", "distill.train: codes"
    for name, section in (("distill", config.distill), ("train", config.train)):
        if section and section.steps:
            for key, decay in (("cycles", "cosine_restarts"), ("stable_share", "wsd")):
                yield f"{name}.{key}", section.decay == decay, f"{name}.decay: {decay}"
    if config.train and (curriculum := config.train.curriculum):
        yield "train.curriculum.latents", curriculum.mode == "latent", "mode: latent"
