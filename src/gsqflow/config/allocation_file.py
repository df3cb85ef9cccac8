"""allocation.yaml: the bits of each group of linears, for people to read, edit and reuse."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from gsqflow.config.schema import Allocation
from gsqflow.config.values import Section, merged
from gsqflow.config.yaml_files import read_yaml
from gsqflow.errors import GsqflowError

NAME = "allocation.yaml"
FORMAT = 1
HEADING = """\
# The bits of each group of linears, by layer. A comment gives the group's weights, and the
# whole model's KL with only that group quantized to each width.
# To change or reuse this, copy it out of the output folder and set `allocation: COPY`.
"""


class _Contents(Section):
    format: Literal[1]
    bits: Allocation


def read_allocation(path: Path) -> Allocation:
    values = merged({}, read_yaml(path))
    if isinstance(values.get("format"), int) and values["format"] > FORMAT:
        raise GsqflowError(f"{path} has format {values['format']}. Upgrade gsqflow.")
    try:
        return _Contents.model_validate(values).bits
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise GsqflowError(
            f"{path} is not a valid allocation: {place}: {problem['msg']}."
        ) from None


def write_allocation(path: Path, bits: Allocation, notes: Mapping[tuple[int, str], str]) -> None:
    lines = [f"format: {FORMAT}", "bits:"]
    for layer, groups in bits.items():
        lines.append(f"  {layer}:")
        lines += [f"    {name}: {width}  # {notes[layer, name]}" for name, width in groups.items()]
    path.write_text(HEADING + "\n".join(lines) + "\n", "utf-8")
