"""The `gsqflow` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from gsqflow import display
from gsqflow.config.loading import load_config
from gsqflow.errors import GsqflowError
from gsqflow.runner.launch import launch

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

PASS_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The run's YAML file.")]


@app.callback()
def describe() -> None:
    """Shrink a language model to a few bits a weight."""


@app.command(context_settings=PASS_FLAGS_ON)
def run(config: ConfigFile, context: typer.Context) -> None:
    """Run the pipeline, or go on with it. Further flags go to Snakemake."""
    launch(config, context.args)


def main() -> None:
    try:
        app()
    except GsqflowError as error:
        display.console(stderr=True).print(f"Error: {error}", style="red")
        sys.exit(1)
