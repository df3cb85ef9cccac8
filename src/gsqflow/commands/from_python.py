"""`gsqflow.run` and `gsqflow.plan`."""

import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from gsqflow.commands.plan import plan_source
from gsqflow.config.loading import read_values
from gsqflow.config.variants import Sweep
from gsqflow.errors import GsqflowError
from gsqflow.store.output import open_sweep

ConfigSource = str | PathLike[str] | Mapping[str, Any]
QUOTED_LINES = 20  # of a failed run's output, in its error


def plan(config: ConfigSource, variant: str | None) -> dict[str, Any]:
    if isinstance(config, Mapping):
        plans = plan_source(None, _plain(config), variant)
    else:
        plans = plan_source(Path(config), {}, variant)
    return json.loads(json.dumps(plans.get(variant or "", plans)))


def run(config: ConfigSource) -> Sweep:
    """Run to the end, and return the config of each output."""
    if not isinstance(config, Mapping):
        if Path(config).is_dir():
            raise GsqflowError(f"{config} is a folder, and a run needs its config file.")
        sweep = open_sweep([Path(config)])
        _run_command(Path(config))
        return sweep
    values = read_values([], _plain(config))
    sweep = open_sweep([], values)
    with TemporaryDirectory() as folder:
        file = Path(folder, "config.yaml")
        file.write_text(yaml.safe_dump(values, sort_keys=False), "utf-8")
        _run_command(file)
    return sweep


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as a file would hold them."""

    def converted(value: Any) -> Any:
        return dict(value) if isinstance(value, Mapping) else os.fspath(value)

    try:
        return json.loads(json.dumps(config, default=converted))
    except (TypeError, ValueError) as error:
        raise GsqflowError(
            f"A config holds text, paths, numbers, booleans, lists and mappings: {error}."
        ) from None


def _run_command(file: Path) -> None:
    """Snakemake takes over its process's signals and event loop, so it gets one of its own.

    Its output goes through `sys.stdout`, which is what a notebook shows.
    """
    lines: deque[str] = deque(maxlen=QUOTED_LINES)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "gsqflow.cli", "run", str(file.absolute())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                lines.append(line)
                print(line, end="", flush=True)
        except BaseException:  # on an interrupt, the jobs save before the caller goes on
            process.terminate()
            process.stdout.read()
            process.wait()
            raise
    if process.returncode:
        raise GsqflowError(f"The run failed. It ended with:\n{''.join(lines).strip()}")
