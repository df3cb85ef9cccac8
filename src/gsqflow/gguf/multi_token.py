"""The blocks that predict further tokens, and their types. Free of torch.

transformers doesn't run them, so only a converter's file has them, behind the model's own layers.
"""

import re
from collections.abc import Mapping, Sequence

from gsqflow.config.tensor_types import Entry, first_entry
from gsqflow.formats.table import TYPES, fitting_type
from gsqflow.gguf.header import TensorPlace

FLOAT_TYPE_NUMBERS = (0, 1, 30)
NEVER_QUANTIZED = re.compile(r"norm|ffn_gate_inp|conv")


def multi_token_matrices(tensors: Mapping[str, TensorPlace], layers: int) -> dict[str, TensorPlace]:
    """Return those among a base file's tensors. `layers` is the number of the model's own."""
    return {
        name: place
        for name, place in tensors.items()
        if (found := re.fullmatch(r"blk\.(\d+)\..*\.weight", name))
        and int(found[1]) >= layers
        and len(place.shape) > 1
        and place.type_number in FLOAT_TYPE_NUMBERS
        and not NEVER_QUANTIZED.search(name)
    }


def multi_token_types(
    matrices: Mapping[str, TensorPlace], choice: str | None, patterns: Sequence[Entry]
) -> dict[str, str]:
    """Return the types of the matrices that are quantized. A pattern wins over the `choice`."""
    types = {}
    for name, place in matrices.items():
        wanted = entry.type if (entry := first_entry(patterns, name)) else choice
        if wanted and (taken := fitting_type(wanted, place.shape[-1])) in TYPES:
            types[name] = taken
    return types
