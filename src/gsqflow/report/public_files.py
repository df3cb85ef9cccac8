"""The files beside a model's weights, without the local paths that its makers' tools noted."""

import json
import re
from pathlib import Path
from typing import Any

# transformers notes under these keys where a model or its tokenizer was loaded from.
PLACE_KEYS = re.compile(r"(_|\w+_)?name_or_path|(tokenizer|special_tokens_map|vocab|merges)_file")
# Under other keys, a hub id may be needed, and only what is plainly a path is dropped.
PATH = re.compile(r"(file:/*|~\w*|\.\.?|/[^/\s]+|[A-Za-z]:|\\\\[^\\\s]+)[/\\]+[\w.][^\n]*")
TOKEN_KEYS = re.compile(r"content|\w*_tokens?|stop_strings")  # whose text may look like anything


def without_local_paths(path: Path) -> bytes:
    """Return the file's bytes, which are as they were unless it holds such a path."""
    data = path.read_bytes()
    if path.name.endswith("config.json"):
        return _public_config(data)
    return _public_sentencepiece(data) if path.suffix == ".model" else data


def _public_config(data: bytes) -> bytes:
    try:
        values = json.loads(data)
    except ValueError:
        return data
    public = public_values(values)
    return data if public == values else f"{json.dumps(public, indent=2)}\n".encode()


def public_values(value: Any) -> Any:
    """Return JSON values without the entries that name a place."""
    if isinstance(value, dict):
        return {
            key: inner if TOKEN_KEYS.fullmatch(key) else public_values(inner)
            for key, inner in value.items()
            if not (_names_a_place(key, inner) or _is_path(key))
        }
    if isinstance(value, list):
        return [public_values(inner) for inner in value if not _is_path(inner)]
    # `auto_map` gives a class as FOLDER--module.Class, and the module is released too.
    return value.rpartition("--")[2] if _is_class_in_folder(value) else value


def _names_a_place(key: str, value: Any) -> bool:
    if TOKEN_KEYS.fullmatch(key) or not (value and isinstance(value, str)):
        return False
    return bool(PLACE_KEYS.fullmatch(key)) or _is_path(value)


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(PATH.fullmatch(value)) and not _is_class_in_folder(value)


def _is_class_in_folder(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(rf"{PATH.pattern}--\w+\.[A-Z]\w*", value))


def _public_sentencepiece(data: bytes) -> bytes:
    """Its trainer records the files that it read and wrote. None bears on the tokens."""
    from google.protobuf.message import DecodeError  # late, since few models have such a file
    from sentencepiece import sentencepiece_model_pb2

    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(data)
    except DecodeError:  # tiktoken's files have the same suffix
        return data
    if not (model.trainer_spec.input or model.trainer_spec.model_prefix):
        return data
    for field in ("input", "model_prefix", "seed_sentencepieces_file"):
        model.trainer_spec.ClearField(field)
    for name in filter(model.HasField, ("normalizer_spec", "denormalizer_spec")):
        getattr(model, name).ClearField("normalization_rule_tsv")
    return model.SerializeToString()
