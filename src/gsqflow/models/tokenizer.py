"""The model's tokenizer."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from gsqflow.errors import GsqflowError


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, KeyError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise GsqflowError(
                f"The tokenizer needs the code that ships with the model. If you trust {folder}, "
                "set `trust_remote_code: true`."
            ) from error
        raise GsqflowError(f"{folder} has no usable tokenizer: {error}") from error
    # Some tokenizer classes come up empty, rather than fail, when their files are missing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise GsqflowError(f"{folder} has no usable tokenizer: its vocabulary is empty.")
    return tokenizer


def start_token(tokenizer: Any) -> int:
    """Return the token that precedes a document: the start token, or else the end token."""
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return token
    raise GsqflowError(
        "The tokenizer has no start or end token to generate from. Use a text file as `source`."
    )


def end_tokens(tokenizer: Any) -> list[int]:
    """Return all that stop generation: the tokenizer's own, and those of its folder's settings."""
    path = Path(tokenizer.name_or_path) / "generation_config.json"
    stated = json.loads(path.read_text("utf-8")).get("eos_token_id") if path.is_file() else None
    tokens = [tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
    return [token for token in dict.fromkeys(tokens) if token is not None]
