"""The files beside a model's weights, without the local paths that its makers' tools noted."""

import json
import re
from pathlib import Path
from typing import Any

from gsqflow.gguf.local_paths import holds_path

# transformers notes under these keys where a model or its tokenizer was loaded from.
PLACE_KEYS = re.compile(r"(_|\w+_)?name_or_path|(tokenizer|special_tokens_map|vocab|merges)_file")
# A value with any other character is markup or a pattern, whose slashes mean something else.
PLAIN = re.compile(r"[\w ./~$=:+@,()-]+|([A-Za-z]:|\\)\\[\w .\\-]+")
CLASS = re.compile(r"(?P<folder>.+)--(?P<name>\w+\.[A-Z]\w*)")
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
    # `auto_map` may give a class behind its folder, and the module is released too.
    found = CLASS.fullmatch(value) if isinstance(value, str) else None
    return found["name"] if found and holds_path(found["folder"]) else value


def _names_a_place(key: str, value: Any) -> bool:
    if TOKEN_KEYS.fullmatch(key) or not (value and isinstance(value, str)):
        return False
    return bool(PLACE_KEYS.fullmatch(key)) or _is_path(value)


def _is_path(value: Any) -> bool:
    is_plain = isinstance(value, str) and PLAIN.fullmatch(value) and not CLASS.fullmatch(value)
    return bool(is_plain) and holds_path(value)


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
