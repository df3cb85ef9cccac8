"""Where a model's files are, and fetching them from the hub."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gsqflow.errors import GsqflowError

MODEL_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
MODEL_CARD = "README.md"  # which states the licence
TOKENIZER_FILES = (
    "tokenizer*",
    "*tokens*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
)
CODE_FILES = ("*.py",)  # fetched and copied only with `trust_remote_code`
# Copied into the export. Only the chat template can affect the quantized weights.
EXTRA_FILES = (
    "generation_config.json",
    "*processor_config.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "LICENSE*",
    "NOTICE*",
    "USE_POLICY*",
)


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def weight_files(folder: Path) -> list[Path]:
    if (folder / MODEL_FILE).is_file():
        return [folder / MODEL_FILE]
    if not (folder / INDEX).is_file():
        raise GsqflowError(
            f"{folder} has neither {MODEL_FILE} nor {INDEX}. Only safetensors weights are read."
        )
    try:
        names = sorted(set(json.loads((folder / INDEX).read_text("utf-8"))["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise GsqflowError(f"{folder / INDEX} is not a valid index: {error}") from error
    for name in names:
        if not (folder / name).is_file():
            raise GsqflowError(f"{folder / name} is missing, though {INDEX} lists it.")
    return [folder / name for name in names]


def is_hub_id(model: str) -> bool:
    if Path(model).is_dir():
        return False
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) or Path(model).exists():
        raise GsqflowError(f"model: there is no folder {Path(model).absolute()}.")
    return True


def hub_snapshot(model: str, revision: str | None) -> Path:
    """Return the model's folder in the hub's cache, fetching config.json at most."""
    # Imported here, since a run on a local model shouldn't wait for it.
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with hub_errors("model", model):
        cached = try_to_load_from_cache(model, "config.json", revision=revision)
        if not isinstance(cached, str):
            cached = hf_hub_download(model, "config.json", revision=revision)
    return Path(cached).parent


def download(model: str, commit: str, with_code: bool) -> None:
    from huggingface_hub import snapshot_download

    patterns = [
        "config.json",
        "model*.safetensors",
        INDEX,
        *TOKENIZER_FILES,
        *EXTRA_FILES,
        MODEL_CARD,
    ]
    patterns += CODE_FILES if with_code else ()
    with hub_errors("model", model):
        snapshot_download(
            model, revision=commit, allow_patterns=patterns, ignore_patterns="original/*"
        )


def check_dataset(name: str, revision: str | None) -> None:
    from huggingface_hub import HfApi

    with hub_errors("source", name):
        HfApi().dataset_info(name, revision=revision)


@contextmanager
def hub_errors(key: str, name: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        yield
    except GsqflowError:
        raise
    except GatedRepoError as error:
        raise GsqflowError(
            f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except RepositoryNotFoundError as error:
        raise GsqflowError(
            f"{key}: {name} is not a folder here, and the hub doesn't know it. Check the name; "
            "if it is private, run `hf auth login`."
        ) from error
    # The hub's client lets its HTTP library's errors through, and they share no base class.
    except Exception as error:
        reason = " ".join(str(error).split()[:40])
        raise GsqflowError(
            f"{key}: {name} is not a folder here, and can't be fetched from the hub: {reason}"
        ) from error
