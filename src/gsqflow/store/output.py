"""Opening an output folder, or each of a sweep's: for a run, or only to read it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from gsqflow.config.variants import FOLDER, Sweep, load_sweep, pick
from gsqflow.errors import GsqflowError
from gsqflow.files import is_locked, locked
from gsqflow.planning.resolve.spec import Spec
from gsqflow.store.adoption import adoption_table
from gsqflow.store.history import last_plan, read_history
from gsqflow.store.idle_keys import refuse_idle_keys
from gsqflow.store.layout import Layout, is_sweep
from gsqflow.store.migrations.sizes import with_begun_sizes
from gsqflow.store.survey import FOR_A_PLAN, FOR_A_RUN, Purpose, Siblings, resurvey, survey
from gsqflow.store.worklist import Worklist

T = TypeVar("T")


def open_sweep(paths: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> Sweep:
    """Load a config, with the sizes and folders that its outputs began with."""
    return with_begun_sizes(load_sweep(paths, overrides))


def survey_all(
    sweep: Sweep, purpose: Purpose = FOR_A_RUN, variant: str | None = None
) -> dict[str, Worklist]:
    """Survey each variant or the one that is named, or under no name a config that has none."""
    works = _surveyed(sweep, purpose, variant)
    refuse_idle_keys(sweep.configs.values(), layouts_in(sweep.root).values())
    return works


def _surveyed(sweep: Sweep, purpose: Purpose, variant: str | None) -> dict[str, Worklist]:
    chosen = _chosen(sweep.configs, variant)
    if not sweep.has_variants:
        return {"": survey(chosen[""], purpose)}
    if sweep.root.is_file() or Layout(sweep.root).manifest.exists():
        raise GsqflowError(f"output: {sweep.root} is taken, and a sweep needs a folder of its own.")
    histories = {name: read_history(layout) for name, layout in layouts_in(sweep.root).items()}
    begun = {name: history[0] for name, history in histories.items() if history}
    listed: list[Spec] = []
    removed = [manifest for name, manifest in begun.items() if name not in sweep.configs]
    table = adoption_table(begun.values())
    # A new variant takes its pins from those that have begun, so they are surveyed first.
    names = (
        chosen if chosen.keys() <= begun.keys() else [*filter(begun.get, sweep.configs), *chosen]
    )
    works = {}
    for name in dict.fromkeys(names):
        try:
            siblings = Siblings(sweep.root, table, listed, removed)
            works[name] = survey(sweep.configs[name], purpose, siblings)
        except GsqflowError as error:
            raise GsqflowError(f"Variant {name}: {error}") from error
        if name in begun:
            listed.append(works[name].plan.spec)
    return {name: works[name] for name in chosen}


def _chosen(variants: dict[str, T], variant: str | None) -> dict[str, T]:
    return variants if variant is None else {variant: pick(variants, variant)}


def layouts_in(root: Path) -> dict[str, Layout]:
    """Return the variants that a sweep's folder holds, or any other folder under no name."""
    inside = sorted(root.glob(f"{FOLDER}/*/manifest.json")) if is_sweep(root) else []
    return {path.parent.name: Layout(path.parent) for path in inside} or {"": Layout(root)}


def look_at(
    path: Path,
    thorough: bool = False,
    variant: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Worklist:
    """Read an output folder as its last attempt left it, or compare it with a config file."""
    return pick(look_at_all(path, thorough, variant, overrides), variant)


def look_at_all(
    path: Path, thorough: bool, variant: str | None, overrides: Mapping[str, Any] | None = None
) -> dict[str, Worklist]:
    """Do as `look_at` does for each variant of a sweep, or only for the one that is named."""
    if not path.is_dir():
        purpose = Purpose(reads_contents=False, is_thorough=thorough, takes_wrong_results=True)
        return survey_all(open_sweep([path], overrides), purpose, variant)
    layouts = _outputs_in(path, variant, overrides)
    return {name: Worklist(last_plan(layout), layout, thorough) for name, layout in layouts.items()}


def plan_all(
    path: Path, variant: str | None, overrides: Mapping[str, Any] | None = None
) -> dict[str, Worklist]:
    """Return what a run would do, of a config file or of an output folder's last config."""
    if not path.is_dir():
        return survey_all(open_sweep([path], overrides), FOR_A_PLAN, variant)
    return {
        name: resurvey(layout) for name, layout in _outputs_in(path, variant, overrides).items()
    }


def _outputs_in(
    root: Path, variant: str | None, overrides: Mapping[str, Any] | None
) -> dict[str, Layout]:
    if overrides:
        raise GsqflowError(
            f"--config changes a config file, and {root} is an output folder, which is read as "
            "its last run was configured. Give the config file, or leave out --config."
        )
    return _chosen(layouts_in(root), variant)


def is_in_use(layout: Layout) -> bool:
    return is_locked(layout.run_lock)


@contextmanager
def exclusive(layout: Layout) -> Iterator[None]:
    """Hold the output folder against other runs, for as long as this process lives at most."""
    with ExitStack() as stack:
        try:
            if is_in_use(layout):
                time.sleep(0.2)  # `gsqflow status` holds the lock for an instant, to test it
            stack.enter_context(locked(layout.run_lock, wait=False, across_machines=True))
        except BlockingIOError:
            raise GsqflowError(
                f"Another run is using {layout.root}. Wait for it to end, or stop it."
            ) from None
        except OSError as error:
            raise GsqflowError(
                f"output: can't write to {layout.root}: {error.strerror}."
            ) from error
        yield
