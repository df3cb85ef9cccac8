"""The files of a model's folder: which count, and which may be read and passed on."""

import os
from collections.abc import Iterable
from pathlib import Path

from gsqflow.errors import GsqflowError
from gsqflow.json_values import read_json_object
from gsqflow.log import logger

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
MODEL_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
NAMED_WEIGHTS = "transformers_weights"  # the key with which config.json names another of either
# Only transformers reads that key. Given a value that begins thus, it fails, and quotes the value.
NO_WEIGHTS = "none, since "
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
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
LEGAL_FILES = ("LICENSE*", "NOTICE*", "USE_POLICY*")
INERT_FILES = (GENERATION_CONFIG, "*processor_config.json", *LEGAL_FILES)  # which change no weight
EXTRA_FILES = (*INERT_FILES, "chat_template.*", "additional_chat_templates/*")  # all are exported
PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".bin", ".ckpt", ".joblib", ".dill", ".npy")
# Pickles of protocol 2 and up, and the zip files in which torch saves them.
PICKLE_OPENINGS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"PK\x03\x04")


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def named_weights(folder: Path) -> str | None:
    """Return the weight file or the index that config.json names, if it names one."""
    name = read_json_object(folder / CONFIG).get(NAMED_WEIGHTS)
    if name is None or str(name).startswith(NO_WEIGHTS):
        return None
    if not str(name).endswith((".safetensors", ".safetensors.index.json")):
        raise GsqflowError(f"{folder / CONFIG} names {name}. Only safetensors weights are read.")
    return _inside(folder, name, CONFIG)


def weight_names(folder: Path) -> list[str]:
    """Return the weight files that transformers would read, whether or not they are there."""
    first = named_weights(folder) or (MODEL_FILE if (folder / MODEL_FILE).is_file() else INDEX)
    if not first.endswith(".json"):
        return [first]
    if not (folder / first).is_file():
        return []
    places = read_json_object(folder / first).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(n, str) for n in places.values()):
        raise GsqflowError(f"{folder / first} is not a valid index: it has no `weight_map`.")
    return sorted({_inside(folder, name, first) for name in set(places.values())})


def _inside(folder: Path, name: str, lister: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise GsqflowError(
            f"{folder / lister} names {name}, which lies outside the model's folder. Move the "
            "file into the folder, and name it there."
        )
    return os.path.normpath(name)


def weight_files(folder: Path) -> list[Path]:
    if not (names := weight_names(folder)):
        raise GsqflowError(
            f"{folder} has neither {MODEL_FILE} nor {INDEX}. Only safetensors weights are read."
        )
    for name in names:
        if not (folder / name).is_file():
            raise GsqflowError(f"{folder / name} is missing, though the model lists it.")
        _require_at_home(folder, folder / name)
    return [folder / name for name in names]


def check_links(folder: Path, with_code: bool) -> None:
    """Refuse a link to elsewhere in the place of a file that an export can't do without."""
    legal = matching(folder, LEGAL_FILES)
    for path in _side_files(folder, with_code):
        if path not in legal and not _is_pickle(path):
            _require_at_home(folder, path)


def carried_files(folder: Path, with_code: bool) -> list[Path]:
    """Return the files besides the weights and config.json that an export gets a copy of."""
    check_links(folder, with_code)
    carried = []
    for path in _side_files(folder, with_code):
        if _is_pickle(path):
            logger.warning("%s is a pickle, so the export leaves it out.", path)
        elif not _is_at_home(folder, path):
            logger.warning("%s links out of the model's folder, so the export leaves it out.", path)
        else:
            carried.append(path)
    return carried


def _side_files(folder: Path, with_code: bool) -> list[Path]:
    return matching(folder, TOKENIZER_FILES + EXTRA_FILES + (CODE_FILES if with_code else ()))


def _is_pickle(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() in PICKLE_SUFFIXES or file.read(4).startswith(PICKLE_OPENINGS)


def _is_at_home(folder: Path, path: Path) -> bool:
    """Return whether a file lies in the model's folder, once links are followed.

    A folder may consist of links into another, or into the hub's cache, as config.json shows.
    """
    config = (folder / CONFIG).resolve()
    caches = (parent.parent for parent in config.parents if parent.name.startswith("models--"))
    homes = [folder.resolve(), next(caches, config.parent)]
    if folder.resolve().parent.name == "snapshots":
        homes.append(folder.resolve().parents[2])
    return any(map(path.resolve().is_relative_to, homes))


def _require_at_home(folder: Path, path: Path) -> None:
    if not _is_at_home(folder, path):
        raise GsqflowError(
            f"{path} is a link to {path.resolve()}, outside the model's folder, and its contents "
            "would go into the export. If they belong there, put a copy in its place."
        )


def check_adapter(folder: Path, choice: str | None) -> None:
    """Require a choice about an adapter in the folder, which transformers might apply unasked."""
    has_adapter = (folder / ADAPTER_CONFIG).is_file()
    if has_adapter and not (folder / CONFIG).is_file():
        raise GsqflowError(
            f"{folder} holds only an adapter. Copy its files into the base model's folder, name "
            "that as `model`, and set `adapter: merge`."
        )
    if has_adapter and choice is None:
        raise GsqflowError(
            f"{folder} holds a LoRA adapter beside its weights. Set `adapter: merge` to quantize "
            "the model with it, or `adapter: ignore` to quantize the base model alone."
        )
    if choice == "merge" and not (has_adapter and (folder / ADAPTER_WEIGHTS).is_file()):
        raise GsqflowError(
            f"adapter: merging needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS} in {folder}."
        )


def check_tokenizer_code(folder: Path, trust_remote_code: bool) -> None:
    """Refuse a tokenizer of untrusted code, for which transformers may silently build another."""
    path = folder / "tokenizer_config.json"
    values = read_json_object(path) if path.is_file() else {}
    shipped = values.get("auto_map")
    shipped = shipped.get("AutoTokenizer") if isinstance(shipped, dict) else shipped
    wanted = str(values.get("tokenizer_class") or "").removesuffix("Fast")
    if shipped and wanted in str(shipped) and not trust_remote_code:
        raise GsqflowError(
            f"The tokenizer needs the code that ships with the model. If you trust {folder}, "
            "set `trust_remote_code: true`."
        )
