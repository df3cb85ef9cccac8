"""Fetching a model from the hub, and saying why that fails."""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub  # which loads its parts only as they are used

from gsqflow.errors import GsqflowError
from gsqflow.models.sources import model_files
from gsqflow.models.sources.model_files import ADAPTER_CONFIG, CONFIG, INDEX, MODEL_CARD


def is_hub_id(model: str) -> bool:
    if Path(model).is_dir():
        return False
    if Path(model).is_file():
        raise GsqflowError(
            f"model: {model} is a file. Name the original model, as a hub id or as a folder with "
            "its config.json and safetensors."
        )
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) or Path(model).exists():
        raise GsqflowError(f"model: there is no folder {Path(model).absolute()}.")
    return True


def hub_snapshot(model: str, revision: str | None) -> Path:
    """Return the model's folder in the hub's cache, fetching config.json at most."""
    with hub_errors("model", model):
        cached = huggingface_hub.try_to_load_from_cache(model, CONFIG, revision=revision)
        if not isinstance(cached, str):
            cached = huggingface_hub.hf_hub_download(model, CONFIG, revision=revision)
    return Path(cached).parent


def download_small_files(model: str, folder: Path, with_code: bool, with_adapter: bool) -> None:
    """Fetch all but the weights, which can then be spared if the model is refused."""
    patterns = [CONFIG, INDEX, MODEL_CARD, ADAPTER_CONFIG]
    patterns += model_files.TOKENIZER_FILES + model_files.EXTRA_FILES
    patterns += model_files.CODE_FILES if with_code else ()
    patterns += [model_files.ADAPTER_WEIGHTS] if with_adapter else ()
    lacks_adapter = with_adapter and not (folder / model_files.ADAPTER_WEIGHTS).exists()
    download(model, folder, patterns, shows_progress=lacks_adapter)


def download_weights(model: str, folder: Path) -> None:
    first = model_files.named_weights(folder) or model_files.MODEL_FILE
    if not (folder / first).exists():  # which a model in shards doesn't have
        download(model, folder, [glob.escape(first)], shows_progress=not (folder / INDEX).exists())
    missing = [name for name in model_files.weight_names(folder) if not (folder / name).exists()]
    if missing:
        download(model, folder, map(glob.escape, missing), shows_progress=True)


def download(
    model: str, folder: Path, patterns: Iterable[str], shows_progress: bool = False
) -> None:
    """Fetch the commit's files that match the patterns."""
    from huggingface_hub.utils.tqdm import tqdm  # late, as the client's other parts are

    class NoBar(tqdm):
        """The client would show its bars even for files that are in the cache."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    with hub_errors("model", model):
        huggingface_hub.snapshot_download(
            model,
            revision=folder.name,
            allow_patterns=[*patterns],
            ignore_patterns="original/*",
            tqdm_class=None if shows_progress else NoBar,
        )


def check_dataset(name: str, revision: str | None) -> str | None:
    """Return its commit."""
    with hub_errors("source", name):
        return huggingface_hub.dataset_info(name, revision=revision).sha


@contextmanager
def hub_errors(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except GsqflowError:
        raise
    # The hub's client lets its HTTP library's errors through, and they share no base class.
    except Exception as error:
        raise GsqflowError(_explain(error, key, name)) from error


def _explain(error: BaseException, key: str, name: str) -> str:
    from huggingface_hub import errors, is_offline_mode

    # The client blames the connection for whatever kept it from a file. The cause knows better.
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    opening = f"{key}: {name} is not a folder here, and"
    if is_offline_mode():
        return (
            f"{opening} offline mode is on, while the hub's cache lacks what is needed of it. "
            "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or fetch it with `hf download`."
        )
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{opening} the hub doesn't know it. Check the name; if it is private, run "
            "`hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"revision: {name} has no such branch, tag or commit."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{key}: {name} has no config.json on the hub, so it is no whole transformers model."
    if isinstance(error, errors.HfHubHTTPError):
        code = error.response.status_code
        if code in (401, 403):
            return (
                f"{opening} the hub refuses access to it ({code}). Check that your token may read "
                "it, with `hf auth whoami`, and that no proxy or mirror blocks it."
            )
        return f"{opening} the hub answers {code}. Try again later."
    return f"{opening} can't be fetched from the hub: {' '.join(str(error).split()[:40])}"
