"""Opening the output folder that a config names."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gsqflow.config.loading import load_config
from gsqflow.config.schema import Config
from gsqflow.errors import GsqflowError
from gsqflow.files import is_locked, locked
from gsqflow.planning.plan import Plan
from gsqflow.planning.spec import resolve
from gsqflow.store.layout import Layout
from gsqflow.store.manifest import read_manifest, require_manifest
from gsqflow.store.worklist import Worklist


def survey(config: Config, look_only: bool = False, thorough: bool = False) -> Worklist:
    """Plan the config and compare that with its output folder. Writes nothing there."""
    layout = Layout(config.output_folder)
    if layout.root.exists() and not layout.root.is_dir():
        raise GsqflowError(f"output: {layout.root} is a file.")
    manifest = read_manifest(layout)
    foreign = sorted(name for name in layout.own_names if (layout.root / name).exists())
    if foreign and manifest is None and not layout.work.exists():
        raise GsqflowError(
            f"output: {layout.root} holds {', '.join(foreign)}, which gsqflow didn't write. "
            "Choose another folder."
        )
    spec = resolve(config, manifest, read_contents=bool(foreign) or not look_only)
    return Worklist(Plan(spec), layout, thorough)


def look_at(path: Path, thorough: bool = False) -> Worklist:
    """Survey a config file, or an output folder as its last attempt was configured."""
    if path.is_dir():
        return Worklist(Plan(require_manifest(Layout(path))), Layout(path), thorough)
    return survey(load_config([path]), look_only=True, thorough=thorough)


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
