"""The note by which a file says that it is of a rewritten model. Free of torch.

Its weights then aren't the original's one by one, so it can't be refined, nor be read together with
any of those. The note comes from the rewritten model's config.json, and lists the padded widths.
"""

from pathlib import Path
from typing import cast

from gsqflow.gguf.assembly import GgufFile
from gsqflow.gguf.header import Header
from gsqflow.models.rewrite.families import Width
from gsqflow.models.rewrite.widths import PADDED_KEY
from gsqflow.models.shape import read_model_config

FILE_KEY = "gsqflow.rewritten"


def with_rewrite_note(file: GgufFile, folder: Path) -> GgufFile:
    widths = read_model_config(folder).get(PADDED_KEY)
    return file if widths is None else file.with_values({FILE_KEY: " ".join(widths)})


def rewritten_widths(header: Header, folder: Path) -> list[Width] | None:
    """Return the widths that a file pads, or None unless it is of a rewrite of this model."""
    if (note := header.values.get(FILE_KEY)) is None:
        return None
    widths = cast(list[Width], str(note).split())
    # A dense export of a rewritten model may itself be the model of a run.
    return None if widths == read_model_config(folder).get(PADDED_KEY) else widths
