"""Which config a Snakemake process follows."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gsqflow.config.schema import Config
from gsqflow.config.variants import Sweep
from gsqflow.display import warn
from gsqflow.driver.launch import CONFIG_VARIABLE
from gsqflow.driver.snakemake_internals import Snakemake
from gsqflow.errors import GsqflowError
from gsqflow.store.output import open_sweep


def read_sweep(snakemake: Snakemake, config: dict[str, Any]) -> Sweep:
    """Read a module's `config:`, and otherwise the files of the command line or the demo's."""
    if not snakemake.is_module:
        # We read the files ourselves, for errors that name the line.
        paths = [Path(os.environ[CONFIG_VARIABLE])] if CONFIG_VARIABLE in os.environ else []
        paths += snakemake.config_files
        demo = snakemake.folder / "config" / "config.yaml"
        return open_sweep(paths or [demo], snakemake.config_values)
    if snakemake.is_callers_whole_config(config):
        config = _without_callers_keys(config, speaks=snakemake.is_main_process)
    sweep = open_sweep([], config)
    if snakemake.moves_path(sweep.root):
        raise GsqflowError(
            "The gsqflow module can't take a `prefix:` or a storage provider. "
            "Set `output` in its config."
        )
    return sweep


def _without_callers_keys(config: Mapping[str, Any], speaks: bool) -> dict[str, Any]:
    known = [field.alias or name for name, field in Config.model_fields.items()]
    for key in config:
        close = difflib.get_close_matches(str(key), known, n=1, cutoff=0.8)
        if speaks and close and key not in known:
            warn(f"gsqflow ignores the config's key {key}; did you mean {close[0]}?")
    return {key: value for key, value in config.items() if key in known}
