"""The `gsqflow` command."""

import json
import re
import shlex
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from gsqflow import display
from gsqflow.commands import clean as cleaning
from gsqflow.commands import init as starting
from gsqflow.commands import plan as planning
from gsqflow.commands import publish as publishing
from gsqflow.commands import quantize as quantizing
from gsqflow.commands import status as watching
from gsqflow.config.groups import PHASES
from gsqflow.config.loading import read_values
from gsqflow.driver import rerun as rerunning
from gsqflow.driver.launch import launch
from gsqflow.driver.snakemake_internals import keeping_text, parse_config
from gsqflow.driver.stopping import ending_at_once
from gsqflow.errors import GsqflowError
from gsqflow.gguf import pinned_converter
from gsqflow.planning.graph.selection import SELECTABLE, Selection
from gsqflow.store.manifest import require_manifest
from gsqflow.store.output import exclusive, look_at, look_at_all
from gsqflow.store.overview import overview
from gsqflow.store.release import release_damage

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
Phase = Annotated[
    str | None, typer.Option(help=f"Of a staged layer: {', '.join(PHASES)}. Of `train`: 0, 1, ...")
]
Variant = Annotated[str | None, typer.Option(help="One of a sweep's variants.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRun = Annotated[bool, typer.Option("--dry-run", "--dryrun", "-n", help="Change nothing.")]
OVERRIDE_FLAGS = ("--config", "-C")
Model = Annotated[str, typer.Argument(help="A hub id or a folder.")]
SIZE_FLAG = "--size"
Sizes = Annotated[
    list[str] | None,
    typer.Option(
        SIZE_FLAG,
        metavar="SIZE...",
        help="The most that the result may take, as in 3.5GB or 3.2bpw. Several give a file each.",
    ),
]
Engine = Annotated[
    starting.Engine | None, typer.Option("--for", help="The engine that is to run the result.")
]
# What a further value of a flag looks like.
FURTHER_VALUES = dict.fromkeys(OVERRIDE_FLAGS, r"\w[\w.-]*=.*")
FURTHER_VALUES[SIZE_FLAG] = r"[\d.]+ ?([kmgt]i?b?|bpw),?"
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        *OVERRIDE_FLAGS,
        metavar="KEY=VALUE...",
        help="Override the file, as in Snakemake: --config seed=1 'quant={bits: 2}'.",
    ),
]


class WithOverrides(TyperCommand):
    """Lets one `--config` take several values, as Snakemake's does, and one `--size` too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            flag, _, value = word.partition("=")
            if flag in FURTHER_VALUES and value:
                words += [flag, value]
                continue
            further = FURTHER_VALUES.get(words[-2]) if len(words) > 1 else None
            if further and re.fullmatch(further, word, re.IGNORECASE | re.DOTALL):
                words.append(words[-2])
            words.append(word)
        return super().parse_args(ctx, words)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gsqflow {metadata.version('gsqflow')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


@app.command(cls=WithOverrides)
def quantize(
    model: Model,
    sizes: Sizes = None,
    output: Annotated[
        str | None, typer.Option(metavar="DIR", help="By default results/<model>-<size>.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(help="Take the most effort that fits this time, as in 8h.")
    ] = None,
    engine: Engine = None,
    dry_run: DryRun = False,
    overrides: Overrides = None,
) -> None:
    """Shrink the model to that size: a draft, unless it is given more effort."""
    seconds = None if time is None else quantizing.parse_time(time)
    typed = _typed(model, sizes, output, overrides)
    prepared = quantizing.prepare(starting.for_engine(typed, engine), seconds)
    quantizing.show_plan(prepared, dry_run)
    if not dry_run:
        prepared.save()
        print(prepared.describe())
        launch(prepared.file, [], [])
        quantizing.show_next_steps(prepared)


@app.command(cls=WithOverrides)
def init(
    model: Model,
    sizes: Sizes = None,
    file: Annotated[Path, typer.Option(help="The config to write.")] = Path("gsqflow.yaml"),
    engine: Engine = None,
    tensor_parallel_size: Annotated[
        int, typer.Option(min=1, help="The GPUs that vLLM is to split each layer over.")
    ] = 1,
    overrides: Overrides = None,
) -> None:
    """Write a short config for this machine, which shrinks the model to that size."""
    typed = read_values([], _typed(model, sizes, None, overrides))
    planning.show_all(starting.write_config(file, typed, engine, tensor_parallel_size).projections)
    print(f"Wrote {file}. Start it with: gsqflow run {shlex.quote(str(file))}")


@app.command(cls=WithOverrides, context_settings=PASS_FLAGS_ON)
def run(config: Config, context: typer.Context, overrides: Overrides = None) -> None:
    """Run the pipeline, or go on with it. Targets and further flags go to Snakemake."""
    _launch(config, overrides, context.args)


@app.command(cls=WithOverrides, context_settings=PASS_FLAGS_ON)
def rerun(
    config: Config,
    context: typer.Context,
    layer: Layer = None,
    stage: Stage = None,
    shard: Shard = None,
    phase: Phase = None,
    variant: Variant = None,
    dry_run: DryRun = False,
    overrides: Overrides = None,
) -> None:
    """Recompute a layer or a stage, retraining no other layer. Further flags go to Snakemake."""
    rerunning.request(Selection(layer, stage, shard, phase), variant)
    _launch(
        config, overrides, [*context.args, *(["--dry-run", "--quiet", "rules"] if dry_run else [])]
    )


@app.command(cls=WithOverrides)
def plan(
    config: Source, variant: Variant = None, as_json: AsJson = False, overrides: Overrides = None
) -> None:
    """Project hours, memory, disk and the final size, without weights. Exit 1 if it won't fit."""
    plans = planning.plan_source(config, _parsed(overrides), variant)
    _print(plans.get(variant or "", plans), lambda _: planning.show_all([*plans.values()]), as_json)
    if not all(projected["fits"] for projected in plans.values()):
        raise typer.Exit(1)


@app.command(cls=WithOverrides)
def status(
    config: Source,
    verify: Annotated[bool, typer.Option(help="Check every byte; exit 1 on damage.")] = False,
    variant: Variant = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Show which stages of which layers are done, with losses and the time left."""
    works = look_at_all(config, verify, variant, _parsed(overrides))
    in_release = release_damage(next(iter(works.values())).layout.shared, verify)
    gathered = {name: overview(work, in_release) for name, work in works.items()}
    _print_each(gathered, variant, watching.show, as_json)
    altered = any(
        state["edited"] or state["manifest_damage"] or (state["published"] or {}).get("damage")
        for state in gathered.values()
    )
    if verify and (altered or in_release or any(work.damage for work in works.values())):
        raise typer.Exit(1)


@app.command(cls=WithOverrides)
def inspect(
    config: Source,
    layer: Layer = None,
    stage: Stage = None,
    shard: Shard = None,
    phase: Phase = None,
    variant: Variant = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Explain a result: activations, Hessians, codes, the loss curve."""
    from gsqflow.commands import inspect as inspecting  # imports torch

    work = look_at(config, variant=variant, overrides=_parsed(overrides))
    selection = Selection(layer, stage, shard, phase)
    _print(inspecting.gather(work, selection), inspecting.show, as_json)


@app.command(cls=WithOverrides)
def compare(
    model: Model,
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="GGUF files of that model.")
    ],
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Score GGUF files of any tool against their original, on the same texts."""
    from gsqflow.commands import compare as comparing  # imports matplotlib

    changes = read_values([], _parsed(overrides))
    _print(comparing.compare(model, files, changes), comparing.show, as_json)


@app.command(cls=WithOverrides)
def report(config: Source, variant: Variant = None, overrides: Overrides = None) -> None:
    """Write report.html and the model card from the results so far. A run ends with this too."""
    from gsqflow.report.writing import write_report  # imports matplotlib

    for work in look_at_all(config, False, variant, _parsed(overrides)).values():
        if not work.layout.manifest.exists():
            raise GsqflowError(f"No run has begun in {work.layout.root}.")
        if work.plan.signature != require_manifest(work.layout).signature:
            # A page of another config would pass for that of the results in the folder.
            print("The config has changed since the last run. The report is of that run.")
            work = look_at(work.layout.root)
        try:
            print(write_report(work))
        except OSError as error:
            raise GsqflowError(f"Can't write to {work.layout.root}: {error.strerror}.") from error


@app.command(cls=WithOverrides)
def clean(
    config: Source,
    dry_run: DryRun = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="Delete earlier models and the last run's results too.")
    ] = False,
    variant: Variant = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Delete superseded results and whatever else the config no longer uses."""
    values = _parsed(overrides)
    work = look_at(config, variant=variant, overrides=values)
    entries, spared = cleaning.gather(work, yes)
    if entries and not dry_run:
        with exclusive(work.layout):
            work = look_at(config, variant=variant, overrides=values)  # a run may have just ended
            entries, spared = cleaning.gather(work, yes)
            if not yes and (refusal := cleaning.refusal(config, work, entries)):
                raise GsqflowError(refusal)
            cleaning.delete(work, entries)
    verb = "Would remove" if dry_run else "Removed"
    _print(entries, lambda rows: cleaning.show(rows, verb, spared), as_json)
    if dry_run and not yes and (refusal := cleaning.refusal(config, work, entries)):
        display.warn(refusal)


@app.command(cls=WithOverrides)
def check(
    report: Annotated[Path, typer.Option(help="The report to write.")] = Path("gsqflow-check.md"),
    overrides: Overrides = None,
) -> None:
    """Test this machine with tiny models and each kernel, and measure its speed."""
    from gsqflow.commands import check as checking  # imports torch

    if not checking.check(read_values([], _parsed(overrides)), report):
        raise typer.Exit(1)


@app.command()
def publish(
    output: Annotated[Path, typer.Argument(help="An output folder.")], variant: Variant = None
) -> None:
    """Publish the last run's model, although the earlier one has scored better."""
    for path in publishing.publish_beaten(output, variant):
        print(f"The model in {path} is now that of the last run.")


@app.command()
def fetch_converter(
    archive: Annotated[
        Path | None, typer.Option(help="A downloaded copy of its archive, to use in place of PyPI.")
    ] = None,
) -> None:
    """Put llama.cpp's converter into the cache ahead of a run, and print its path."""
    print(pinned_converter.fetch(archive))


def _typed(
    model: str, sizes: list[str] | None, output: str | None, overrides: list[str] | None
) -> dict[str, Any]:
    """Return the config keys that a command line states."""
    # A comma after a unit parts two sizes, and that of 3,5GB doesn't.
    parts = (part for size in sizes or () for part in re.split(r"(?<=[a-zA-Z]),", size))
    listed = list(dict.fromkeys(part.strip() for part in parts if part))
    size = listed[0] if len(listed) == 1 else listed
    flags = {"model": model, "target_size": size, "output": output}
    typed, changes = {key: value for key, value in flags.items() if value}, _parsed(overrides)
    if twice := typed.keys() & changes.keys():
        raise GsqflowError(f"`{twice.pop()}` is given twice: as an argument, and in --config.")
    return typed | changes


def _parsed(overrides: list[str] | None) -> dict[str, Any]:
    return parse_config(overrides) if overrides else {}


def _launch(config: Path, overrides: list[str] | None, flags: list[str]) -> None:
    if config.is_dir():
        raise GsqflowError(f"{config} is a folder, and a run needs its config file.")
    read_values([], _parsed(overrides))  # for our message on a malformed one
    launch(config, list(map(keeping_text, overrides or ())), flags)


def _print(data: Any, show: Callable[[Any], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(data, indent=2))
    else:
        show(data)


def _print_each(
    by_variant: dict[str, Any], named: str | None, show: Callable[[Any], None], as_json: bool
) -> None:
    """Print one variant, or all of a sweep, whose JSON then has an entry for each."""
    if (named or "") in by_variant:
        _print(by_variant[named or ""], show, as_json)
    elif as_json:
        _print(by_variant, show, as_json)
    else:
        for data in by_variant.values():
            show(data)
            print()


def main() -> None:
    with ending_at_once(), display.plain_errors():
        app()


if __name__ == "__main__":
    main()
