"""Writing a config file, or changing one without losing its comments and layout."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from gsqflow.config.defaults import Values
from gsqflow.config.loading import read_values
from gsqflow.config.yaml_files import number_or_text
from gsqflow.errors import GsqflowError
from gsqflow.files import open_text, replacing

COMMENTS = {
    "target_size": "the whole export stays within this",
    "fit": "the machine that will run the file",
    "export": "gguf is for llama.cpp, and hf for vLLM and transformers",
    "quant": "`group_size` weights share a scale",
    "effort": "draft, quick, standard or best: how much text and training",
    "data": "the text to calibrate on",
    "eval": "the text to score on",
    "gumbel": "how each layer is trained",
    "activation_type": "int8 about halves the disk that activations take",
    "distill": "training the whole model at the end",
    "hardware": "what `gsqflow plan` projects the run for",
}
FIRST_KEYS = ("model", "target_size", "fit", "output")
BOOLEANS = {"true": True, "false": False}


def as_read(value: Any) -> Any:
    """Spell values in one way, whether they come from a file, from `--config` or from code."""
    if isinstance(value, Mapping):
        return {str(key): as_read(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_read, value))
    if isinstance(value, bool):
        return str(value).lower()
    return number_or_text(value) if isinstance(value, str) else value


def write_values(path: Path, values: Values, heading: str) -> None:
    """Make the file hold `values`. A new one gets the heading, and an old one the least changes."""
    yaml, values, old_text = YAML(), as_read(values), ""
    yaml.preserve_quotes, yaml.default_flow_style, yaml.width = True, None, 1000
    if path.exists():
        with open_text(path) as file:
            old_text = file.read()
    document = yaml.load(old_text) or yaml.map()
    old = as_read(read_values([path], None)) if old_text else {}
    _update(document, old, {key: values[key] for key in FIRST_KEYS if key in values} | values)
    document.fa.set_block_style()
    for key in (values.keys() - old.keys()) & COMMENTS.keys():
        document.yaml_add_eol_comment(f"# {COMMENTS[key]}", key, column=0)
    if not old_text:
        document.yaml_set_start_comment(heading)
    yaml.dump(document, text := io.StringIO())
    # A deleted key takes the comments below it along.
    lines = (line.strip() for line in old_text.splitlines())
    lost = [f"{line}\n" for line in lines if line.startswith("#") and line not in text.getvalue()]
    try:
        with replacing(path.resolve()) as partial:
            partial.write_text(text.getvalue() + "".join(lost), "utf-8")
            if as_read(read_values([partial], None)) != values:  # as where an alias shares a value
                raise GsqflowError(f"{path} can't be changed without side effects. Edit it.")
    except OSError as error:
        raise GsqflowError(f"Can't write {path}: {error.strerror}.") from error


def _update(document: Any, old: Values, new: Values) -> None:
    keys = {str(key): key for key in document}
    for name in old.keys() - new.keys():
        document.pop(keys.get(name), None)
    for name, value in new.items():
        if name in keys and isinstance(value, dict) and isinstance(old.get(name), dict):
            _update(document[keys[name]], old[name], value)
        elif name not in old or old[name] != value:
            document[keys.get(name, name)] = _with_booleans(value)


def _with_booleans(value: Any) -> Any:
    """Or they would be written in quotes."""
    if isinstance(value, dict):
        return {key: _with_booleans(each) for key, each in value.items()}
    return BOOLEANS.get(value, value) if isinstance(value, str) else value
