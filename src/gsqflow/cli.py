"""The `gsqflow` command."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from gsqflow import display
from gsqflow.commands import clean as cleaning
from gsqflow.commands import plan as planning
from gsqflow.commands import status as watching
from gsqflow.config.groups import PHASES
from gsqflow.driver import rerun as rerunning
from gsqflow.driver.launch import launch
from gsqflow.errors import GsqflowError
from gsqflow.pipeline.selection import SELECTABLE, Selection
from gsqflow.store.output import exclusive, look_at, look_at_all
from gsqflow.store.overview import overview

app = typer.Typer(
    help="Shrink a language model to a few bits a weight.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

PASS_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The run's YAML file.")]
Source = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file or an output folder.")]
Layer = Annotated[int | None, typer.Option(help="A layer's number, from 0.")]
Stage = Annotated[str | None, typer.Option(help=f"One of {', '.join(SELECTABLE)}.")]
Shard = Annotated[int | None, typer.Option(help="One shard of a layer's experts, from 0.")]
Phase = Annotated[str | None, typer.Option(help=f"Of a staged layer: {', '.join(PHASES)}.")]
Variant = Annotated[str | None, typer.Option(help="One of a sweep's variants.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", "--dryrun", "-n", help="Change nothing.")]


@app.command(context_settings=PASS_FLAGS_ON)
def run(config: Config, context: typer.Context) -> None:
    """Run the pipeline, or go on with it. Further flags go to Snakemake."""
    launch(config, context.args)


@app.command(context_settings=PASS_FLAGS_ON)
def rerun(
    config: Config,
    context: typer.Context,
    layer: Layer = None,
    stage: Stage = None,
    shard: Shard = None,
    phase: Phase = None,
    variant: Variant = None,
    dry_run: DryRun = False,
) -> None:
    """Recompute a layer or a stage, retraining no other layer. Further flags go to Snakemake."""
    rerunning.request(Selection(layer, stage, shard, phase), variant)
    launch(config, [*context.args, *(["--dry-run", "--quiet", "rules"] if dry_run else [])])


@app.command()
def plan(config: Source, variant: Variant = None, as_json: AsJson = False) -> None:
    """Estimate jobs, disk, memory and the final size, without downloading weights."""
    works = look_at_all(config, False, variant)
    _print_each({n: planning.gather(w) for n, w in works.items()}, variant, planning.show, as_json)


@app.command()
def status(
    config: Source,
    verify: Annotated[bool, typer.Option(help="Check every byte; exit 1 on damage.")] = False,
    variant: Variant = None,
    as_json: AsJson = False,
) -> None:
    """Show which stages of which layers are done, with losses and the time left."""
    works = look_at_all(config, verify, variant)
    gathered = {name: overview(work) for name, work in works.items()}
    _print_each(gathered, variant, watching.show, as_json)
    if verify and any(works[name].damage or gathered[name]["edited"] for name in works):
        raise typer.Exit(1)


@app.command()
def inspect(
    config: Source,
    layer: Layer = None,
    stage: Stage = None,
    shard: Shard = None,
    phase: Phase = None,
    variant: Variant = None,
    as_json: AsJson = False,
) -> None:
    """Explain a result: activations, Hessians, codes, the loss curve."""
    from gsqflow.commands import inspect as inspecting  # imports torch

    work, selection = look_at(config, variant=variant), Selection(layer, stage, shard, phase)
    _print(inspecting.gather(work, selection), inspecting.show, as_json)


@app.command()
def report(config: Source, variant: Variant = None) -> None:
    """Write report.html and the model card from the results so far. A run ends with this too."""
    from gsqflow.report.writing import write_report  # imports matplotlib

    for work in look_at_all(config, False, variant).values():
        if not work.layout.manifest.exists():
            raise GsqflowError(f"No run has begun in {work.layout.root}.")
        try:
            print(write_report(work))
        except OSError as error:
            raise GsqflowError(f"Can't write to {work.layout.root}: {error.strerror}.") from error


@app.command()
def clean(
    config: Source,
    dry_run: DryRun = False,
    yes: Annotated[bool, typer.Option("--yes", help="Delete the last run's results too.")] = False,
    variant: Variant = None,
    as_json: AsJson = False,
) -> None:
    """Delete superseded results and whatever else the config no longer uses."""
    work = look_at(config, variant=variant)
    entries = cleaning.gather(work)
    if entries and not dry_run:
        with exclusive(work.layout):
            work = look_at(config, variant=variant)  # a run may have ended since
            entries = cleaning.gather(work)
            in_place = sum(entry["in_place"] for entry in entries)
            if in_place and not yes:
                raise GsqflowError(
                    f"{config} differs from the last run's config, so this would delete {in_place} "
                    f"of that run's results. Add --yes to do so, or keep them by giving "
                    f"{work.layout.root} in place of the config."
                )
            cleaning.delete(work, entries)
    verb = "Would remove" if dry_run else "Removed"
    _print(entries, lambda rows: cleaning.show(rows, verb), as_json)


def _print(data: Any, show: Callable[[Any], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(data, indent=2))
    else:
        show(data)


def _print_each(
    by_variant: dict[str, Any], named: str | None, show: Callable[[Any], None], as_json: bool
) -> None:
    """A whole sweep's JSON has an entry for each variant."""
    if (named or "") in by_variant:
        _print(by_variant[named or ""], show, as_json)
    elif as_json:
        _print(by_variant, show, as_json)
    else:
        for data in by_variant.values():
            show(data)
            print()


def main() -> None:
    with display.plain_errors():
        app()
