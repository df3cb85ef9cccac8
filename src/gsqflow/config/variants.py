"""A sweep: a config's `variants`, each a whole config with an output folder of its own."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from gsqflow import limits
from gsqflow.config.loading import origin_of, read_values, validated, with_changes
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError

T = TypeVar("T")
FOLDER = "variants"
NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
# Results are shared by key, and these decide bytes or paths without being part of one.
COMMON_KEYS = ("output", "variants", "device", "threads", "cpu_precision", "gpus", "cuda", "card")
LEAST_PART = 100_000  # bytes. A smaller `gguf.split_size` has lost its unit


@dataclass(frozen=True)
class Sweep:
    root: Path
    configs: dict[str, Config]  # a config without variants is alone here, under no name

    @property
    def has_variants(self) -> bool:
        return "" not in self.configs


def pick(variants: Mapping[str, T], name: str | None) -> T:
    if (name or "") in variants:
        return variants[name or ""]
    if "" in variants:
        raise GsqflowError("This config has no variants; leave out --variant.")
    raise GsqflowError(
        f"Choose one of the variants, with --variant or as an argument: {', '.join(variants)}."
    )


def load_sweep(paths: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> Sweep:
    values = read_values(paths, overrides)
    base = _checked(values, origin_of(paths))
    if not base.variants:
        return Sweep(base.output_folder, {"": base})
    if len(base.variants) > limits.VARIANTS:
        raise GsqflowError(f"variants: a sweep may have {limits.VARIANTS:,} at most.")
    if len({name.lower() for name in base.variants}) < len(base.variants):
        raise GsqflowError("variants: two names differ only in case, and would share a folder.")
    configs = {}
    for name, changes in base.variants.items():
        if not re.fullmatch(NAME, name):
            raise GsqflowError(
                f"variants: `{name}` names a folder, so it takes up to 64 letters, digits, "
                "and after the first also `.`, `_` and `-`."
            )
        if common := [key for key in COMMON_KEYS if key in (changes or {})]:
            raise GsqflowError(f"variants.{name}: `{common[0]}` is the same for all variants.")
        if isinstance((changes or {}).get("target_size"), list):
            raise GsqflowError(f"variants.{name}: a variant has one target_size, and not a list.")
        own = {"output": str(base.output_folder / FOLDER / name), "variants": {}}
        origin = f"{origin_of(paths)}, with the changes of variant {name},"
        configs[name] = _checked(with_changes(values, changes or {}) | own, origin)
    return Sweep(base.output_folder, configs)


def _checked(values: Mapping[str, Any], origin: str) -> Config:
    """Validate, and refuse what a stored config may still hold."""
    config = validated(values, origin)
    if (size := int(config.gguf.split_size)) < LEAST_PART:
        raise GsqflowError(
            f"{origin} is not valid:\n  gguf.split_size: {size:,} bytes is too small for a part. "
            "Give a size with its unit, such as 50GB."
        )
    return config
