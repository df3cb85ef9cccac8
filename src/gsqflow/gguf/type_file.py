"""The file of llama-quantize's `--tensor-type-file`: `PATTERN=TYPE` entries. Free of torch.

The format is llama.cpp's, and has no room for a version or a comment.
"""

import re

from gsqflow.gguf.header import Header, type_name

NAME = "tensor-types.txt"


def type_file_text(header: Header) -> str:
    """List each matrix of a file. Unanchored, `output.weight` would match `attn_output.weight`."""
    matrices = ((name, tensor) for name, tensor in header.tensors.items() if len(tensor.shape) > 1)
    return "".join(
        f"^{re.escape(name)}$={type_name(tensor).lower()}\n" for name, tensor in matrices
    )
