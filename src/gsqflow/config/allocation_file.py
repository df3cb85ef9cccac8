"""allocation.yaml: the bits or types that a target chose, for people to read, edit and reuse."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from gsqflow.config.schema import TABLES, Chosen
from gsqflow.config.values import bits_and_groups, merged
from gsqflow.config.yaml_files import read_yaml
from gsqflow.errors import GsqflowError
from gsqflow.formats.table import MXFP4

NAME = "allocation.yaml"
# 2 adds `types`, `embedding` and `head`. 3 adds `per_layer_embedding`, `multi_token`, MXFP4, and
# bits with a group size.
FORMAT = 3
BITS_HEADING = """\
# The bits of each group of linears, by layer. A comment gives the group's weights, and an
# estimate of what it adds to the whole model's KL at each width.
"""
SIZE_HEADING = """\
# How each tensor is stored. A comment gives its bytes, and an estimate of what it adds to the
# whole model's KL, first as chosen and then with the next smaller and the next larger choice.
"""
REUSE = "# To change or reuse this, copy it out of the output folder and set `allocation: COPY`.\n"

Notes = Mapping[tuple[int | None, str], str]  # by layer and name; tables are in no layer


class _Contents(Chosen):
    format: Literal[1, 2, 3]


def read_allocation(path: Path) -> Chosen:
    values = merged({}, read_yaml(path))
    if isinstance(values.get("format"), int) and values["format"] > FORMAT:
        raise GsqflowError(f"{path} has format {values['format']}. Upgrade gsqflow.")
    try:
        chosen = _Contents.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise GsqflowError(
            f"{path} is not a valid allocation: {place}: {problem['msg']}."
        ) from None
    if chosen.model_fields_set == {"format"}:
        raise GsqflowError(f"{path} is not a valid allocation: it has no `bits` and no `types`.")
    return chosen


def write_allocation(path: Path, chosen: Chosen, notes: Notes, for_size: bool) -> None:
    """Write the choice with its notes as comments."""
    lines = [f"format: {_earliest_format(chosen) if for_size else 1}"]
    for name, choice in chosen.outside_layers.items():
        lines.append(f"{name}: {choice}  # {notes[None, name]}")
    for key, table in (("bits", chosen.bits), ("types", chosen.types)):
        lines += [f"{key}:"] if table else []
        for layer, entries in table.items():
            lines.append(f"  {layer}:")
            for name, width in entries.items():
                lines.append(f"    {name}: {width}  # {notes[layer, name]}")
    heading = SIZE_HEADING if for_size else BITS_HEADING
    path.write_text(heading + REUSE + "\n".join(lines) + "\n", "utf-8")


def _earliest_format(chosen: Chosen) -> int:
    keeps_mxfp4 = any(MXFP4 in types.values() for types in chosen.types.values())
    widths = [*(bits for own in chosen.bits.values() for bits in own.values()), chosen.head or 0]
    has_groups = any("group_size" in bits_and_groups(bits) for bits in widths)
    return 3 if keeps_mxfp4 or has_groups or chosen.outside_layers.keys() - set(TABLES) else 2
