"""The file of llama-quantize's `--tensor-type-file`: `PATTERN=TYPE` entries. Free of torch.

The format is llama.cpp's, and has no room for a version. config/tensor_types.py has its rules.
"""

import re
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from gsqflow.config.tensor_types import TensorPattern
from gsqflow.errors import GsqflowError
from gsqflow.files import open_text
from gsqflow.formats.table import MXFP4, TRAINABLE, UNQUANTIZED
from gsqflow.gguf.header import Header, type_name

NAME = "tensor-types.txt"
LEFT_AS_IS = ("f32", MXFP4)
_PATTERN = TypeAdapter[str](TensorPattern)


def type_file_text(header: Header) -> str:
    """List each matrix of a file. Unanchored, `output.weight` would match `attn_output.weight`."""
    matrices = ((name, tensor) for name, tensor in header.tensors.items() if len(tensor.shape) > 1)
    return "".join(
        f"^{re.escape(name)}$={type_name(tensor).lower()}\n" for name, tensor in matrices
    )


def read_type_file(path: Path) -> dict[str, str | None] | None:
    """Return the types by their patterns, or None for a file of another kind, which has no `=`.

    Blanks or line breaks part the entries. Unlike llama-quantize, this passes over comments, and
    over blanks around a `=`.
    """
    with open_text(path) as file:
        lines = [line.partition("#")[0] for line in file]
    if not any("=" in line for line in lines):
        return None
    types: dict[str, str | None] = {}
    for number, line in enumerate(lines, 1):
        for entry in "=".join(part.strip() for part in line.split("=")).split():
            types.setdefault(*_parsed(entry, f"{path}, line {number}"))
    return types


def _parsed(entry: str, place: str) -> tuple[str, str | None]:
    pattern, _, name = entry.lower().partition("=")
    if not pattern or not name:
        raise GsqflowError(
            f"{place}: expected PATTERN=TYPE, as in attn_v=q6_k; got {entry!r:.200}."
        )
    if name not in (*TRAINABLE, *UNQUANTIZED, *LEFT_AS_IS):
        known = ", ".join([*TRAINABLE, *UNQUANTIZED, *LEFT_AS_IS])
        raise GsqflowError(f"{place}: gsqflow makes no type {name!r:.200}, only {known}.")
    try:
        return _PATTERN.validate_python(pattern), None if name in LEFT_AS_IS else name
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise GsqflowError(f"{place}: {pattern!r:.200}: {problem}.") from None
