"""Reading a user's YAML file, with errors that name the line."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from gsqflow.errors import GsqflowError
from gsqflow.files import open_text


class _Loader(yaml.SafeLoader):
    """YAML without its surprises: a repeated key winning, `010` for 8, a key `off` for false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key_node, _ in node.value:
            if isinstance(key_node, yaml.ScalarNode) and key_node.value != "<<":
                key_node.tag = key_node.tag.replace(":bool", ":str")
                key = self.construct_object(key_node)
                if key in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"`{key}` is given twice", problem_mark=key_node.start_mark
                    )
                seen.add(key)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        text = node.value.replace("_", "")
        return int(text) if re.fullmatch(r"[-+]?\d+", text) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def read_yaml(path: Path) -> Mapping[str, Any]:
    try:
        with open_text(path) as file:
            text = file.read()
        # Text pasted from a web page. YAML would blame another line, or take it for part of a key.
        if pasted := re.search(r"^[^#\n]*: *\u00a0|^ *\u00a0", text, re.MULTILINE):
            line = text.count("\n", 0, pasted.end()) + 1
            raise GsqflowError(f"{path}, line {line}: retype the no-break space as a plain one.")
        values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        starred = "alias" in f"{error.context} {error.problem}"
        hint = " Put quotes around a value that starts with `*`." if starred else ""
        raise GsqflowError(f"{path}, line {line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise GsqflowError(f"{path} is not YAML: {error}") from None
    if not isinstance(values, dict):
        raise GsqflowError(f"{path} must hold keys and values, such as `model: NAME`.")
    return values
