"""Bringing the files of earlier releases up to date, as they are read."""

from datetime import datetime

from gsqflow.config.text import SELF
from gsqflow.models.projection import Values, project_linears


def upgraded_manifest(values: Values) -> Values:
    for version, migrate in _MANIFESTS.items():
        if values["format"] == version:
            values = migrate(values) | {"format": version + 1}
    return values


def _from_format_1(values: Values) -> Values:
    """Each source is one file, and a few widths describe blocks that are all alike."""
    names = {values["config"][key]["source"] for key in ("data", "eval")} - {SELF}
    shape = values["model"]["shape"]
    widths = {
        "hidden_size": shape["width"],
        "intermediate_size": shape["mlp_width"],
        "head_dim": 1,
        "num_attention_heads": shape["query_width"],
        "num_key_value_heads": shape["key_width"],
    }
    shape = shape | {
        "text_family": shape["family"],
        "kinds": [project_linears(widths, "llama", 0, sparse=False)],
        "kind_by_layer": [0] * shape["layers"],
        "experts": None,
    }
    model = values["model"] | {"shape": shape}
    return values | {"text_files": {name: [name] for name in names}, "model": model}


def _from_format_2(values: Values) -> Values:
    """The default recipe is the same at all bits."""
    return values | {"uniform_defaults": True}


def _from_format_3(values: Values) -> Values:
    """A flag stands for the edition, and shards in subfolders have no digests."""
    config = values["config"] | {"edition": 1 if values["uniform_defaults"] else 2}
    last = values["attempts"][-1]
    last_read = datetime.fromisoformat(last["ended"] or last["started"]).timestamp()
    return values | {"config": config, "model": values["model"] | {"last_read": last_read}}


_MANIFESTS = {1: _from_format_1, 2: _from_format_2, 3: _from_format_3}
