"""Opening the output folder that a config names."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from gsqflow.config.completion import choose_edition
from gsqflow.config.editions import EDITIONS, FIRST_WITH_SIZES
from gsqflow.config.schema import Config
from gsqflow.config.variants import FOLDER, Sweep, load_sweep, pick
from gsqflow.errors import GsqflowError
from gsqflow.files import is_locked, locked
from gsqflow.planning.graph.plan import Plan
from gsqflow.planning.resolve.checks import check_baseline, check_output, check_projector
from gsqflow.planning.resolve.spec import resolve
from gsqflow.store.layout import SWEEP_MARK, Layout
from gsqflow.store.manifest import read_manifest, require_manifest
from gsqflow.store.ownership import check_inputs
from gsqflow.store.records import read_record
from gsqflow.store.results import Results
from gsqflow.store.worklist import Worklist

T = TypeVar("T")


def survey(
    config: Config,
    look_only: bool = False,
    thorough: bool = False,
    sibling: Config | None = None,
    root: Path | None = None,
) -> Worklist:
    """Plan the config and compare that with its output folder. Writes nothing there.

    A new output takes the edition of `sibling`, a variant of its sweep that has run before.
    `root` is that sweep's folder.
    """
    layout = Layout(config.output_folder)
    check_output(config)
    if layout.root.exists() and not layout.root.is_dir():
        raise GsqflowError(f"output: {layout.root} is a file.")
    if is_sweep(layout.root):
        raise GsqflowError(f"output: {layout.root} holds a sweep. Choose another folder.")
    check_inputs(config, root or layout.root)
    manifest = read_manifest(layout)
    taken = sorted(name for name in layout.own_names if (layout.root / name).exists())
    if manifest is None and taken:
        work = _without_manifest(config, layout, taken, thorough)
    else:
        if sibling and manifest is None:
            config = config.model_copy(update={"edition": choose_edition(config, sibling)})
        spec = resolve(config, manifest, read_contents=bool(taken) or not look_only)
        work = Worklist(Plan(spec), layout, thorough)
    check_projector(work.plan.config)
    check_baseline(work.plan.config)
    return work


def _without_manifest(config: Config, layout: Layout, taken: list[str], thorough: bool) -> Worklist:
    """Find the edition and the hub's commit from the results, where the manifest is lost."""
    records = list(filter(None, map(read_record, Results(layout).in_place())))
    if not records and not layout.tickets.is_dir():
        raise GsqflowError(
            f"output: {layout.root} holds {', '.join(taken)}, which gsqflow didn't write. "
            "Choose another folder."
        )
    models = (
        each.settings["model"].partition("+")[0] for each in records if each.name == "preflight"
    )
    commit = next((name for name in models if re.fullmatch("[0-9a-f]{40}", name)), None)
    works: list[Worklist] = []
    for number in [config.edition] if config.edition else sorted(EDITIONS, reverse=True):
        if works and config.target_size and number < FIRST_WITH_SIZES:
            break
        hashed = works[0].plan.spec if works else None
        spec = resolve(config.model_copy(update={"edition": number}), hashed, commit=commit)
        works.append(Worklist(Plan(spec), layout, thorough))
    work = max(works, key=lambda each: len(each.finished))
    if layout.manifest.exists() and (stale := work.stale_folders()):
        raise GsqflowError(
            f"{layout.manifest} is damaged, and {len(stale)} results beside it aren't those of "
            "this config. Put back the config that made them, and the run mends the manifest. To "
            "go on with this config and set them aside, delete the manifest."
        )
    return work


def survey_all(
    sweep: Sweep, look_only: bool = False, thorough: bool = False, variant: str | None = None
) -> dict[str, Worklist]:
    """Survey each variant or the one that is named, or under no name a config that has none."""
    if sweep.has_variants and (sweep.root.is_file() or Layout(sweep.root).manifest.exists()):
        raise GsqflowError(f"output: {sweep.root} is taken, and a sweep needs a folder of its own.")
    works, sibling = {}, _earlier_variant(sweep)
    for name, config in _chosen(sweep.configs, variant).items():
        try:
            works[name] = survey(config, look_only, thorough, sibling, sweep.root)
        except GsqflowError as error:
            raise GsqflowError(f"Variant {name}: {error}" if name else str(error)) from error
    return works


def _earlier_variant(sweep: Sweep) -> Config | None:
    """Return how a variant last ran, leaving out those that state an edition of their own."""
    following = (config for config in sweep.configs.values() if config.edition is None)
    manifests = (read_manifest(Layout(config.output_folder)) for config in following)
    return next((manifest.config for manifest in manifests if manifest), None)


def _chosen(variants: dict[str, T], variant: str | None) -> dict[str, T]:
    return variants if variant is None else {variant: pick(variants, variant)}


def is_sweep(root: Path) -> bool:
    return (root / FOLDER / SWEEP_MARK).exists()


def layouts_in(root: Path) -> dict[str, Layout]:
    """Return the variants that a sweep's folder holds, or any other folder under no name."""
    inside = sorted(root.glob(f"{FOLDER}/*/manifest.json")) if is_sweep(root) else []
    return {each.parent.name: Layout(each.parent) for each in inside} or {"": Layout(root)}


def look_at(
    path: Path,
    thorough: bool = False,
    variant: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Worklist:
    """Survey a config file, or an output folder as its last attempt was configured."""
    return pick(look_at_all(path, thorough, variant, overrides), variant)


def look_at_all(
    path: Path, thorough: bool, variant: str | None, overrides: Mapping[str, Any] | None = None
) -> dict[str, Worklist]:
    """The same for each variant of a sweep, or only for the one that is named."""
    if not path.is_dir():
        return survey_all(load_sweep([path], overrides), True, thorough, variant)
    if overrides:
        raise GsqflowError(
            f"--config changes a config file, and {path} is an output folder, which is read as "
            "its last run was configured. Give the config file, or leave out --config."
        )
    return {
        name: Worklist(Plan(require_manifest(layout)), layout, thorough)
        for name, layout in _chosen(layouts_in(path), variant).items()
    }


def is_in_use(layout: Layout) -> bool:
    return is_locked(layout.run_lock)


@contextmanager
def exclusive(layout: Layout) -> Iterator[None]:
    """Hold the output folder against other runs, for as long as this process lives at most."""
    with ExitStack() as stack:
        try:
            if is_in_use(layout):
                time.sleep(0.2)  # `gsqflow status` holds the lock for an instant, to test it
            stack.enter_context(locked(layout.run_lock, wait=False))
        except BlockingIOError:
            raise GsqflowError(
                f"Another run is using {layout.root}. Wait for it to end, or stop it."
            ) from None
        except OSError as error:
            raise GsqflowError(
                f"output: can't write to {layout.root}: {error.strerror}."
            ) from error
        yield
